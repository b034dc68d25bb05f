"""The figures of a report, and how they are shown as text and as HTML, with pictures of the mesh and the step."""

import collections
import dataclasses
import html
import io
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdist._analysis.matmuls import Fusion, UnfusedAttention
from jaxdist._analysis.token_dims import Gather
from jaxdist._kernels.sequence import Method
from jaxdist._pipeline.choices import PartitionSummary
from jaxdist._plans.mesh import DATA, EXPERT, FSDP, MODEL, SEQUENCE, STAGE, describe_sizes
from jaxdist._plans.plan import Plan
from jaxdist._plans.schedule import (
    BACKWARD,
    FORWARD,
    WEIGHTS,
    Schedule,
    bookings_of,
    label_of,
    slots_of,
    splits_backward,
)
from jaxdist._report.rates import Rates
from jaxdist._report.timeline import (
    ATTENTION,
    BETWEEN_NODES,
    DEVICE,
    MATMULS,
    OTHER_OPERATIONS,
    TO_HOST,
    WITHIN_NODES,
    Activity,
    Timeline,
)
from jaxdist._report.traffic import Collective, sent_by_busiest_device

_BLUE, _ORANGE = "#3b82f6", "#f97316"
_PASS_COLOURS = {FORWARD: _BLUE, BACKWARD: _ORANGE, WEIGHTS: "#22c55e"}
_PROCESS_COLOURS = _BLUE, _ORANGE, "#22c55e", "#a855f7", "#eab308", "#14b8a6", "#ef4444", "#ec4899"
_MOST_DRAWN = 16  # drawn along each axis of a mesh
_SLOT, _ROW, _LABELS = 22, 24, 60  # pixels


def mesh_html(mesh: Mesh) -> str:
    """The mesh as nested boxes. From the outside in: replicas, stages, FSDP shards, tokens and tensor shards."""
    sizes = mesh.shape

    def device(_: int, device: Any) -> str:
        colour = _PROCESS_COLOURS[device.process_index % len(_PROCESS_COLOURS)]
        title = html.escape(f"{device}, process {device.process_index}")
        style = f"background:{colour}55;min-width:26px;padding:4px 0;text-align:center"
        return f'<div title="{title}" style="{style}">{device.id}</div>'

    def shard(_: int, devices: Any) -> str:
        return f'<div style="border-radius:5px;overflow:hidden">{_row(devices, device, gap=1)}</div>'

    def ring(_: int, shards: Any) -> str:
        return _box("tokens", _row(shards, shard, gap=4), "dotted")

    def stage(index: int, shards: Any) -> str:
        row = _row(shards, ring if SEQUENCE in sizes else shard, gap=8)
        return _box(f"stage {index}", row, "dashed") if sizes[STAGE] > 1 else row

    def replica(index: int, stages: Any) -> str:
        row = _row(stages, stage, gap=6)
        return _box(f"replica {index}", row, "solid") if sizes[DATA] > 1 else row

    legend = ["Numbers are device ids."]
    if sizes[MODEL] > 1:
        legend.append(f"Joined devices split each matrix (model={sizes[MODEL]}).")
    if SEQUENCE in sizes:
        legend.append(f"Those in a dotted box split each example's tokens (sequence={sizes[SEQUENCE]}).")
    if batch_axes := describe_sizes({axis: sizes.get(axis, 1) for axis in (FSDP, EXPERT)}):
        legend.append(f"Those apart split the batch ({batch_axes}).")
    if mesh.is_multi_process:
        legend.append("Colours tell processes apart.")
    devices = mesh.devices.reshape(sizes[DATA], sizes[STAGE], -1, *mesh.devices.shape[3 + (EXPERT in sizes) :])
    return _figure(_row(devices, replica, gap=8), " ".join(legend))


def schedule_html(schedule: Schedule) -> str:
    """A row for each stage and a column for each slot. A whole backward pass takes longer, so it is twice as wide."""
    lengths = {FORWARD: _SLOT, BACKWARD: _SLOT if splits_backward(schedule) else 2 * _SLOT, WEIGHTS: _SLOT}
    starts, width = {}, _LABELS
    for tick, slot in slots_of(schedule):
        starts[tick, slot], width = width, width + lengths[slot]

    shapes = []
    for stage in range(schedule.stages):
        shapes.append(_cell(_LABELS, stage, width - _LABELS, "#888", 0.12))
        shapes.append(f'<text x="0" y="{stage * _ROW + 15}">stage {stage}</text>')
    for task, kind, tick, slot in bookings_of(schedule):
        x, length = starts[tick, slot], lengths[slot]
        place = f'x="{x + length // 2}" y="{task.stage * _ROW + 15}"'
        shapes.append(_cell(x, task.stage, length, _PASS_COLOURS[kind], 0.6 if task.chunk % 2 else 0.35))
        shapes.append(f'<text {place} text-anchor="middle">{label_of(schedule, task)}</text>')
    for_weights = ", with those for the weights in green" * splits_backward(schedule)
    return _figure(
        _svg(shapes, width, schedule.stages),
        f"{schedule.name}: forward passes in blue and backward passes in orange{for_weights}, numbered by microbatch"
        f"{', lettered by chunk' * (schedule.chunks > 1)}. Stages wait in {schedule.idle_fraction:.0%} of the slots.",
    )


def tokens_html(tokens: int, devices: int, attention: Collection[str]) -> str:
    """Which device along `sequence` holds which tokens: in the layers, and in attention if that reorders them."""
    rows = {"layers": [(device, 2) for device in range(devices)]}
    caption = f"The {tokens} tokens of an example from left to right, numbered by their place along sequence."
    if Method.ZIGZAG.value in attention:
        rows["attention"] = [(min(piece, 2 * devices - 1 - piece), 1) for piece in range(2 * devices)]
        caption += " In causal attention each device takes an early and a late piece, so that all have the same work."

    shapes = []
    for row, (label, pieces) in enumerate(rows.items()):
        shapes.append(f'<text x="0" y="{row * _ROW + 15}">{label}</text>')
        for index, (device, halves) in enumerate(pieces):
            x, width = _LABELS + index * halves * _SLOT, halves * _SLOT
            shapes.append(_cell(x, row, width, _PROCESS_COLOURS[device % len(_PROCESS_COLOURS)], 0.35))
            shapes.append(f'<text x="{x + width // 2}" y="{row * _ROW + 15}" text-anchor="middle">{device}</text>')
    return _figure(_svg(shapes, _LABELS + 2 * devices * _SLOT, len(rows)), caption)


_TIMELINE_COLOURS = {MATMULS: _BLUE, ATTENTION: "#a855f7", OTHER_OPERATIONS: "#94a3b8"}
_WAITING_COLOUR, _SENDING_COLOUR = "#ef4444", "#22c55e"
_TIMELINE_COLUMNS, _TIMELINE_LABELS = 640, 90  # pixels


def timeline_html(timeline: Timeline) -> str:
    """A row for the device and one for each kind of link. Each column of pixels is shared out by what happens in it."""
    moments, column_seconds = np.linspace(0, timeline.seconds, _TIMELINE_COLUMNS + 1, retstep=True)
    shares = {activity: np.diff(total) / column_seconds for activity, total in timeline.totals_until(moments).items()}
    rows = [row for row in (DEVICE, WITHIN_NODES, BETWEEN_NODES, TO_HOST) if any(x.row == row for x in shares)]

    def colour_of(activity: Activity) -> str:
        return _WAITING_COLOUR if activity.is_wait else _TIMELINE_COLOURS.get(activity.name, _SENDING_COLOUR)

    shapes = []
    for index, row in enumerate(rows):
        shapes.append(f'<text x="0" y="{index * _ROW + 15}">{row}</text>')
        shapes.append(_cell(_TIMELINE_LABELS, index, _TIMELINE_COLUMNS + 1, "#888", 0.12))
        floor = np.full(_TIMELINE_COLUMNS, (index + 1) * _ROW - 2.0)
        for activity in sorted((x for x in shares if x.row == row), key=lambda x: (x.is_wait, x.name)):
            ceiling = floor - shares[activity] * (_ROW - 2)
            title = html.escape(f"{_activity_name(activity)}: {in_seconds(timeline.totals[activity])}")
            outline = _columns_between(floor, ceiling)
            shapes.append(f'<path d="{outline}" fill="{colour_of(activity)}"><title>{title}</title></path>')
            floor = ceiling
    for quarter, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        place = f'x="{_TIMELINE_LABELS + quarter * _TIMELINE_COLUMNS // 4}" y="{len(rows) * _ROW + 11}"'
        shapes.append(f'<text {place} text-anchor="{anchor}">{in_seconds(quarter * timeline.seconds / 4)}</text>')

    names = _TIMELINE_COLOURS | {"waiting": _WAITING_COLOUR, "sending": _SENDING_COLOUR}
    used = set(map(colour_of, shares))
    legend = [f'<span style="color:{colour}">&#9632;</span> {name}' for name, colour in names.items() if colour in used]
    picture = _svg(shapes, _TIMELINE_LABELS + _TIMELINE_COLUMNS, len(rows) + 1)
    return _figure(picture, f"The estimated course of a step on one device and its links: {' '.join(legend)}")


def _columns_between(floor: np.ndarray, ceiling: np.ndarray) -> str:
    """An SVG path that fills each column of a timeline between two heights. Equal neighbours become one rectangle."""
    boxes, x = [], _TIMELINE_LABELS
    for (bottom, top), alike in itertools.groupby(zip(floor.round(1), ceiling.round(1), strict=True)):
        width = len(list(alike))
        if bottom != top:
            boxes.append(f"M{x} {bottom:g}h{width}V{top:g}h-{width}z")
        x += width
    return "".join(boxes)


def _activity_name(activity: Activity) -> str:
    return f"waiting for {activity.name}" if activity.is_wait else activity.name


def _svg(shapes: list[str], width: int, rows: int) -> str:
    size = f'width="{width}" height="{rows * _ROW}"'
    svg = f'<svg {size} font-size="11" fill="currentColor" style="max-width:none">{"".join(shapes)}</svg>'
    return f'<div style="overflow-x:auto">{svg}</div>'


def _cell(x: int, row: int, width: int, colour: str, opacity: float) -> str:
    place = f'x="{x}" y="{row * _ROW}" width="{width - 1}" height="{_ROW - 2}"'
    return f'<rect {place} rx="2" fill="{colour}" fill-opacity="{opacity}"/>'


def _row(items: np.ndarray, draw: Callable[[int, Any], str], gap: int) -> str:
    drawn = [draw(index, item) for index, item in enumerate(items[:_MOST_DRAWN])]
    drawn += [f'<div style="padding:4px">and {len(items) - _MOST_DRAWN} more</div>'] * (len(items) > _MOST_DRAWN)
    return f'<div style="display:flex;flex-wrap:wrap;align-items:center;gap:{gap}px">{"".join(drawn)}</div>'


def _box(label: str, content: str, line: str) -> str:
    style = f"border:1px {line} #888a;border-radius:7px;padding:2px 7px 7px"
    return f'<div style="{style}"><div style="font-size:11px;opacity:.75">{label}</div>{content}</div>'


def _figure(picture: str, caption: str) -> str:
    return f'<div style="margin:12px 0">{picture}<div style="opacity:.75;margin-top:4px">{caption}</div></div>'


Row = tuple[str, ...]


class DisplayTable(NamedTuple):
    """A table that can be shown as text or as HTML."""

    header: Row
    align: str  # "<" or ">" for each column
    rows: Sequence[Row]

    def text(self) -> str:
        import rich.box
        import rich.console
        import rich.table
        import rich.text

        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for title, side in zip(self.header, self.align, strict=True):
            table.add_column(title, justify="left" if side == "<" else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*map(rich.text.Text, row))  # as Text, a name in brackets is not taken for markup
        out = io.StringIO()
        rich.console.Console(file=out, width=120, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines())

    def html(self) -> str:
        def line(tag: str, row: Row, style: str = "") -> str:
            sides = ("left" if side == "<" else "right" for side in self.align)
            cells = (
                f'<{tag} style="text-align:{side};padding:2px 14px 2px 0;{style}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head = line("th", self.header, "border-bottom:1px solid #8888")
        body = "".join(line("td", row) for row in self.rows)
        style = "font-size:inherit;border-collapse:collapse;margin:12px 0;font-variant-numeric:tabular-nums"
        return f'<table style="{style}"><thead>{head}</thead><tbody>{body}</tbody></table>'


class _FoldedNames(NamedTuple):
    """`size` names that differ only in their numbers, and the value that they share."""

    name: str
    size: int
    value: Any


def fold(named: Iterable[tuple[str, Hashable]]) -> list[_FoldedNames]:
    """Merges equal values whose names differ only in their numbers, as `layers/{0..31}/kernel`."""
    groups = collections.defaultdict(list)
    for name, value in named:
        pieces = re.split(r"(\d+)", name)
        groups[tuple(pieces[::2]), value].append(pieces)
    return [
        _FoldedNames("".join(map(_number_range, zip(*names, strict=True))), len(names), value)
        for (_, value), names in groups.items()
    ]


def _number_range(pieces: Sequence[str]) -> str:
    if len(set(pieces)) == 1:
        return pieces[0]
    numbers = set(map(int, pieces))
    return f"{{{min(numbers)}..{max(numbers)}}}" if max(numbers) - min(numbers) < len(numbers) else "*"


def in_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 999.5 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.3g} {unit}"


def in_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms"


class Leaf(NamedTuple):
    """One array of the state. `bytes` are those of one device's shard; `reason` explains its tensor split."""

    shape: tuple[int, ...]
    dtype: str
    spec: jax.P
    shard_shape: tuple[int, ...]
    bytes: int
    reason: str


class Fit(NamedTuple):
    """The memory settings with which a step stays within its memory limit.

    Attributes:
        limit: The limit, in bytes per device.
        gathers_again: Whether the backward pass all-gathers the weights again.
        recomputes: Whether the backward pass recomputes the cheap operations.
        accumulate: The number of microbatches that the limit has asked for, or 1.
        products: The share of the forward matmuls that the backward pass recomputes.
        operations: The FLOPs of the step's matmuls, as a multiple of those without these settings.
    """

    limit: float
    gathers_again: bool
    recomputes: bool
    accumulate: int
    products: float
    operations: float

    def describe(self) -> str:
        actions = []
        if self.gathers_again:
            actions.append("gathers its weights again")
        if self.accumulate > 1:
            actions.append(f"accumulates over {self.accumulate} microbatches")
        if self.recomputes:
            matmuls = f" and {self.products:.0%} of its forward matmuls" if self.products else ""
            actions.append(f"recomputes its cheap operations{matmuls}")
        *others, last = actions
        listing = f"{', '.join(others)} and {last}" if others else last
        return f"{listing}, for {self.operations:.2f} of the operations"


@dataclasses.dataclass(frozen=True, repr=False)
class Figures:
    """What a step costs each device.

    Attributes:
        plan: The trainer's plan.
        schedule: The pipeline's schedule for this batch, or None without stages.
        memory: The bytes on one device of `"params"`, `"opt_state"`, `"variables"`, `"frozen"`, `"inputs"` and
            `"temporaries"`, of the `"constants"` that the loss closes over, and of the `"padding"` that a TPU adds to
            fill its tiles.
        leaves: The arrays of the state by path, such as `"params/dense/kernel"`.
        collectives: The instructions that communicate, in program order.
        unread: A sentence for each part of the program whose traffic is left out or guessed. Usually there is none.
        model_flops: The FLOPs of the model's matmuls in one step, forward and backward, on all devices together.
            Recomputation does not count.
        attention: How each kind of call of `jaxdist.attention` runs, such as `"with cuDNN"` or `"in blocks"`.
        unfused_attention: The `source` line and the shape of the `scores` of each attention that holds them all.
        rates: The rates of the devices and links at which the time is estimated.
        timeline: The estimated course of a step. Its `totals` are the seconds of each activity.
        untimed: A sentence for each part of the program whose arithmetic the estimate leaves out or guesses.
        cut: How an ordinary loss is partitioned into stages: its `layers`, those of each of the `stages`, and the
            `activations` that travel. None without stages, and for a `staged_loss`.
        tokens: The length of the examples that `sequence` shards, or 0 without that axis.
        gathers: The `source` line and the `reason` of each place in the loss that needs all those tokens at once.
        way: Whether and how the step splits the batch, and why.
        fusions: For the model's own attention, logits and experts: the `source` line, the `kind`, `how` it runs
            (`"kernel"`, `"blocks"` or `"whole"`), and the `reason` why it is not fused further.
        fit: What the step does to stay within the memory `limit`, or None if it fits as it is: whether it
            `gathers_again` and `recomputes` cheap operations, over how many microbatches it must `accumulate`, the
            share of the forward matmuls that it recomputes (`products`), and the factor on its FLOPs (`operations`).
        offloaded: The bytes of the optimizer's state that the host holds for each device.
        skipped: The optional passes that the step goes without, each with the reason.
    """

    plan: Plan
    schedule: Schedule | None
    memory: Mapping[str, int]
    leaves: Mapping[str, Leaf]
    collectives: tuple[Collective, ...]
    unread: tuple[str, ...]
    model_flops: int
    attention: tuple[str, ...]
    unfused_attention: tuple[UnfusedAttention, ...]
    rates: Rates
    timeline: Timeline
    untimed: tuple[str, ...]
    cut: PartitionSummary | None = None
    tokens: int = 0
    gathers: tuple[Gather, ...] = ()
    way: str = ""
    fusions: tuple[Fusion, ...] = ()
    fit: Fit | None = None
    offloaded: int = 0
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def memory_bytes(self) -> int:
        """What one device holds during a step."""
        return sum(self.memory.values())

    @property
    def bytes_per_step(self) -> float:
        """The bytes that the busiest device sends per step under the ring algorithms, averaged over any rounds."""
        return sent_by_busiest_device(self.collectives)

    @property
    def seconds(self) -> float:
        """An estimate of the time of a step, averaged over any rounds."""
        return self.timeline.seconds

    @property
    def exposed_seconds(self) -> float:
        """The part of `seconds` in which a device only waits for a link."""
        return self.timeline.exposed_seconds

    @property
    def utilisation(self) -> float:
        """The estimated model FLOPs utilisation: `model_flops` as a share of what the devices could do in `seconds`."""
        possible = max(self.rates.peak_flops, self.rates.flops) * self.plan.mesh.size * self.seconds
        return self.model_flops / possible if possible else 0.0


MOST_WEIGHTS, MOST_COLLECTIVES, MOST_ACTIVATIONS, MOST_UNREAD = 24, 10, 8, 5  # how many are shown


def as_text(report: Figures) -> str:
    heading = f"{report.plan}\n{_headline(report)}\n{_time_headline(report)}"
    return "\n\n".join([heading, *(table.text() for table in _tables(report)), *_notes(report)])


def as_html(report: Figures) -> str:
    heading = f"<b>{html.escape(repr(report.plan))}</b><br>{_headline(report)}<br>{_time_headline(report)}"
    parts = [f"<p>{heading}</p>", mesh_html(report.plan.mesh)]
    if report.seconds:
        parts.append(timeline_html(report.timeline))
    if report.schedule:
        parts.append(schedule_html(report.schedule))
    if report.tokens:
        parts.append(tokens_html(report.tokens, report.plan.mesh.shape[SEQUENCE], report.attention))
    parts += [table.html() for table in _tables(report)] + [f"<p>{html.escape(note)}</p>" for note in _notes(report)]
    return f'<div style="font:13px/1.4 system-ui,sans-serif">{"".join(parts)}</div>'


def _headline(report: Figures) -> str:
    line = f"Each device holds {in_bytes(report.memory_bytes)} and sends {in_bytes(report.bytes_per_step)} per step."
    if report.model_flops:
        line += f" The model needs {report.model_flops:.3g} FLOPs."
    if report.tokens:
        share = math.ceil(report.tokens / report.plan.mesh.shape[SEQUENCE])
        line += f" A device has {share} of an example's {report.tokens} tokens."
    if report.unread:
        line += " Not all of the traffic could be read: see the notes below."
    return f"{line} Stages wait {report.schedule.idle_fraction:.0%} of the time." if report.schedule else line


def _time_headline(report: Figures) -> str:
    line = f"A step takes an estimated {in_seconds(report.seconds)}"
    if report.exposed_seconds:
        line += f", and waits for links in {report.exposed_seconds / report.seconds:.0%} of that"
    return f"{line}. The utilisation is {report.utilisation:.0%}." if report.model_flops else f"{line}."


def _notes(report: Figures) -> list[str]:
    notes = [f"The time is estimated at {report.rates.source}."]
    if report.untimed:
        notes[0] += f" It leaves out or guesses {len(report.untimed)} of the program's parts, which .untimed names."
    notes += [f"The step takes {report.way}.", *(report.cut.unspread if report.cut else ())]
    notes += [f"It goes without the pass {name!r}, as {reason}." for name, reason in report.skipped.items()]
    if fit := report.fit:
        aim = "To fit in {}" if report.memory_bytes <= fit.limit else "It does not fit in {}. Even so"
        notes.append(f"{aim.format(in_bytes(fit.limit))}, it {fit.describe()}.")
    if report.offloaded:
        notes.append(f"The host holds {in_bytes(report.offloaded)} of the optimizer's state for each device.")
    if EXPERT in report.plan.mesh.shape:
        notes.append("The traffic along expert is that of an even router.")
    if any(collective.trips is None for collective in report.collectives):
        notes.append("A + marks a loop whose length is known only at run time. It is counted once.")
    notes += report.unread[:MOST_UNREAD]
    if rest := report.unread[MOST_UNREAD:]:
        notes.append(f"{len(rest)} more notes are in .unread.")
    ways = {"kernel": "replaced by jaxdist.{}", "blocks": "run in blocks", "whole": "held whole"}
    notes += [
        f"{kind.capitalize()} at {source}: {ways[how].format(kind)}{f', as {why}' if why else ''}."
        for source, kind, how, why in report.fusions
    ]
    notes += [f"jaxdist.attention runs {how}." for how in report.attention]
    notes += [
        f"The attention at {source} is not fused: it holds all {_dims(scores)} scores. jaxdist.attention does not."
        for source, scores in report.unfused_attention
    ]
    notes += [f"The sequence is gathered at {source}, for {reason}." for source, reason in report.gathers]
    return notes + _largest_gather(report.collectives)


def _largest_gather(collectives: Sequence[Collective]) -> list[str]:
    """A note on the largest all-gather along `sequence`, since the compiler may gather where the trace shows no need.

    Gathers of integers are left out, as those are only ids and positions.
    """
    gathers = [c for c in collectives if c.kind == "all-gather" and SEQUENCE in c.axes and "f" in c.dtype]
    return [
        f"The largest all-gather along sequence makes {in_bytes(c.bytes * c.devices)}, for {c.source or 'XLA'}."
        for c in sorted(gathers, key=lambda c: c.bytes)[-1:]
    ]


def _tables(report: Figures) -> list[DisplayTable]:
    tables = _stage_tables(report.cut) if report.cut else []
    tables += [_memory_table(report), _weights_table(report), _traffic_table(report.collectives)]
    tables.append(_time_table(report.timeline))
    return [table for table in tables if table.rows]


def _stage_tables(cut: PartitionSummary) -> list[DisplayTable]:
    """Which layers each stage runs, and what it hands to the next."""

    def ranges(layers: tuple[int, ...]) -> Iterator[str]:
        for _, span in itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
            first, *others = (cut.layers[layer] for _, layer in span)
            yield f"{first} to {others[-1]}" if others else first

    stages = []
    for stage, layers in enumerate(cut.stages):
        runs = ["all before the layers"] * (stage == 0) + list(ranges(layers))
        runs += ["all after the layers"] * (stage == len(cut.stages) - 1)
        stages.append((str(stage), ", ".join(runs), in_bytes(len(layers) * cut.layer_bytes)))
    stages.append(("ends", "the weights that are in no layer", in_bytes(cut.shared_bytes)))

    activations = [(kind, origin, in_bytes(size)) for kind, origin, size in cut.activations[:MOST_ACTIVATIONS]]
    if rest := cut.activations[MOST_ACTIVATIONS:]:
        activations.append((f"{len(rest)} more in .cut", "", in_bytes(sum(size for *_, size in rest))))
    return [
        DisplayTable(("stage", "runs", "weights"), "<<>", stages),
        DisplayTable(("between stages", "from", "per microbatch"), "<<>", activations),
    ]


def _memory_table(report: Figures) -> DisplayTable:
    rows = [(name, in_bytes(size), f"{size / report.memory_bytes:.0%}") for name, size in report.memory.items() if size]
    return DisplayTable(("memory", "per device", "share"), "<>>", rows)


def _weights_table(report: Figures) -> DisplayTable:
    weights = {name: leaf for name, leaf in report.leaves.items() if name.partition("/")[0] in ("params", "frozen")}
    folded = sorted(fold(weights.items()), key=lambda group: -group.size * group.value.bytes)
    rows = [
        (
            name.removeprefix("params/"),
            _dims(leaf.shape),
            _spec(leaf.spec, len(leaf.shape)),
            _dims(leaf.shard_shape),
            in_bytes(count * leaf.bytes),
            leaf.reason,
        )
        for name, count, leaf in folded[:MOST_WEIGHTS]
    ]
    if rest := folded[MOST_WEIGHTS:]:
        size = in_bytes(sum(count * leaf.bytes for _, count, leaf in rest))
        rows.append((f"{sum(group.size for group in rest)} more in .leaves", "", "", "", size, ""))
    shown = 6 if any(leaf.reason for leaf in weights.values()) else 5
    header = "weight", "shape", "spec", "shard", "per device", "tensor split"
    return DisplayTable(header[:shown], "<<<<><"[:shown], [row[:shown] for row in rows])


def _traffic_table(collectives: Sequence[Collective]) -> DisplayTable:
    groups = collections.defaultdict(list)
    for collective in collectives:
        groups[collective.kind, collective.axes, collective.dtype, collective.period].append(collective)
    ranked = sorted(groups.items(), key=lambda group: -sent_by_busiest_device(group[1]))
    rows = []
    for (kind, axes, dtype, period), alike in ranked[:MOST_COLLECTIVES]:
        calls = f"{sum(c.trips or 1 for c in alike)}{'+' * any(c.trips is None for c in alike)}"
        when = "every step" if period == 1 else f"every {period} steps"
        largest = max(collective.bytes for collective in alike)
        rows.append(
            (kind, " x ".join(axes), dtype, calls, when, in_bytes(largest), in_bytes(sent_by_busiest_device(alike)))
        )
    if rest := [collective for _, alike in ranked[MOST_COLLECTIVES:] for collective in alike]:
        rows.append((f"{len(rest)} more in .collectives", "", "", "", "", "", in_bytes(sent_by_busiest_device(rest))))
    return DisplayTable(("collective", "over", "dtype", "calls", "when", "largest", "sent per step"), "<<<><>>", rows)


def _time_table(timeline: Timeline) -> DisplayTable:
    """Where the device's time goes. Beside each wait is the whole time of those transfers, hidden or not."""
    on_links = {activity.name: seconds for activity, seconds in timeline.totals.items() if activity.row != DEVICE}
    on_device = {Activity(DEVICE, name, is_wait=True): 0.0 for name in on_links}
    on_device |= {activity: seconds for activity, seconds in timeline.totals.items() if activity.row == DEVICE}
    rows = [
        (
            _activity_name(activity),
            in_seconds(seconds),
            f"{seconds / timeline.seconds:.0%}",
            in_seconds(on_links[activity.name]) if activity.is_wait else "",
        )
        for activity, seconds in sorted(on_device.items(), key=lambda item: (item[0].is_wait, -item[1]))
    ]
    shown = 4 if on_links else 3
    header = "estimated time", "per step", "share", "link is busy"
    return DisplayTable(header[:shown], "<>>>"[:shown], [row[:shown] for row in rows])


def _dims(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _spec(spec: jax.P, rank: int) -> str:
    dims = ["+".join(jax.tree.leaves(axes)) for axes in (*spec, *[None] * (rank - len(spec)))]
    return ", ".join(axes or "-" for axes in dims) if any(dims) else "whole"
