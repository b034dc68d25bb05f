"""The pictures of a report, as HTML: the mesh, a pipeline's schedule, the tokens and the course of a step."""

import html
import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxdist._kernels.sequence import Method
from jaxdist._plans.mesh import DATA, EXPERT, FSDP, MODEL, SEQUENCE, STAGE, describe_sizes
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
from jaxdist._report.formatting import in_seconds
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
            title = html.escape(f"{activity_name(activity)}: {in_seconds(timeline.totals[activity])}")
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


def activity_name(activity: Activity) -> str:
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
