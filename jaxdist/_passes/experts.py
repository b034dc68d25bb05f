"""`experts`, a mixture of experts that drops no token.

The user's function of one expert is traced once, on a single row. That jaxpr then gets the trainer's precision, and is
replayed wherever the rows are, which is why this kernel lives among the passes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.fingerprints import are_alike
from jaxdist._analysis.flat import Flat, new_jaxpr
from jaxdist._analysis.jaxprs import Jaxpr, shape_of, users_line, variables_in, with_inner
from jaxdist._analysis.precision import Precision
from jaxdist._analysis.primitives import Kind, Primitive, describe
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_rules import ROWS, SHARED
from jaxdist._common.signatures import hide_statics, show_statics
from jaxdist._common.trees import PyTree, is_inexact, named_leaves, with_leaves
from jaxdist._kernels.dispatch import Expert, dispatch_and_combine
from jaxdist._kernels.expert_blocks import ExpertWeights
from jaxdist._kernels.operands import asked_precision, in_any_mesh, trainers_precision, varying_alike
from jaxdist._passes.float8 import layer_in_float8
from jaxdist._passes.options import PassOptions
from jaxdist._passes.precision import round_matmuls
from jaxdist._passes.replay import run_with_new_types
from jaxdist._passes.retype import for_present_mesh
from jaxdist._passes.rewrite import Bind, Wrapper, rewrite

_Operands = tuple[jax.Array, ExpertWeights, jax.Array, jax.Array]  # the tokens, the weights, the choices and the gates


@dataclasses.dataclass(frozen=True)
class _Traced:
    """One expert on one row. The jaxpr takes what the function has closed over, the expert's weights and the row.

    Layers with the same function compare equal, so they share one trace of the kernel.
    """

    jaxpr: core.Jaxpr
    precision: Precision | None

    def __hash__(self) -> int:
        return hash(tuple(eqn.primitive for eqn in self.jaxpr.eqns))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traced) and self.precision == other.precision and are_alike(self.jaxpr, other.jaxpr)


def experts(
    fn: Callable[[PyTree, jax.Array], jax.Array],
    weights: PyTree,
    tokens: ArrayLike,
    choices: ArrayLike,
    gates: ArrayLike,
) -> jax.Array:
    """For each token, the sum over its choices of `gate * fn(weights[choice], token)`: a mixture of experts.

    The tokens are sorted by expert, and each expert runs on its own rows. None is dropped, however skewed the router
    (Gale et al., 2022, arxiv.org/abs/2211.15841). In a loss, it runs in the trainer's `precision`, and under the plan's
    `expert` axis the weights stay where they are and the tokens travel.

    Args:
        fn: `fn(own_weights, rows)` maps `[n, features]` to `[n, outputs]`, each row on its own.
        weights: A pytree whose arrays have a first dim of experts.
        tokens: `[..., features]`.
        choices: Integers, `[..., k]`. A negative one is ignored. One beyond the experts gives NaN.
        gates: `[..., k]`.

    Returns:
        `[..., outputs]`.

    Example:
        >>> scales, tokens = jnp.array([1.0, 10.0, 100.0]), jnp.ones((2, 1))
        >>> jd.experts(jnp.multiply, scales, tokens, jnp.array([[0, 1], [2, 0]]), jnp.full((2, 2), 0.5)).tolist()
        [[5.5], [50.5]]
    """
    tokens, choices, gates = map(jnp.asarray, (tokens, choices, gates))
    weights = hide_statics(weights)
    own = list(map(jnp.asarray, jax.tree.leaves(weights)))
    _check(weights, tokens, choices, gates)
    own, tokens, choices, gates = varying_alike((own, tokens, choices.astype(jnp.int32), gates))
    gates = jnp.where(choices >= 0, gates, jnp.zeros_like(gates))  # A token that is masked throughout may have NaN.

    def on_rows(own: list[jax.Array], rows: jax.Array) -> jax.Array:
        return fn(show_statics(with_leaves(weights, own)), rows)

    def on_a_row(own: list[jax.Array], row: jax.Array) -> jax.Array:
        result = on_rows(own, row[None])
        if getattr(result, "shape", ())[:-1] != (1,) or not is_inexact(result):
            found = jax.tree.map(lambda x: jax.typeof(x).str_short(), result)
            raise ValueError(f"For one row, fn gives {found}, but it must map [n, features] to floats, [n, outputs].")
        return result[0]

    def entry(x: jax.Array, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, x.dtype)

    one_expert = [entry(x, x.shape[1:]) for x in own]
    closed = jax.make_jaxpr(on_a_row)(one_expert, entry(tokens, tokens.shape[-1:]))
    if draw := next((eqn for eqn in closed.eqns if _holds(eqn, lambda x: x.kind is Kind.RANDOM)), None):
        raise ValueError(
            f"fn draws random numbers at {users_line(draw)}, which all rows would share. Apply dropout to the tokens "
            "or to the result of jaxdist.experts."
        )
    _require_rows_apart(jax.make_jaxpr(on_rows)(one_expert, entry(tokens, (2, tokens.shape[-1]))))
    flat, (result,) = Flat.of(closed), closed.out_avals
    flat.inline_calls(lambda eqn: eqn.primitive.name == "jit" and _holds(eqn, lambda x: x.is_matmul))
    jaxpr = new_jaxpr([*flat.constants, *flat.arguments], flat.eqns, flat.results)
    _, shared = varying_alike((tokens, list(map(jnp.asarray, flat.constants.values()))))
    dtype = jnp.result_type(result.dtype, gates)
    if not choices.size:
        return jnp.zeros((*choices.shape[:-1], *result.shape), dtype)
    traced = _Traced(jaxpr, trainers_precision(asked_precision()))
    mixed = run_experts((tokens, ExpertWeights(own, shared), choices, gates), traced)
    return jnp.where((choices < len(own[0])).all(-1, keepdims=True), mixed, jnp.nan).astype(dtype)


def _holds(eqn: core.JaxprEqn, is_wanted: Callable[[Primitive], bool]) -> bool:
    return any(is_wanted(describe(x)) for x in with_inner(eqn))


def _require_rows_apart(on_two_rows: Jaxpr) -> None:
    """Raises if the expert reduces over its rows. Operations that the analysis cannot follow are trusted."""
    flat = Flat.of(on_two_rows)
    flat.inline_calls(lambda eqn: describe(eqn).is_plain_call)
    row_jaxpr = RowAnalysis(2, is_differentiated=False).read(
        flat.closed(), [SHARED] * (len(flat.arguments) - 1) + [ROWS]
    )
    if mixing := next((row_eqn.eqn for row_eqn in row_jaxpr.row_eqns if row_eqn.reduces_rows), None):
        raise ValueError(
            f"fn reduces over its rows at {users_line(mixing)}, but must treat each on its own, since which rows an "
            "expert gets at once depends on the plan. Reduce over the last dim, or outside jaxdist.experts."
        )


def _check(weights: PyTree, tokens: jax.Array, choices: jax.Array, gates: jax.Array) -> None:
    counts = {name or "weights": jnp.shape(x)[:1] for name, x in named_leaves(weights)}
    if len(set(counts.values())) != 1 or set(counts.values()) & {(), (0,)}:
        raise ValueError(
            f"Every array of weights must have a first dim of experts, but the first dims are {counts}. Stack the "
            "experts' weights, and let fn close over any that they share."
        )
    if not tokens.ndim or not jnp.issubdtype(tokens.dtype, jnp.inexact):
        raise ValueError(f"tokens is {tokens.dtype}{list(tokens.shape)}, but must be floats: [..., features].")
    is_integer = jnp.issubdtype(choices.dtype, jnp.integer)
    if (
        not is_integer
        or choices.ndim != tokens.ndim
        or tokens.shape[:-1] != choices.shape[:-1]
        or gates.shape != choices.shape
    ):
        raise ValueError(
            f"choices is {choices.dtype}{list(choices.shape)} and gates {gates.dtype}{list(gates.shape)}, but for "
            f"tokens of shape {tokens.shape} both must be {[*tokens.shape[:-1], 'k']}, and the choices integers, as "
            "from gates, choices = jax.lax.top_k(probabilities, k)."
        )


@functools.partial(jax.jit, static_argnums=1)
def run_experts(operands: _Operands, traced: _Traced) -> jax.Array:
    if kernel_calls.uses_placeholders():
        return kernel_calls.kernel_call(kernel_calls.EXPERTS, run_experts, _formula, operands, traced)
    return in_any_mesh(functools.partial(_kernel, traced), operands, result_dims=operands[0].ndim - 1)


def _replayed(jaxpr: core.Jaxpr, weights: ExpertWeights, row: jax.Array) -> jax.Array:
    """Runs one expert on one row."""
    arrays = [*weights.shared, *weights.own, row]
    typed = [x.astype(var.aval.dtype) for x, var in zip(arrays, jaxpr.invars, strict=True)]  # type: ignore[attr-defined]
    return run_with_new_types(jaxpr, typed)[0]


def _formula(operands: _Operands, traced: _Traced) -> jax.Array:
    """`experts` in plain JAX, with a lookup of the weights for each choice. The analyses read this form."""
    tokens, weights, choices, gates = operands
    with jax.named_scope(kernel_calls.EXPERT_LOOKUP):
        chosen = [x.at[choices].get(mode="clip", wrap_negative_indices=False) for x in weights.own]

    def run(own: list[jax.Array], row: jax.Array) -> jax.Array:
        return _replayed(traced.jaxpr, weights._replace(own=own), row)

    for _ in choices.shape:
        run = jax.vmap(run)
    results = run(chosen, jnp.broadcast_to(tokens[..., None, :], (*choices.shape, tokens.shape[-1])))
    results = results.astype(jnp.promote_types(results.dtype, jnp.float32))
    return (jnp.where(choices[..., None] >= 0, results, 0) * gates[..., None]).sum(-2)


def _kernel(traced: _Traced, operands: _Operands) -> jax.Array:
    """Sends the tokens to their experts, runs those, and combines the results.

    Arrays that only half-precision matmuls take or give are cast before they are sent, which changes no result.
    """
    tokens, weights, choices, gates = operands
    jaxpr, precision = traced.jaxpr, traced.precision
    (result,) = (jax.ShapeDtypeStruct(shape_of(var), var.aval.dtype) for var in jaxpr.outvars)  # type: ignore[attr-defined]
    if precision:
        half, matmuls = precision.dtype, list(filter(precision.takes, jaxpr.eqns))
        rounded = _only_for(matmuls, jaxpr)
        arrays = [*weights.shared, *weights.own, tokens]
        *arrays, tokens = (x.astype(half) if var in rounded else x for x, var in zip(arrays, jaxpr.invars, strict=True))
        weights = ExpertWeights(arrays[len(weights.shared) :], arrays[: len(weights.shared)])
        result = result.update(dtype=half) if _is_from(matmuls, jaxpr) else result
        jaxpr = round_matmuls(for_present_mesh(jaxpr, PassOptions()), PassOptions(precision))
    jaxpr = rewrite(jaxpr, [_on_a_vector])

    def on_rows(weights: ExpertWeights, rows: jax.Array) -> jax.Array:
        return jax.vmap(functools.partial(_replayed, jaxpr, weights))(rows).astype(result.dtype)

    run = layer_in_float8(on_rows, precision) if precision and precision.has_float8 else on_rows
    return dispatch_and_combine(Expert(run, result), weights, tokens, choices, gates)


def _on_a_vector(eqn: Any) -> Wrapper | None:
    """The rule that turns a matmul of `[1, features]` into one of a vector.

    Under `vmap`, the former would have two dims of rows, which costs a transpose in its gradient.
    """

    def wrapper(bind: Bind, row: jax.Array, matrix: jax.Array, **params: Any) -> jax.Array:
        (_, contracted), batch = params["dimension_numbers"]
        return bind(row[0], matrix, **params | {"dimension_numbers": (((0,), contracted), batch)})[None]

    if eqn.primitive.name != "dot_general" or shape_of(eqn.invars[0])[:-1] != (1,):
        return None
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    return wrapper if contracted == (1,) and not batch and eqn.params["out_sharding"] is None else None


def _is_move(eqn: Any) -> bool:
    return describe(eqn).is_move or eqn.primitive.name == "slice"


def _only_for(matmuls: Sequence[Any], jaxpr: core.Jaxpr) -> set[core.Var]:
    """The arguments of `jaxpr` that are used only by these `matmuls`, perhaps through reshapes and slices."""
    others, own = set(variables_in(jaxpr.outvars)), set(map(id, matmuls))
    for eqn in reversed(jaxpr.eqns):
        if id(eqn) not in own and not (_is_move(eqn) and others.isdisjoint(eqn.outvars)):
            others.update(variables_in(eqn.invars))
    return {var for var in jaxpr.invars if var not in others and is_inexact(var.aval)}


def _is_from(matmuls: Sequence[Any], jaxpr: core.Jaxpr) -> bool:
    """Whether all results of `jaxpr` come from these `matmuls`, perhaps through reshapes and slices."""
    made = {eqn.outvars[0] for eqn in matmuls}
    for eqn in jaxpr.eqns:
        if _is_move(eqn) and made.issuperset(variables_in(eqn.invars)):
            made.update(eqn.outvars)
    return made.issuperset(variables_in(jaxpr.outvars))
