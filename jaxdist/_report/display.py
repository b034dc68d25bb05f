"""The figures of a report, and how they read in a terminal or a notebook."""

import collections
import dataclasses
import html
import io
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxdist._analysis.token_dims import Gather
from jaxdist._analysis.unfused import UnfusedAttention
from jaxdist._pipeline.schedule import Schedule
from jaxdist._pipeline.summary import CutSummary
from jaxdist._plans.mesh import SEQUENCE
from jaxdist._plans.plan import Plan
from jaxdist._report.pictures import mesh_html, schedule_html, tokens_html
from jaxdist._report.traffic import Collective, sent_by_the_busiest

Row = tuple[str, ...]


class Table(NamedTuple):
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


class Group(NamedTuple):
    name: str
    size: int
    value: Any


def fold(named: Iterable[tuple[str, Hashable]]) -> list[Group]:
    """Merges equal values whose names differ only in their numbers, as `layers/{0..31}/kernel`."""
    groups = collections.defaultdict(list)
    for name, value in named:
        pieces = re.split(r"(\d+)", name)
        groups[tuple(pieces[::2]), value].append(pieces)
    return [
        Group("".join(map(_span, zip(*names, strict=True))), len(names), value) for (_, value), names in groups.items()
    ]


def _span(pieces: Sequence[str]) -> str:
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
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms"


class Leaf(NamedTuple):
    """One array of the state. `bytes` are those of one device's shard; `reason` explains its tensor split."""

    shape: tuple[int, ...]
    dtype: str
    spec: jax.P
    shard_shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Figures:
    """What a step costs each device.

    Attributes:
        plan: The trainer's plan.
        schedule: The pipeline's schedule for this batch, or None without stages.
        memory: Bytes of `"params"`, `"opt_state"`, `"variables"`, `"frozen"`, `"inputs"` and `"temporaries"`, and
            the `"padding"` with which a TPU fills the tiles of the first five.
        leaves: The arrays of the state by path, such as `"params/dense/kernel"`.
        collectives: The instructions that communicate, in program order.
        unread: A sentence for each part of the program whose traffic is left out or guessed. Usually there is none.
        model_flops: What the model needs for one step on the global batch, on all devices together: its products,
            forward and backward, without recomputation.
        attention: How each kind of call of `jaxdist.attention` runs, such as `"with cuDNN"` or `"in blocks"`.
        unfused_attention: The `source` line and the shape of the `scores` of each attention that holds them all.
        cut: Where an ordinary loss is cut into stages: its `layers`, those of each of the `stages`, and the
            `activations` that travel. None without stages, and for a `staged_loss`.
        tokens: How many tokens of an example `sequence` splits, or 0 without that axis.
        gathers: The `source` line and the `reason` of each place in the loss that needs all those tokens at once.
        way: How the step takes the batch, and why: whole, in parts in one pass or two, or each replica on its own.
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
    cut: CutSummary | None = None
    tokens: int = 0
    gathers: tuple[Gather, ...] = ()
    way: str = ""

    @property
    def memory_bytes(self) -> int:
        """What one device holds during a step."""
        return sum(self.memory.values())

    @property
    def bytes_per_step(self) -> float:
        """What the busiest device sends in a step, by the ring algorithms, with rounds spread over their period."""
        return sent_by_the_busiest(self.collectives)


MOST_WEIGHTS, MOST_COLLECTIVES, MOST_ACTIVATIONS, MOST_UNREAD = 24, 10, 8, 5  # rows


def as_text(report: Figures) -> str:
    parts = [f"{report.plan}\n{_headline(report)}", *(table.text() for table in _tables(report)), *_notes(report)]
    return "\n\n".join(parts)


def as_html(report: Figures) -> str:
    parts = [f"<p><b>{html.escape(repr(report.plan))}</b><br>{_headline(report)}</p>", mesh_html(report.plan.mesh)]
    parts += [schedule_html(report.schedule)] if report.schedule else []
    parts += [tokens_html(report.tokens, report.plan.mesh.shape[SEQUENCE], report.attention)] if report.tokens else []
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


def _notes(report: Figures) -> list[str]:
    unknown = any(collective.trips is None for collective in report.collectives)
    notes = [f"The step takes {report.way}."]
    notes += ["A + marks a loop whose length is known only at run time. It is counted once."] * unknown
    notes += report.unread[:MOST_UNREAD]
    if rest := report.unread[MOST_UNREAD:]:
        notes.append(f"{len(rest)} more notes are in .unread.")
    notes += [f"jaxdist.attention runs {how}." for how in report.attention]
    notes += [
        f"The attention at {source} is not fused: it holds all {_dims(scores)} scores. jaxdist.attention does not."
        for source, scores in report.unfused_attention
    ]
    notes += [f"The sequence is gathered at {source}, for {reason}." for source, reason in report.gathers]
    return notes + _largest_gather(report.collectives)


def _largest_gather(collectives: Sequence[Collective]) -> list[str]:
    """The compiler may gather where the trace does not foresee it. Integers are only ids and positions."""
    gathers = [c for c in collectives if c.kind == "all-gather" and SEQUENCE in c.axes and "f" in c.dtype]
    return [
        f"The largest all-gather along sequence makes {in_bytes(c.bytes * c.devices)}, for {c.source or 'XLA'}."
        for c in sorted(gathers, key=lambda c: c.bytes)[-1:]
    ]


def _tables(report: Figures) -> list[Table]:
    tables = _cut(report.cut) if report.cut else []
    tables += [_memory(report), _weights(report), _traffic(report.collectives)]
    return [table for table in tables if table.rows]


def _cut(cut: CutSummary) -> list[Table]:
    """Which layers each stage runs, and what it hands to the next."""

    def spans(layers: tuple[int, ...]) -> Iterator[str]:
        for _, span in itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
            first, *others = (cut.layers[layer] for _, layer in span)
            yield f"{first} to {others[-1]}" if others else first

    stages = []
    for stage, layers in enumerate(cut.stages):
        runs = ["all before the layers"] * (stage == 0) + list(spans(layers))
        runs += ["all after the layers"] * (stage == len(cut.stages) - 1)
        stages.append((str(stage), ", ".join(runs), in_bytes(len(layers) * cut.layer_bytes)))
    stages.append(("ends", "the weights that are in no layer", in_bytes(cut.shared_bytes)))

    activations = [(kind, origin, in_bytes(size)) for kind, origin, size in cut.activations[:MOST_ACTIVATIONS]]
    if rest := cut.activations[MOST_ACTIVATIONS:]:
        activations.append((f"{len(rest)} more in .cut", "", in_bytes(sum(size for *_, size in rest))))
    return [
        Table(("stage", "runs", "weights"), "<<>", stages),
        Table(("between stages", "from", "per microbatch"), "<<>", activations),
    ]


def _memory(report: Figures) -> Table:
    rows = [(name, in_bytes(size), f"{size / report.memory_bytes:.0%}") for name, size in report.memory.items() if size]
    return Table(("memory", "per device", "share"), "<>>", rows)


def _weights(report: Figures) -> Table:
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
    return Table(header[:shown], "<<<<><"[:shown], [row[:shown] for row in rows])


def _traffic(collectives: Sequence[Collective]) -> Table:
    groups = collections.defaultdict(list)
    for collective in collectives:
        groups[collective.kind, collective.axes, collective.dtype, collective.period].append(collective)
    ranked = sorted(groups.items(), key=lambda group: -sent_by_the_busiest(group[1]))
    rows = []
    for (kind, axes, dtype, period), alike in ranked[:MOST_COLLECTIVES]:
        calls = f"{sum(c.trips or 1 for c in alike)}{'+' * any(c.trips is None for c in alike)}"
        when = "every step" if period == 1 else f"every {period} steps"
        largest = max(collective.bytes for collective in alike)
        rows.append(
            (kind, " x ".join(axes), dtype, calls, when, in_bytes(largest), in_bytes(sent_by_the_busiest(alike)))
        )
    if rest := [collective for _, alike in ranked[MOST_COLLECTIVES:] for collective in alike]:
        rows.append((f"{len(rest)} more in .collectives", "", "", "", "", "", in_bytes(sent_by_the_busiest(rest))))
    return Table(("collective", "over", "dtype", "calls", "when", "largest", "sent per step"), "<<<><>>", rows)


def _dims(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _spec(spec: jax.P, rank: int) -> str:
    dims = ["+".join(jax.tree.leaves(axes)) for axes in (*spec, *[None] * (rank - len(spec)))]
    return ", ".join(axes or "-" for axes in dims) if any(dims) else "whole"
