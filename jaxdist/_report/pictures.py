"""Pictures of a mesh, a pipeline's schedule and a sequence. Translucent colours suit light and dark pages."""

import html
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxdist._kernels.sequence import Method
from jaxdist._pipeline.schedule import Schedule
from jaxdist._plans.mesh import DATA, FSDP, MODEL, SEQUENCE, STAGE

_BLUE, _ORANGE = "#3b82f6", "#f97316"
_PROCESS_COLOURS = _BLUE, _ORANGE, "#22c55e", "#a855f7", "#eab308", "#14b8a6", "#ef4444", "#ec4899"
_MOST = 16  # drawn along each axis of a mesh
_SLOT, _ROW, _LABELS = 22, 24, 60  # pixels


def mesh_html(mesh: Mesh) -> str:
    """Boxes within boxes, from the slowest link on: replicas, stages, FSDP shards, tokens, tensor shards."""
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
    if sizes[FSDP] > 1:
        legend.append(f"Those apart split the batch (fsdp={sizes[FSDP]}).")
    if mesh.is_multi_process:
        legend.append("Colours tell processes apart.")
    return _figure(_row(mesh.devices, replica, gap=8), " ".join(legend))


def schedule_html(schedule: Schedule) -> str:
    """A row for each stage and a column for each slot. A backward slot is twice as wide, as it takes longer."""
    starts, width = {}, _LABELS
    for tick in range(schedule.backward_ticks.stop):
        for is_backward, ticks in enumerate((schedule.forward_ticks, schedule.backward_ticks)):
            if tick in ticks:
                starts[is_backward, tick], width = width, width + _SLOT * (1 + is_backward)

    shapes = []
    for stage in range(schedule.stages):
        shapes.append(_cell(_LABELS, stage, width - _LABELS, "#888", 0.12))
        shapes.append(f'<text x="0" y="{stage * _ROW + 15}">stage {stage}</text>')
    for task in schedule.tasks:
        label = f"{task.microbatch}{chr(ord('a') + task.chunk) if schedule.chunks > 1 else ''}"
        for is_backward, (tick, colour) in enumerate([(task.forward, _BLUE), (task.backward, _ORANGE)]):
            x, length = starts[is_backward, tick], _SLOT * (1 + is_backward)
            shapes.append(_cell(x, task.stage, length, colour, 0.6 if task.chunk % 2 else 0.35))
            shapes.append(
                f'<text x="{x + length // 2}" y="{task.stage * _ROW + 15}" text-anchor="middle">{label}</text>'
            )
    return _figure(
        _svg(shapes, width, schedule.stages),
        f"{schedule.name}: forward passes in blue and backward passes in orange, numbered by microbatch"
        f"{', lettered by chunk' * (schedule.chunks > 1)}. Stages wait in {schedule.idle_fraction:.0%} of the slots.",
    )


def tokens_html(tokens: int, devices: int, attention: Collection[str]) -> str:
    """Which position along `sequence` has which tokens: in the layers, and in attention if that deals them anew."""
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


def _svg(shapes: list[str], width: int, rows: int) -> str:
    size = f'width="{width}" height="{rows * _ROW}"'
    svg = f'<svg {size} font-size="11" fill="currentColor" style="max-width:none">{"".join(shapes)}</svg>'
    return f'<div style="overflow-x:auto">{svg}</div>'


def _cell(x: int, row: int, width: int, colour: str, opacity: float) -> str:
    place = f'x="{x}" y="{row * _ROW}" width="{width - 1}" height="{_ROW - 2}"'
    return f'<rect {place} rx="2" fill="{colour}" fill-opacity="{opacity}"/>'


def _row(items: np.ndarray, draw: Callable[[int, Any], str], gap: int) -> str:
    drawn = [draw(index, item) for index, item in enumerate(items[:_MOST])]
    drawn += [f'<div style="padding:4px">and {len(items) - _MOST} more</div>'] * (len(items) > _MOST)
    return f'<div style="display:flex;flex-wrap:wrap;align-items:center;gap:{gap}px">{"".join(drawn)}</div>'


def _box(label: str, content: str, line: str) -> str:
    style = f"border:1px {line} #888a;border-radius:7px;padding:2px 7px 7px"
    return f'<div style="{style}"><div style="font-size:11px;opacity:.75">{label}</div>{content}</div>'


def _figure(picture: str, caption: str) -> str:
    return f'<div style="margin:12px 0">{picture}<div style="opacity:.75;margin-top:4px">{caption}</div></div>'
