"""The shapes from which the pictures for a notebook are made. They take their text colour from the page."""

from collections.abc import Callable
from typing import Any

import numpy as np

BLUE, ORANGE, GREEN = "#3b82f6", "#f97316", "#22c55e"
COLOURS = BLUE, ORANGE, GREEN, "#a855f7", "#eab308", "#14b8a6", "#ef4444", "#ec4899"
SLOT, ROW, LABELS = 22, 24, 60  # pixels
_MOST_DRAWN = 16  # in a row of boxes


def svg(shapes: list[str], width: int, rows: int) -> str:
    size = f'width="{width}" height="{rows * ROW}"'
    picture = f'<svg {size} font-size="11" fill="currentColor" style="max-width:none">{"".join(shapes)}</svg>'
    return f'<div style="overflow-x:auto">{picture}</div>'


def cell(x: int, row: int, width: int, colour: str, opacity: float) -> str:
    place = f'x="{x}" y="{row * ROW}" width="{width - 1}" height="{ROW - 2}"'
    return f'<rect {place} rx="2" fill="{colour}" fill-opacity="{opacity}"/>'


def row(items: np.ndarray, draw: Callable[[int, Any], str], gap: int) -> str:
    drawn = [draw(index, item) for index, item in enumerate(items[:_MOST_DRAWN])]
    drawn += [f'<div style="padding:4px">and {len(items) - _MOST_DRAWN} more</div>'] * (len(items) > _MOST_DRAWN)
    return f'<div style="display:flex;flex-wrap:wrap;align-items:center;gap:{gap}px">{"".join(drawn)}</div>'


def box(label: str, content: str, line: str) -> str:
    style = f"border:1px {line} #888a;border-radius:7px;padding:2px 7px 7px"
    return f'<div style="{style}"><div style="font-size:11px;opacity:.75">{label}</div>{content}</div>'


def figure(picture: str, caption: str) -> str:
    return f'<div style="margin:12px 0">{picture}<div style="opacity:.75;margin-top:4px">{caption}</div></div>'
