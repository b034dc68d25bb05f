"""Runs the trace of a whole batch on a part of its rows, such as one replica's microbatch.

The user's function is not called again, so its constants, such as the size of the batch, keep their values. Only the
shapes change, and what depends on a row's position in the batch: iotas, random draws and sums. The `RowJaxpr` from
`_analysis/row_analysis.py` says where each array has its rows. Placeholders for the library's fused kernels are
replaced by the kernels, for the shapes and the mesh at hand.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from jaxdist._analysis.jaxprs import Jaxpr, bind_primitive, scan_operands, without_constants
from jaxdist._analysis.kernel_calls import is_placeholder
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import RowEquation, RowJaxpr, axes_at, scans_rows
from jaxdist._analysis.row_rules import SHARED, RowFact, RowRole
from jaxdist._collectives.mean import scaled
from jaxdist._common.trees import dtype_of, is_inexact, lowest
from jaxdist._passes.random_bits import bits_at, is_counter_based
from jaxdist._passes.scans import scan_with_body

Arrays = list[jax.Array]


class Part(NamedTuple):
    """Which rows of the batch a microbatch has.

    Attributes:
        positions: The position of each of its rows in the whole batch. Padding repeats a real row.
        is_real: For each row, whether it is not padding. None if no part has padding.
        is_first: Whether it is the one part that adds the constants of a sum. None if the part is the only one.
        share: If given, each part adds this share of a constant that is a float, and not the first part all of it.
            That rounds, but each replica then has its share of the constant and of its gradient.
    """

    positions: jax.Array
    is_real: jax.Array | None = None
    is_first: jax.Array | None = None
    share: jax.Array | None = None


def run_with_new_types(jaxpr: Jaxpr, arguments: Sequence[Any]) -> Arrays:
    """Runs a jaxpr that was traced under another mesh. Unlike evaluating it, a replay infers all types anew."""
    return Replay(None).run(RowAnalysis(1, is_differentiated=True).read(jaxpr, [SHARED] * len(arguments)), arguments)


class Replay:
    """Runs a `RowJaxpr` for one `part`. With `part=None`, the jaxpr must have no rows.

    For a sum over the examples, the result is the part's own term, in float32 or wider. The terms add up to the total.
    """

    def __init__(self, part: Part | None) -> None:
        self.part: Any = part
        self._rows = 0 if part is None else len(part.positions)
        self._calls: dict[Hashable, Callable[..., Arrays]] = {}

    def run(self, row_jaxpr: RowJaxpr, arguments: Sequence[Any]) -> Arrays:
        jaxpr, constants = without_constants(row_jaxpr.jaxpr)
        known = {var: (_untyped(x), SHARED) for var, x in zip(jaxpr.constvars, constants, strict=True)}
        known |= zip(jaxpr.invars, zip(arguments, row_jaxpr.arguments, strict=True), strict=True)

        def read(atom: Any, wanted: RowFact) -> Any:
            x, fact = known[atom] if isinstance(atom, core.Var) else (_untyped(atom.val), SHARED)
            return self._converted(x, wanted, row_jaxpr.rows) if fact.role is RowRole.SHARED else x

        scopes = source_info_util.current_name_stack()
        for row_eqn in row_jaxpr.row_eqns:
            source = row_eqn.eqn.source_info  # The user's lines and named scopes stay, for errors and profiles.
            with source_info_util.user_context(source.traceback, name_stack=scopes + source.name_stack):
                results = self.equation(row_eqn, list(map(read, row_eqn.eqn.invars, row_eqn.operands)), row_jaxpr.rows)
            known.update(zip(row_eqn.eqn.outvars, zip(results, row_eqn.results, strict=True), strict=True))
        return list(map(read, jaxpr.outvars, row_jaxpr.results))

    def equation(self, row_eqn: RowEquation, operands: Arrays, batch_rows: int) -> Sequence[jax.Array]:
        """The results of one equation, which was traced for `batch_rows` rows."""
        name, params = row_eqn.eqn.primitive.name, row_eqn.eqn.params
        if is_placeholder(row_eqn.eqn) and not row_eqn.bodies:
            return [params["kernel"](*operands)]
        if not row_eqn.bodies:
            return (
                self._reduced(row_eqn, operands)
                if row_eqn.reduces_rows
                else self._operation(row_eqn, operands, batch_rows)
            )
        body = functools.partial(self.run, row_eqn.bodies[0])
        match name:
            case "jit":
                return self._jitted(row_eqn)(operands)
            case "remat2":
                prevent_cse = bool(np.any(params["prevent_cse"]))
                return jax.checkpoint(body, policy=params["policy"], prevent_cse=prevent_cse)(operands)
            case "scan":
                length = None if scans_rows(row_eqn) else params["length"]
                return scan_with_body(row_eqn.eqn, body, scan_operands(row_eqn.eqn, operands), length)
            case "while":
                return self._while_loop(row_eqn, operands)
            case "cond":
                return self._cond(row_eqn, operands)
            case "custom_linear_solve":
                return self._linear_solve(row_eqn, operands)
            case "shard_map":
                return self._shard_map(row_eqn, operands)
            case "custom_jvp_call" | "custom_vjp_call" | "call_hi_primitive" if len(row_eqn.bodies) > 1:
                has_rows = any(fact.role is RowRole.ROWS for fact in row_eqn.operands + row_eqn.results)
                part = Part(self.part.positions) if has_rows else None
                return _with_custom_derivative(row_eqn, self.for_part)(part, operands)
        return body(operands)

    def _converted(self, x: Any, wanted: RowFact, batch_rows: int) -> Any:
        """The shared array `x` in the `wanted` role: the part's rows of it, or the part's term of it as a sum."""
        if wanted.role is RowRole.ROWS:
            return jnp.take(x, self._positions(wanted, batch_rows), wanted.dim, mode="clip")
        if wanted.role is not RowRole.SUM or self.part.is_first is None:
            return x
        if is_inexact(x) and self.part.share is not None:
            return scaled(x, self.part.share)
        return jnp.where(self.part.is_first, _widened(x), 0)

    def _positions(self, fact: RowFact, batch_rows: int) -> jax.Array:
        """Where the part's entries along the dim of rows stand in the whole array."""
        views, entries = np.arange(fact.outer)[:, None, None], np.arange(fact.inner)
        return ((views * batch_rows + self.part.positions[:, None]) * fact.inner + entries).ravel()

    def _operation(self, row_eqn: RowEquation, operands: Arrays, batch_rows: int) -> Sequence[jax.Array]:
        eqn, name = row_eqn.eqn, row_eqn.eqn.primitive.name
        fact = row_eqn.results[0] if row_eqn.results else SHARED
        makes_rows = fact.role is RowRole.ROWS and all(operand.role is RowRole.SHARED for operand in row_eqn.operands)
        if makes_rows and name == "random_bits":
            return [self._random_bits(eqn, operands[0], fact, batch_rows)]
        if makes_rows and name == "iota" and eqn.params["dimension"] == fact.dim:
            positions = self._positions(fact, batch_rows).astype(eqn.params["dtype"])
            return [lax.broadcast_in_dim(positions, resized_shape(eqn.params["shape"], fact, self._rows), [fact.dim])]
        if fact.role is RowRole.SUM and not describe(eqn).is_one_to_one:
            return self._term(eqn, operands)
        return bind(
            eqn, operands, **_resized_params(row_eqn, batch_rows, self._rows) if fact.role is RowRole.ROWS else {}
        )

    def _term(self, eqn: Any, operands: Arrays) -> Sequence[jax.Array]:
        """Runs an operation whose result is a term of a sum, with all its floats widened."""
        if self.part.is_first is None:
            return bind(eqn, operands)
        result_types = {name: eqn.params.get(name) for name in ("new_dtype", "preferred_element_type")}
        wide = {name: _wide_type(dtype) for name, dtype in result_types.items() if dtype is not None}
        if not isinstance(eqn.params.get("precision"), tuple | None):  # An algorithm names the operands' types.
            wide["precision"] = (lax.Precision.HIGHEST,) * 2
        if eqn.primitive.name == "scatter-add":  # It holds its addition as a jaxpr, in the old type.
            target, indices, updates = map(_widened, operands)
            return [lax.scatter_add(target, indices, updates, eqn.params["dimension_numbers"], mode=eqn.params["mode"])]
        return bind(eqn, list(map(_widened, operands)), **wide)

    def _reduced(self, row_eqn: RowEquation, operands: Arrays) -> Sequence[jax.Array]:
        """The part's term of a sum over the examples, or its own extreme."""
        role = row_eqn.results[0].role
        position = max(i for i, fact in enumerate(row_eqn.operands) if fact.role is RowRole.ROWS)
        if self.part.is_real is not None:
            x = operands[position]
            neutral: Any = 0
            if role is not RowRole.SUM:
                neutral = lowest(x.dtype) if role is RowRole.MAX else flipped(lowest(x.dtype))
            operands[position] = masked(x, row_eqn.operands[position], self.part.is_real, neutral)
        return self._term(row_eqn.eqn, operands) if role is RowRole.SUM else bind(row_eqn.eqn, operands)

    def _random_bits(self, eqn: Any, key: jax.Array, fact: RowFact, batch_rows: int) -> jax.Array:
        """The part's rows of the bits that one device would draw. JAX's default generator need not draw the others."""
        if not is_counter_based(key):
            return self._converted(bind(eqn, [key])[0], fact, batch_rows)
        positions = self._positions(fact, batch_rows)
        return bits_at(key, eqn.params["shape"], eqn.params["bit_width"], fact.dim - key.ndim, positions)

    def _jitted(self, row_eqn: RowEquation) -> Callable[..., Arrays]:
        """The body of a `jit` as a function. Layers that shared a jaxpr share one again, which saves compile time."""
        body = row_eqn.bodies[0]
        if (key := (id(body.jaxpr), body.arguments, body.results)) not in self._calls:

            def call(operands: Arrays) -> Arrays:
                return self.run(body, operands)

            call.__name__ = row_eqn.eqn.params["name"]
            self._calls[key] = jax.jit(call)
        return self._calls[key]

    def _while_loop(self, row_eqn: RowEquation, operands: Arrays) -> Sequence[jax.Array]:
        """Binds the primitive directly, since `lax.while_loop` takes no condition for each example."""
        (condition, body), part = row_eqn.bodies, jax.tree.leaves(self.part)
        first, second = itertools.accumulate(row_eqn.eqn.params[name] for name in ("cond_nconsts", "body_nconsts"))
        return bind(
            row_eqn.eqn,
            [*part, *operands[:first], *part, *operands[first:]],
            cond_jaxpr=self._body_jaxpr(condition, operands[:first] + operands[second:]),
            body_jaxpr=self._body_jaxpr(body, operands[first:]),
            cond_nconsts=len(part) + first,
            body_nconsts=len(part) + second - first,
        )

    def _cond(self, row_eqn: RowEquation, operands: Arrays) -> Sequence[jax.Array]:
        """Binds the primitive directly, since `lax.switch` cannot say that each branch is for its own platform."""
        index, *others = operands
        branches = tuple(self._body_jaxpr(branch, others) for branch in row_eqn.bodies)
        return bind(row_eqn.eqn, [index, *jax.tree.leaves(self.part), *others], branches=branches)

    def _linear_solve(self, row_eqn: RowEquation, operands: Arrays) -> Sequence[jax.Array]:
        lengths, part, supply = row_eqn.eqn.params["const_lengths"], jax.tree.leaves(self.part), iter(operands)
        constants = [list(itertools.islice(supply, count)) for count in lengths]
        vector = list(supply)
        functions = (self._body_jaxpr(body, own + vector) for body, own in zip(row_eqn.bodies, constants, strict=True))
        return bind(
            row_eqn.eqn,
            [*(x for own in constants for x in (*part, *own)), *vector],
            jaxprs=type(lengths)(*functions),
            const_lengths=type(lengths)(*(len(part) + count for count in lengths)),
        )

    def _body_jaxpr(self, body: RowJaxpr, arguments: Arrays) -> Jaxpr:
        """The jaxpr of a body that takes the part's arrays before its own arguments."""
        return jax.make_jaxpr(lambda part, *xs: self.for_part(part).run(body, xs))(self.part, *arguments)

    def _shard_map(self, row_eqn: RowEquation, operands: Arrays) -> Arrays:
        params, (body,) = row_eqn.eqn.params, row_eqn.bodies
        by_rows = jax.P(row_axes(row_eqn) or None)

        def on_device(part: Any, *shards: jax.Array) -> Arrays:
            return self.for_part(part and part._replace(positions=part.positions % body.rows)).run(body, shards)

        mapped = jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=(jax.tree.map(lambda x: by_rows if x.ndim else jax.P(), self.part), *params["in_specs"]),
            out_specs=list(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        return mapped(self.part, *operands)

    def for_part(self, part: Part | None) -> "Replay":
        """A replay of the same kind for `part`, in a body that cannot capture the part and takes it as an operand."""
        return Replay(part)


def _wide_type(dtype: Any) -> Any:
    is_narrow_float = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32
    return np.dtype(np.float32) if is_narrow_float else dtype


def _widened(x: Any) -> jax.Array:
    return jnp.asarray(x, _wide_type(dtype_of(x)))


def row_axes(shard_map: RowEquation) -> tuple[str, ...]:
    """The axes over which a `shard_map` shards the rows."""
    specs, sizes = shard_map.eqn.params["in_specs"], shard_map.eqn.params["mesh"].shape
    pairs = zip(specs, shard_map.operands, strict=True)
    return next((axes_at(spec, fact.dim, sizes) for spec, fact in pairs if fact.role is RowRole.ROWS), ())


def resized_shape(shape: Sequence[int], fact: RowFact, rows: int) -> tuple[int, ...]:
    return tuple(fact.size(rows) if dim == fact.dim else size for dim, size in enumerate(shape))


def masked(x: jax.Array, fact: RowFact, is_real: jax.Array, neutral: Any = 0) -> jax.Array:
    """`x` with `neutral` in the rows that are padding."""
    along_dim = lax.broadcast_in_dim(is_real, (fact.outer, len(is_real), fact.inner), [1]).ravel()
    return jnp.where(lax.broadcast_in_dim(along_dim, x.shape, [fact.dim]), x, jnp.asarray(neutral, x.dtype))


def flipped(x: Any) -> Any:
    """`x` in the opposite order, which turns a minimum into a maximum. Doing it twice gives `x`."""
    return -x if is_inexact(x) else ~x


def _untyped(constant: Any) -> Any:
    """`constant` without the mesh of its trace, which the type of a constant on the host may name."""
    names_mesh = isinstance(constant, np.ndarray) and not jax.typeof(constant).sharding.mesh.empty
    return np.asarray(constant) if names_mesh else constant


def bind(eqn: Any, operands: Sequence[Any], **changes: Any) -> Sequence[jax.Array]:
    """Runs the primitive of `eqn` on `operands` under the current mesh, with `changes` to its parameters."""
    # The equation's context and its results' types name the mesh of the trace, whose axes may be manual by now.
    mesh = jax.sharding.get_abstract_mesh()
    if not describe(eqn).places_arrays and not mesh.explicit_axes:
        changes |= {name: None for name in ("sharding", "out_sharding") if name in eqn.params}
    with eqn.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
        results = bind_primitive(eqn.primitive, *operands, **eqn.params | changes)
    return results if eqn.primitive.multiple_results else [results]


def _resized_params(row_eqn: RowEquation, batch_rows: int, rows: int) -> dict[str, Any]:
    """The equation's parameters that depend on the number of rows, changed from `batch_rows` to `rows`."""
    params, result, source = row_eqn.eqn.params, row_eqn.results[0], next(iter(row_eqn.operands), SHARED)

    def resized(name: str, dim: int) -> dict[str, Any]:
        return {name: tuple(x * rows // batch_rows if i == dim else x for i, x in enumerate(params[name]))}

    match row_eqn.eqn.primitive.name:
        case "broadcast_in_dim" | "iota":
            return resized("shape", result.dim)
        case "reshape":
            return resized("new_sizes", result.dim)
        case "slice":
            return resized("start_indices", result.dim) | resized("limit_indices", result.dim)
        case "split" if params["axis"] == result.dim:
            return {"sizes": tuple(fact.size(rows) for fact in row_eqn.results)}
        case "vprim":
            return {"__axis_size": result.size(rows)}
        case "tile" if source.role is RowRole.SHARED:
            return resized("reps", result.dim)
        case "gather" | "dynamic_slice" if source.role is RowRole.ROWS and params["slice_sizes"][source.dim] > 1:
            return resized("slice_sizes", source.dim)
    return {}


def _with_custom_derivative(
    row_eqn: RowEquation, replay: Callable[[Part | None], Replay]
) -> Callable[[Part | None, Arrays], Arrays]:
    """A function of a part and the operands that replays a call together with its custom derivative.

    The rules run when JAX differentiates, long after this trace, so they get the part as an operand.
    """
    assert row_eqn.derived is not None
    function, rule, *others = row_eqn.bodies  # Only a `custom_vjp` has a third, its backward rule.
    inputs, outputs = row_eqn.derived
    count = len(row_eqn.results)

    def call(part: Part | None, operands: Arrays) -> Arrays:
        return replay(part).run(function, operands)

    def jvp(primals: tuple[Any, Arrays], tangents: tuple[Any, Arrays]) -> tuple[Arrays, list[Any]]:
        (part, operands), (_, given) = primals, tangents
        results = replay(part).run(rule, operands + [given[i] for i in inputs])
        new = dict(zip(outputs, results[count:], strict=True))
        no_tangent = functools.partial(np.zeros, dtype=jax.dtypes.float0)
        return results[:count], [new[i] if i in new else no_tangent(x.shape) for i, x in enumerate(results[:count])]

    def forward(part: Part | None, operands: Arrays) -> tuple[Arrays, Any]:
        results = replay(part).run(rule, operands)
        return results[:count], (part, results[count:])

    def backward(saved: Any, cotangents: Arrays) -> tuple[None, list[Any]]:
        part, residuals = saved
        new = dict(zip(inputs, replay(part).run(others[0], residuals + [cotangents[i] for i in outputs]), strict=True))
        return None, [new.get(i) for i in range(len(row_eqn.operands))]

    if not others:
        with_jvp = jax.custom_jvp(call)
        with_jvp.defjvp(jvp)
        return with_jvp
    with_vjp = jax.custom_vjp(call)
    with_vjp.defvjp(forward, backward)
    return with_vjp
