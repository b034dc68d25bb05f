"""Runs a model that names axes of its own: in collectives, in constraints, or in `out_sharding=`.

JAX checks those names as it traces. So the model is traced on a mesh that has them, and that trace is replayed on the
plan's mesh with the names that `logical_rules` gives.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.examples import Examples, Use
from jaxdist._analysis.jaxprs import named_axes, users_line, with_axes
from jaxdist._analysis.row_rules import SHARED
from jaxdist._analysis.trace import LossInputs, LossOutputs, MicrobatchLoss, traced
from jaxdist._common.flax_support import LogicalRules
from jaxdist._common.trees import with_leaves
from jaxdist._passes.replay import Arrays, Replay, bind
from jaxdist._plans.mesh import AXES, DATA

_COMPLAINT = re.compile(r"(?:unbound axis name|Resource axis|with axis name): ([\w-]+)")


def with_own_axes(fn: MicrobatchLoss, inputs: LossInputs, rules: LogicalRules) -> LossOutputs:
    """`fn(inputs)`. A model that names no axis, or only the plan's in the usual ways, is simply called."""
    meanings = {name: tuple(jax.tree.leaves(axes)) for name, axes in reversed(rules)}  # The first rule holds.
    aliases: list[str] = []  # of `data`, in collectives
    in_shardings: list[str] = []
    axis_type = None
    while True:
        try:
            if axis_type is None:
                return fn(inputs)
            return _translated(fn, inputs, meanings, aliases, in_shardings, axis_type)
        except (NameError, ValueError) as error:
            name = found[1] if (found := _COMPLAINT.search(str(error))) else None
            is_collective = isinstance(error, NameError)
            if name is None or (is_collective and name in (DATA, *aliases)):
                raise
            if is_collective and DATA not in meanings.get(name, ()):
                raise _lacking(name, "a collective", DATA, rules) from error
            if not is_collective and name not in (*meanings, *AXES):
                raise _lacking(name, "a sharding", "model", rules) from error
            if is_collective or name not in in_shardings:
                (aliases if is_collective else in_shardings).append(name)
                axis_type = axis_type or AxisType.Auto
            elif axis_type is AxisType.Explicit:
                raise
            else:
                axis_type = AxisType.Explicit


def _lacking(name: str, where: str, usual: str, rules: LogicalRules) -> ValueError:
    wanted = [*(tuple(rule) for rule in rules if rule[0] != name), (name, usual)]
    meaning = (
        "Only the replicas, on 'data', can be named so."
        if usual == DATA
        else f"A name can stand for any of {AXES}, or None."
    )
    return ValueError(
        f"The model names the axis {name!r} in {where}, but the plan does not know it. Add logical_rules={wanted} to "
        f"the plan, as in jaxdist.hybrid_parallel(..., logical_rules=...). {meaning}"
    )


def _translated(
    fn: MicrobatchLoss,
    inputs: LossInputs,
    meanings: Mapping[str, tuple[str, ...]],
    aliases: Sequence[str],
    in_shardings: Sequence[str],
    axis_type: AxisType,
) -> LossOutputs:
    plans = jax.sharding.get_abstract_mesh()
    # Kept out of explicit types, the names bind only the operations that give them, and the loss around the model is
    # free. JAX then also drops a sum over any of the mesh's axes, so the replicas' names are left out if they can be.
    is_untyped = axis_type is AxisType.Explicit and set(aliases).isdisjoint(in_shardings)
    of_replicas = {DATA, *(name for name, axes in meanings.items() if DATA in axes)} - set(in_shardings)
    names = tuple(name for name in dict.fromkeys((*AXES, *meanings)) if not (is_untyped and name in of_replicas))
    # Its axes split nothing, so any size divides. JAX only demands that it has as many devices as the one around it.
    own = AbstractMesh((max(plans.size, 1), *[1] * len(names)), ("_devices", *names), (axis_type,) * (1 + len(names)))

    def read() -> Any:
        jaxpr, outputs = traced(fn, inputs)
        return Examples(inputs.rows, is_differentiated=True).read(jaxpr, [SHARED] * len(inputs.arrays)), outputs

    bound = [(name, lax.axis_size(DATA)) for name in aliases]
    with (
        jax.sharding.use_abstract_mesh(own),
        jax.remove_size_one_mesh_axis_from_type(is_untyped),
        kernel_calls.reading(),
    ):
        reading, outputs = with_axes(bound, read)
    return with_leaves(outputs, _Renaming(meanings, axis_type).run(reading, inputs.arrays))


class _Renaming(Replay):
    def __init__(self, meanings: Mapping[str, tuple[str, ...]], axis_type: AxisType) -> None:
        super().__init__(None)
        self._meanings, self._axis_type = meanings, axis_type

    def for_part(self, part: Any) -> Replay:
        return _Renaming(self._meanings, self._axis_type)

    def equation(self, use: Use, operands: Arrays, whole: int) -> Sequence[jax.Array]:
        eqn, name = use.eqn, use.eqn.primitive.name
        if name == "shard_map":
            raise ValueError(
                f"The shard_map at {users_line(eqn)} is in a model whose axes have names of their own, but "
                f"logical_rules cannot reach into it. Name the plan's axes {AXES} throughout."
            )
        if name in ("sharding_constraint", "reshard"):
            return [self._constrained(operands[0], eqn.params.get("sharding") or eqn.params["dst_sharding"])]
        if named_axes(eqn):
            key = "axes" if "axes" in eqn.params else "axis_name"
            renamed = jax.tree.map(lambda axis: DATA if axis in self._meanings else axis, eqn.params[key])
            return bind(eqn, operands, **{key: renamed})
        results = super().equation(use, operands, whole)
        asked = eqn.params.get("out_sharding") if name == "dot_general" else None
        return [self._constrained(results[0], asked)] if asked else results

    def _constrained(self, x: jax.Array, sharding: Any) -> jax.Array:
        """Explicit types must speak of every dim, so there a dim without a name is left to the plan."""
        mesh, taken, entries = jax.sharding.get_abstract_mesh(), set[str](), list[Any]()
        for entry in (*sharding.spec, *[None] * (x.ndim - len(sharding.spec))):
            names = () if entry is jax.P.UNCONSTRAINED else jax.tree.leaves(entry)
            meant = (axis for name in names for axis in self._meanings.get(name, (name,)))
            axes = tuple(axis for axis in dict.fromkeys(meant) if axis in mesh.shape and axis not in taken)
            taken.update(axes)
            is_free = entry is jax.P.UNCONSTRAINED or self._axis_type is AxisType.Explicit
            entries.append(axes or (jax.P.UNCONSTRAINED if is_free else None))
        is_silent = all(entry is jax.P.UNCONSTRAINED for entry in entries)
        return x if is_silent else lax.with_sharding_constraint(x, jax.P(*entries))
