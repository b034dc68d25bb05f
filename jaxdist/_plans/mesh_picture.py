"""A mesh as HTML, for a plan and for a report."""

import html
import math
from typing import Any

from jax.sharding import Mesh

from jaxdist._common import drawing
from jaxdist._plans.mesh import DATA, EXPERT, FSDP, MODEL, SEQUENCE, STAGE, describe_sizes


def mesh_html(mesh: Mesh, replicas: int) -> str:
    """The mesh as nested boxes. From the outside in: replicas, stages, FSDP shards, tokens and tensor shards."""
    sizes = mesh.shape

    def device(_: int, device: Any) -> str:
        colour = drawing.COLOURS[device.process_index % len(drawing.COLOURS)]
        title = html.escape(f"{device}, process {device.process_index}")
        style = f"background:{colour}55;min-width:26px;padding:4px 0;text-align:center"
        return f'<div title="{title}" style="{style}">{device.id}</div>'

    def shard(_: int, devices: Any) -> str:
        return f'<div style="border-radius:5px;overflow:hidden">{drawing.row(devices, device, gap=1)}</div>'

    def ring(_: int, shards: Any) -> str:
        return drawing.box("tokens", drawing.row(shards, shard, gap=4), "dotted")

    def stage(index: int, shards: Any) -> str:
        row = drawing.row(shards, ring if SEQUENCE in sizes else shard, gap=8)
        return drawing.box(f"stage {index}", row, "dashed") if sizes[STAGE] > 1 else row

    def replica(index: int, stages: Any) -> str:
        row = drawing.row(stages, stage, gap=6)
        return drawing.box(_name_of_replicas(index, replicas, sizes[DATA]), row, "solid") if replicas > 1 else row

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
    return drawing.figure(drawing.row(devices, replica, gap=8), " ".join(legend))


def _name_of_replicas(index: int, replicas: int, devices: int) -> str:
    """The replicas that run at this position along `data`."""
    each = math.ceil(replicas / devices)
    own = range(replicas)[index * each : (index + 1) * each]
    if len(own) > 1:
        return f"replicas {own[0]} to {own[-1]}"
    return f"replica {own[0]}" if own else "no replica"
