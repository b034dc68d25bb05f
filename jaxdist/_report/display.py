"""Shows the figures of a report as text and as HTML."""

import collections
import html
import itertools
import math
import os
from collections.abc import Iterator, Sequence

import jax

from jaxdist._analysis.float8 import Matmul
from jaxdist._pipeline.choices import PartitionSummary
from jaxdist._plans.mesh import EXPERT, SEQUENCE
from jaxdist._plans.mesh_picture import mesh_html
from jaxdist._plans.schedule import schedule_html
from jaxdist._report.figures import Figures
from jaxdist._report.formatting import DisplayTable, fold, in_bytes, in_seconds
from jaxdist._report.pictures import activity_name, timeline_html, tokens_html
from jaxdist._report.timeline import (
    DEVICE,
    Activity,
    Timeline,
)
from jaxdist._report.traffic import Collective, sent_by_busiest_device

MOST_WEIGHTS, MOST_MATMULS, MOST_COLLECTIVES, MOST_ACTIVATIONS, MOST_UNREAD = 24, 24, 10, 8, 5  # how many are shown


def as_text(report: Figures) -> str:
    heading = f"{report.plan}\n{_headline(report)}\n{_time_headline(report)}"
    return "\n\n".join([heading, *(table.text() for table in _tables(report)), *_notes(report)])


def as_html(report: Figures) -> str:
    heading = f"<b>{html.escape(repr(report.plan))}</b><br>{_headline(report)}<br>{_time_headline(report)}"
    parts = [f"<p>{heading}</p>", mesh_html(report.plan.mesh, report.plan.replicas)]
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
    if report.optimizer_flops:
        line += f" The optimizer's matmuls take {report.optimizer_flops:.3g} on the busiest device."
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
    tables += [_matmuls_table(report.matmuls), _time_table(report.timeline)]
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


def _matmuls_table(matmuls: Sequence[Matmul]) -> DisplayTable:
    rows = [
        (os.path.basename(source), " @ ".join(map(_dims, shapes)), dtype, reason)
        for source, shapes, dtype, reason in matmuls[:MOST_MATMULS]
    ]
    if rest := matmuls[MOST_MATMULS:]:
        rows.append((f"{len(rest)} more in .matmuls", "", "", ""))
    return DisplayTable(("matmul", "operands", "runs in", "why not in float8"), "<<<<", rows)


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
            activity_name(activity),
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
