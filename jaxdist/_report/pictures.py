"""The pictures that only a report has, as HTML: the tokens, and the course of a step."""

import html
import itertools
from collections.abc import Collection

import numpy as np

from jaxdist._common import drawing
from jaxdist._kernels.sequence import Method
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


def tokens_html(tokens: int, devices: int, attention: Collection[str]) -> str:
    """Which device along `sequence` holds which tokens: in the layers, and in attention if that reorders them."""
    rows = {"layers": [(device, 2) for device in range(devices)]}
    caption = f"The {tokens} tokens of an example from left to right, numbered by their place along sequence."
    if Method.ZIGZAG.value in attention:
        rows["attention"] = [(min(piece, 2 * devices - 1 - piece), 1) for piece in range(2 * devices)]
        caption += " In causal attention each device takes an early and a late piece, so that all have the same work."

    shapes = []
    for row, (label, pieces) in enumerate(rows.items()):
        shapes.append(f'<text x="0" y="{row * drawing.ROW + 15}">{label}</text>')
        for index, (device, halves) in enumerate(pieces):
            x, width = drawing.LABELS + index * halves * drawing.SLOT, halves * drawing.SLOT
            shapes.append(drawing.cell(x, row, width, drawing.COLOURS[device % len(drawing.COLOURS)], 0.35))
            shapes.append(
                f'<text x="{x + width // 2}" y="{row * drawing.ROW + 15}" text-anchor="middle">{device}</text>'
            )
    return drawing.figure(drawing.svg(shapes, drawing.LABELS + 2 * devices * drawing.SLOT, len(rows)), caption)


_TIMELINE_COLOURS = {MATMULS: drawing.BLUE, ATTENTION: "#a855f7", OTHER_OPERATIONS: "#94a3b8"}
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
        shapes.append(f'<text x="0" y="{index * drawing.ROW + 15}">{row}</text>')
        shapes.append(drawing.cell(_TIMELINE_LABELS, index, _TIMELINE_COLUMNS + 1, "#888", 0.12))
        floor = np.full(_TIMELINE_COLUMNS, (index + 1) * drawing.ROW - 2.0)
        for activity in sorted((x for x in shares if x.row == row), key=lambda x: (x.is_wait, x.name)):
            ceiling = floor - shares[activity] * (drawing.ROW - 2)
            title = html.escape(f"{activity_name(activity)}: {in_seconds(timeline.totals[activity])}")
            outline = _columns_between(floor, ceiling)
            shapes.append(f'<path d="{outline}" fill="{colour_of(activity)}"><title>{title}</title></path>')
            floor = ceiling
    for quarter, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        place = f'x="{_TIMELINE_LABELS + quarter * _TIMELINE_COLUMNS // 4}" y="{len(rows) * drawing.ROW + 11}"'
        shapes.append(f'<text {place} text-anchor="{anchor}">{in_seconds(quarter * timeline.seconds / 4)}</text>')

    names = _TIMELINE_COLOURS | {"waiting": _WAITING_COLOUR, "sending": _SENDING_COLOUR}
    used = set(map(colour_of, shares))
    legend = [f'<span style="color:{colour}">&#9632;</span> {name}' for name, colour in names.items() if colour in used]
    picture = drawing.svg(shapes, _TIMELINE_LABELS + _TIMELINE_COLUMNS, len(rows) + 1)
    return drawing.figure(picture, f"The estimated course of a step on one device and its links: {' '.join(legend)}")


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
