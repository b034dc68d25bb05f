"""Runs a model that names axes of its own: in collectives, in constraints, or in `out_sharding=`.

JAX checks those names as it traces. So a model that cannot be traced on the plan's mesh is traced on one that has the
names in `logical_rules`. That trace is then replayed on the plan's mesh, with the axes that the names stand for.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.jaxprs import named_axes, users_line, with_axes
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import RowEquation
from jaxdist._analysis.row_rules import SHARED
from jaxdist._analysis.trace import LossInputs, LossOutputs, MicrobatchLoss, traced
from jaxdist._collectives.axes import is_bound
from jaxdist._common.flax_support import LogicalRules
from jaxdist._common.trees import with_leaves
from jaxdist._passes.replay import Arrays, Replay, bind
from jaxdist._plans.mesh import AXES, DATA

_Meanings = Mapping[str, tuple[str, ...]]  # for each of the model's names, the plan's axes

_ADVICE = (
    "If the model names axes of its own, tell the plan what they stand for, as in jaxdist.hybrid_parallel(..., "
    f"logical_rules=[('batch', 'data'), ('tp', 'model')]). In a sharding, a name can stand for any of {AXES}, or None. "
    "In a collective, it can stand only for 'data'. A shard_map must not name another mesh than the plan's. Leave "
    "mesh= out, and it takes that of whichever plan it runs under."
)


class _OwnMesh(NamedTuple):
    """A kind of mesh that a model may have been written for.

    Attributes:
        is_untyped: Whether explicit axes are kept out of the arrays' types. They then bind only the operations that
            name them, and the loss around the model is free. But JAX also drops a sum over any such axis.
        has_replicas: Whether `data` and the model's names for it are among its axes.
    """

    axis_type: AxisType
    is_untyped: bool = False
    has_replicas: bool = True


def with_own_axes(fn: MicrobatchLoss, inputs: LossInputs, rules: LogicalRules) -> LossOutputs:
    """`fn(inputs)`, on the first kind of mesh on which it can be traced. Most models take the plan's own.

    Raises:
        NameError: If the model has a collective but `data` is not bound. The caller may then bind that, and try again.
    """
    meanings = {name: tuple(jax.tree.leaves(axes)) for name, axes in reversed(rules)}  # The first rule holds.
    has_replicas = is_bound(DATA)
    own_meshes = [
        _OwnMesh(AxisType.Auto),
        _OwnMesh(AxisType.Explicit, is_untyped=True, has_replicas=False),
        _OwnMesh(AxisType.Explicit, is_untyped=not has_replicas),
    ]
    errors: list[Exception] = []
    for own_mesh in None, *own_meshes:
        try:
            return fn(inputs) if own_mesh is None else _translated(fn, inputs, meanings, own_mesh)
        except NameError as error:
            if error.name or not has_replicas:  # Only a NameError from Python itself has a `name`.
                raise
            errors.append(error)
        except ValueError as error:
            errors.append(error)
    first, *others = dict.fromkeys(map(str, errors))
    if not others and not isinstance(errors[0], NameError):  # The error has nothing to do with the mesh.
        raise errors[0]
    on_others = "".join(f"\nOn a mesh with the names in logical_rules: {message}" for message in others)
    raise ValueError(f"{first}{on_others}\n{_ADVICE}") from errors[0]


def _translated(fn: MicrobatchLoss, inputs: LossInputs, meanings: _Meanings, own_mesh: _OwnMesh) -> LossOutputs:
    """Traces `fn` on a mesh with the model's axis names, and replays the trace on the plan's mesh."""
    plans, axis_type = jax.sharding.get_abstract_mesh(), own_mesh.axis_type
    aliases = [name for name, axes in meanings.items() if DATA in axes and name != DATA]
    left_out = () if own_mesh.has_replicas else (DATA, *aliases)
    names = tuple(name for name in dict.fromkeys((*AXES, *meanings)) if name not in left_out)
    # The named axes have size 1, so any size divides. JAX only demands as many devices as the enclosing mesh has.
    own = AbstractMesh((max(plans.size, 1), *[1] * len(names)), ("_devices", *names), (axis_type,) * (1 + len(names)))

    def read() -> Any:
        jaxpr, outputs = traced(fn, inputs)
        return RowAnalysis(inputs.rows, is_differentiated=True).read(jaxpr, [SHARED] * len(inputs.arrays)), outputs

    bound = [(name, lax.axis_size(DATA)) for name in aliases] if is_bound(DATA) else []
    with (
        jax.sharding.use_abstract_mesh(own),
        jax.remove_size_one_mesh_axis_from_type(own_mesh.is_untyped),
        kernel_calls.placeholders(),
    ):
        row_jaxpr, outputs = with_axes(bound, read)
    return with_leaves(outputs, _Renaming(meanings, axis_type).run(row_jaxpr, inputs.arrays))


class _Renaming(Replay):
    """A replay that replaces the model's axis names by the plan's."""

    def __init__(self, meanings: _Meanings, axis_type: AxisType) -> None:
        super().__init__(None)
        self._meanings, self._axis_type = meanings, axis_type

    def for_part(self, part: Any) -> Replay:
        return _Renaming(self._meanings, self._axis_type)

    def equation(self, row_eqn: RowEquation, operands: Arrays, whole: int) -> Sequence[jax.Array]:
        eqn, name = row_eqn.eqn, row_eqn.eqn.primitive.name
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
        results = super().equation(row_eqn, operands, whole)
        asked = eqn.params.get("out_sharding") if name == "dot_general" else None
        return [self._constrained(results[0], asked)] if asked else results

    def _constrained(self, x: jax.Array, sharding: Any) -> jax.Array:
        """`x`, constrained to `sharding` with the model's axis names translated.

        An explicit sharding has no way to leave a dim unconstrained, so there a dim without a name is left to the plan.
        """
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
