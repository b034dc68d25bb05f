"""What the kernels share: helpers for the mesh and for dtypes, and the operands of attention.

A mesh axis is "manual" inside a `shard_map` that binds it. All other axes are the compiler's to shard over.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist._analysis.precision import Precision
from jaxdist._analysis.softmax import Fill
from jaxdist._collectives.axes import compiler_axes, is_bound, mapped_axes, tracked_axes, vary, varying_axes
from jaxdist._common.checks import check_number
from jaxdist._common.trees import PyTree
from jaxdist._plans.mesh import AXES, BATCH_AXES, SEQUENCE


def platform() -> str:
    """The platform that the current trace is for, such as "gpu". It need not be this machine's."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def can_use_shard_map() -> bool:
    """Whether a kernel may open a `shard_map` of its own.

    The axes that are not yet manual must be a plan's, so that we know what each one shards. And there must be no
    enclosing `shard_map` with `check_vma`, since ours turns that off.
    """
    return set(compiler_axes()) <= set(AXES) and not tracked_axes(mapped_axes())


def free_axes(*names: str) -> tuple[str, ...]:
    """The axes among `names` that a kernel can shard its work over.

    An axis that a `shard_map` or a `vmap` has bound is not free. The trainer's `vmap` binds `data`.
    """
    return tuple(name for name in names if name in compiler_axes() and not is_bound(name))


def device_count(axes: Iterable[str]) -> int:
    return math.prod(compiler_axes()[axis] for axis in axes)


def token_axes(shape: tuple[int, ...]) -> list[tuple[str, ...]]:
    """The mesh axes that shard each dim of an array with one entry per token, such as `[examples, tokens]`.

    The batch axes take the first dim, and `sequence` takes the longest of the others. Replicated dims at the end are
    left out. The choice affects only memory and traffic, not the numbers.
    """
    example_axes, sequence = free_axes(*BATCH_AXES), free_axes(SEQUENCE)
    if not shape:
        return []
    axes: list[tuple[str, ...]] = [()] * len(shape)
    if shape[0] % device_count(example_axes) == 0:
        axes[0] = example_axes
    token_dim = max(range(1, len(shape)), key=shape.__getitem__, default=0)
    if shape[token_dim] >= device_count(axes[token_dim] + sequence):
        axes[token_dim] += sequence
    while axes and not axes[-1]:
        axes.pop()
    return axes


def on_shards(fn: Callable[..., Any], in_specs: tuple[PyTree, ...], out_specs: PyTree) -> Callable[..., Any]:
    """`fn` on each device's own shards. All axes become manual, as a TPU demands of a Pallas kernel."""
    axes = set(jax.sharding.get_abstract_mesh().axis_names) - set(mapped_axes())
    return jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)


def varying_alike(operands: PyTree) -> PyTree:
    """In a `shard_map` with `check_vma`, marks all operands as varying over every axis that any of them varies over.

    Call it before casting to a half type. Its gradient is a sum over the devices, which should be taken in full
    precision.
    """
    differs_over = frozenset().union(*map(varying_axes, jax.tree.leaves(operands)))
    return jax.tree.map(lambda x: vary(x, differs_over), operands)


def in_any_mesh(fn: Callable[[PyTree], jax.Array], operands: PyTree, result_dims: int) -> jax.Array:
    """`fn(operands)`, run with Auto mesh axes even if the caller's are Explicit.

    Under Explicit axes, the result's first `result_dims` dims are sharded as those of the first operand are.
    """
    leaves = jax.tree.leaves(operands)
    # If the caller has not used `jax.set_mesh`, take the mesh from the operands' shardings.
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            spec = jax.P(*tuple(jax.typeof(leaves[0]).sharding.spec)[:result_dims])
            return jax.sharding.auto_axes(fn, out_sharding=spec)(operands)
        return fn(operands)


# JAX keys its caches by this context, so two trainers with different precisions can share a layer under `jit`.
_precision = jax.make_user_context(None)
_DEFAULT_PRECISIONS = None, "default", lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT


def kernels_in(precision: Precision) -> contextlib.AbstractContextManager[Any]:
    """Within it, kernels run in this precision."""
    return _precision(precision)


def asked_precision(precision: Any = None) -> Any:
    """The matmul precision that `precision` or else `jax.default_matmul_precision` asks for. None is the default."""
    asked = jax.config.jax_default_matmul_precision if precision is None else precision
    return None if asked in _DEFAULT_PRECISIONS else asked


def trainers_precision(asked: Any) -> Precision | None:
    """The precision of the trainer around this call, unless the matmuls have `asked` for one of their own."""
    return _precision.value if asked is None else None


def half_type(asked: Any) -> Any:
    """The type to which that precision rounds, or None."""
    precision = trainers_precision(asked)
    return precision.dtype if precision else None


def wide_type(x: jax.Array) -> Any:
    """The dtype of `x`, widened to at least float32."""
    return jnp.promote_types(x.dtype, jnp.float32)


def wide_einsum(subscripts: str, left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """An `einsum` whose result is at least float32. With half operands, its derivative's matmuls stay in half."""
    if left.dtype == wide_type(left):
        return jnp.einsum(subscripts, left, right, precision=precision)
    return _half_einsum(subscripts, left, right)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _half_einsum(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    if platform() == "cpu":
        # With AVX-512, some bfloat16 matmuls with a float32 result fail as they run. This gives the same numbers.
        return jnp.einsum(subscripts, left.astype(jnp.float32), right.astype(jnp.float32), precision="highest")
    return jnp.einsum(subscripts, left, right, precision="default", preferred_element_type=jnp.float32)


@_half_einsum.defjvp
def _(subscripts: str, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule would multiply a float32 cotangent by a half operand, which runs at float32's speed.
    _, tangent = jax.jvp(functools.partial(jnp.einsum, subscripts, precision="default"), primals, tangents)
    return _half_einsum(subscripts, *primals), tangent.astype(jnp.float32)


def pad_to(x: jax.Array, dim: int, size: int, value: Any = 0) -> jax.Array:
    """`x`, with `dim` padded at its end to `size`."""
    widths = [(0, size - length if d == dim % x.ndim else 0) for d, length in enumerate(x.shape)]
    return x if x.shape[dim] == size else jnp.pad(x, widths, constant_values=value)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


# The score of a masked key. It is finite, so that a query that sees no key gives all of them the same weight.
MASKED_SCORE = -0.7 * np.finfo(np.float32).max


class AttentionOperands(NamedTuple):
    """The arrays of one attention call. A dim of `bias`, `mask`, `sinks` or `seeds` may be 1, to be broadcast."""

    query: jax.Array  # [examples, queries, heads, features]
    key: jax.Array  # [examples, keys, key heads, features]
    value: jax.Array
    bias: jax.Array | None  # [examples, heads, queries, keys]
    mask: jax.Array | None  # [examples, heads, queries, keys]
    segment_ids: jax.Array | None  # [examples, tokens]
    seeds: jax.Array | None  # [examples, heads, 2], for dropout
    key_segment_ids: jax.Array | None = None  # [examples, keys], if the keys are not the queries' own tokens
    sinks: jax.Array | None = None  # [examples, heads], in at least float32

    @property
    def lengths(self) -> tuple[int, int]:
        return self.query.shape[1], self.key.shape[1]

    @property
    def key_ids(self) -> jax.Array | None:
        return self.segment_ids if self.key_segment_ids is None else self.key_segment_ids


class AttentionOptions(NamedTuple):
    """The static settings of one attention call.

    Attributes:
        before, after: How many tokens before and after its own a query sees. None is no limit, and `after=0` is causal.
        precision: The precision that the matmuls ask for, or None.
        fill: The finite value, such as -1e4, that a model's own mask gives to masked scores. Masked keys may then keep
            some weight. With None, they have none.
    """

    scale: float
    before: int | None
    after: int | None
    dropout_rate: float
    precision: Any
    soft_cap: float | None = None
    fill: Fill | None = None


class PartialAttention(NamedTuple):
    """Attention over some of the keys. With its logsumexp, it can be merged with attention over the others."""

    output: jax.Array  # [examples, queries, heads, features]
    logsumexp: jax.Array  # of the scores, as [examples, queries, heads] in at least float32

    @classmethod
    def of_no_keys(cls, x: AttentionOperands) -> "PartialAttention":
        """The start of a merge: an output of zeros, in which only the sinks have weight."""
        rows, wide = x.query.shape[:3], wide_type(x.query)
        logsumexp = jnp.full(rows, MASKED_SCORE, wide) if x.sinks is None else jnp.broadcast_to(x.sinks[:, None], rows)
        return cls(jnp.zeros((*rows, x.value.shape[-1]), wide), logsumexp)

    def merged(self, other: "PartialAttention") -> "PartialAttention":
        """Attention over the keys of both, each weighted by its share of the softmax."""
        logsumexp = jnp.logaddexp(self.logsumexp, other.logsumexp)

        def weighted(part: PartialAttention) -> jax.Array:
            share = jnp.exp(part.logsumexp - logsumexp)[..., None]
            # A kernel may give anything for a query that sees none of its keys.
            return jnp.where(share == 0, 0, share * part.output.astype(share.dtype))

        return PartialAttention(weighted(self) + weighted(other), logsumexp)

    def sink_gradient(self, sinks: jax.Array, cotangent: jax.Array) -> jax.Array:
        """The gradient of the sinks. A larger sink scales the whole output down, by its share of the softmax."""
        along_result = (cotangent.astype(sinks.dtype) * self.output).sum(-1)
        by_example = -(jnp.exp(sinks[:, None] - self.logsumexp) * along_result).sum(1)
        return by_example if len(sinks) > 1 else by_example.sum(0, keepdims=True)


def visible(x: AttentionOperands, options: AttentionOptions, queries: jax.Array, keys: jax.Array) -> jax.Array | None:
    """Which keys each query sees, as booleans that broadcast to `[examples, heads, queries, keys]`, or None for all.

    Args:
        x: `x.mask` must cover just these queries and keys, while the segment ids cover all tokens.
        queries, keys: The positions of the tokens.
    """
    distance = (queries[:, None] - keys)[None, None]
    conditions = [] if x.mask is None else [x.mask]
    if options.before is not None:
        conditions.append(distance <= options.before)
    if options.after is not None:
        conditions.append(-distance <= options.after)
    if x.segment_ids is not None and x.key_ids is not None:
        query_ids = jnp.take(x.segment_ids, queries, axis=1, mode="clip")
        key_ids = jnp.take(x.key_ids, keys, axis=1, mode="clip")
        conditions.append(query_ids[:, None, :, None] == key_ids[:, None, None, :])
    return jax.tree.reduce(jnp.logical_and, conditions) if conditions else None


def mask_hides_keys(fill: float, x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    """Whether a mask with the value `fill` is sure to leave every masked key a weight of zero.

    It does not compute the scores. None is larger than the norm of the longest query times that of the longest key.
    """
    wide = wide_type(x.query)
    query_norm, key_norm = (jnp.sqrt(jnp.square(array.astype(wide)).sum(-1).max()) for array in (x.query, x.key))
    largest_score = jnp.minimum(abs(options.scale) * query_norm * key_norm, options.soft_cap or math.inf)
    underflow = math.log(jnp.finfo(wide).smallest_normal)
    return fill + 2 * largest_score < underflow


def checked_cap(soft_cap: Any) -> float | None:
    if soft_cap is not None:
        check_number("soft_cap", soft_cap, lambda x: 0 < x < math.inf, "above 0, such as 50.0, or None")
    return None if soft_cap is None else float(soft_cap)


def fully_masked_queries(x: AttentionOperands, options: AttentionOptions) -> jax.Array:
    """The queries from which every key is masked, as booleans that broadcast to `[examples, queries, heads]`."""
    seen = visible(x, options, *map(jnp.arange, x.lengths))
    return jnp.zeros((1, 1, 1), bool) if seen is None else ~seen.any(-1).swapaxes(1, 2)
