"""Placeholders for the library's fused kernels (`attention`, `cross_entropy`, `experts`) while a loss is analysed.

A kernel's loops and shards would hide which dims and examples belong together, and they are chosen for one shape and
one mesh. So a call is traced as a single equation that holds the kernel's **formula**: plain JAX code that computes the
same. The analyses read the formula, and `_passes/call_kernels.py` puts the kernel in once the shapes are final.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxdist._common.trees import PyTree

T = TypeVar("T")

# The named scopes around the formulas.
ATTENTION, CROSS_ENTROPY, EXPERTS = "jaxdist_attention", "jaxdist_cross_entropy", "jaxdist_experts"
# The scopes around the lookup of each chosen expert's weights, and around the loops that only a skewed router enters.
EXPERT_LOOKUP, OVERFLOW = "jaxdist_expert_lookup", "jaxdist_overflow"
# Scopes whose names end in numbers, which tell the report what an even router gives: how often the loop in the scope
# runs, and how many of the rows of a ragged all-to-all are real, as "8_of_10".
USUAL_TRIPS, USUAL_ROWS = "jaxdist_usual_trips_", "jaxdist_usual_rows_"
CHAIN = "jaxdist_chain"  # the scope around the optax chain, by which the report finds its matmuls
# The functions under `jit` that hold a kernel or its formula, so that layers share one trace of it.
_ENTRY_POINTS = {"run_attention": ATTENTION, "run_cross_entropy": CROSS_ENTROPY, "run_experts": EXPERTS}

# JAX keys its caches by this context, so a layer under `jit` is not mistaken for its formula later.
_uses_placeholders = jax.make_user_context(False)


def placeholders() -> contextlib.AbstractContextManager[Any]:
    """A context in which kernels are traced as placeholders."""
    return _uses_placeholders(True)


def uses_placeholders() -> bool:
    return _uses_placeholders.value


@dataclasses.dataclass(frozen=True)
class _Bound:
    """`fn(operands, settings)` as a function of the operands' leaves. It is equal for equal calls, unlike a closure."""

    fn: Callable[[PyTree, Any], jax.Array]
    structure: Any
    settings: Hashable

    def __call__(self, *leaves: jax.Array) -> jax.Array:
        return self.fn(self.structure.unflatten(leaves), self.settings)


@dataclasses.dataclass(frozen=True)
class _Mapped:
    fn: Callable[..., jax.Array]
    dims: tuple[int | None, ...]

    def __call__(self, *leaves: jax.Array) -> jax.Array:
        return jax.vmap(self.fn, self.dims)(*leaves)


def kernel_call(
    scope: str, kernel: Callable[..., jax.Array], formula: Callable[..., jax.Array], operands: PyTree, settings: Any
) -> jax.Array:
    """Stands in a trace for `kernel(operands, settings)`, which computes `formula(operands, settings)`."""
    leaves, structure = jax.tree.flatten(operands)
    return _bind(
        _Bound(kernel, structure, settings), jax.named_scope(scope)(_Bound(formula, structure, settings)), leaves
    )


def is_placeholder(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` comes from `kernel_call`. Its parameters are the `kernel` and the `formula`."""
    return eqn.primitive is _primitive


def called_kernel(eqn: core.JaxprEqn) -> str | None:
    """The kernel's name, if the equation is the `jit` around one. No pass may inline that."""
    return _ENTRY_POINTS.get(eqn.params["name"]) if eqn.primitive.name == "jit" else None


def kernel_of(eqn: core.JaxprEqn) -> str | None:
    """The kernel to whose formula an equation belongs."""
    scopes = str(eqn.source_info.name_stack)
    return next((kernel for kernel in (ATTENTION, CROSS_ENTROPY, EXPERTS) if kernel in scopes), None)


def looks_up_experts(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "gather" and EXPERT_LOOKUP in str(eqn.source_info.name_stack)


def makes_logits(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is the matmul of `cross_entropy`, or of an output head that the fuse pass has marked."""
    return eqn.primitive.name == "dot_general" and kernel_of(eqn) == CROSS_ENTROPY and has_table(eqn, table_side(eqn))


def table_side(matmul: Any) -> int:
    """Which operand of an output head's matmul is the table of weights: the second if that is a matrix."""
    return int(matmul.invars[1].aval.ndim == 2)


def has_table(matmul: Any, side: int) -> bool:
    """Whether the operand at `side` is a matrix with one contracted dim and no batch dim."""
    contracted, batch = matmul.params["dimension_numbers"]
    return matmul.invars[side].aval.ndim == 2 and len(contracted[side]) == 1 and not batch[side]


def vocabulary_and_features(matmul: core.JaxprEqn, operands: Sequence[Sequence[T]]) -> tuple[T, T]:
    """The table's vocabulary and feature dims, given each operand's dims in a matmul that `makes_logits`."""
    side = table_side(matmul)
    (features,) = matmul.params["dimension_numbers"][0][side]
    return operands[side][1 - features], operands[side][features]


def _bind(kernel: Callable[..., jax.Array], formula: Callable[..., jax.Array], leaves: Sequence[Any]) -> jax.Array:
    return _primitive.bind(*leaves, kernel=kernel, formula=jax.make_jaxpr(lambda *xs: formula(*xs))(*leaves))


def _by_formula(*leaves: jax.Array, kernel: Any, formula: Any) -> jax.Array:
    (result,) = core.jaxpr_as_fun(formula)(*leaves)
    return result


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
    """The JVP rule, for a loss that takes a gradient itself. The step's gradient goes through the real kernel."""
    return jax.jvp(lambda *xs: _by_formula(*xs, **params), list(primals), list(map(ad.instantiate_zeros, tangents)))


def _map(leaves: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[jax.Array, int]:
    formula = _Mapped(lambda *xs: _by_formula(*xs, **params), tuple(dims))
    return _bind(_Mapped(params["kernel"], tuple(dims)), formula, leaves), 0


_primitive = core.Primitive("jaxdist_kernel")
_primitive.def_abstract_eval(lambda *_, kernel, formula: formula.out_avals[0])
_primitive.def_impl(_by_formula)
mlir.register_lowering(_primitive, mlir.lower_fun(_by_formula, multiple_results=False))
ad.primitive_jvps[_primitive] = _differentiate
batching.primitive_batchers[_primitive] = _map


def is_sharded_by_features(table: tuple[int, ...], devices: int) -> bool:
    """Whether a `[vocabulary, features]` table is sharded by features, as `devices` divides only those."""
    return len(table) == 2 and table[0] % devices > 0 and table[1] % devices == 0
