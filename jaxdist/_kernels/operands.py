"""What a kernel works with: the devices that it is traced for, the types that it computes in, and its operands."""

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
from jaxdist._collectives.axes import checked, compiler_axes, is_bound, mapped_axes, vary, varying
from jaxdist._common.checks import check_number
from jaxdist._common.trees import PyTree
from jaxdist._plans.mesh import AXES, BATCH_AXES, SEQUENCE


def platform() -> str:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def can_split_by_hand() -> bool:
    """Whether the compiler's axes are a plan's. A checked `shard_map` around here cannot have ours inside it."""
    return set(compiler_axes()) <= set(AXES) and not checked(mapped_axes())


def free_axes(*names: str) -> tuple[str, ...]:
    """Those of `names` that a kernel can split its work over. The trainer's `vmap` has taken `data` already."""
    return tuple(name for name in names if name in compiler_axes() and not is_bound(name))


def device_count(axes: Iterable[str]) -> int:
    return math.prod(compiler_axes()[axis] for axis in axes)


def token_axes(shape: tuple[int, ...]) -> list[tuple[str, ...]]:
    """The axes that split each dim of some tokens, up to the last that is split. Any choice gives the same numbers."""
    example_axes, sequence = free_axes(*BATCH_AXES), free_axes(SEQUENCE)
    if not shape:
        return []
    axes = [() if shape[0] % device_count(example_axes) else example_axes, *[()] * (len(shape) - 1)]
    tokens = max(range(1, len(shape)), key=shape.__getitem__, default=0)
    if shape[tokens] >= device_count(axes[tokens] + sequence):
        axes[tokens] += sequence
    while axes and not axes[-1]:
        axes.pop()
    return axes


def on_shards(fn: Callable[..., Any], in_specs: tuple[PyTree, ...], out_specs: PyTree) -> Callable[..., Any]:
    """`fn` on each device's own shards. All axes become manual, as a TPU demands of a Pallas kernel."""
    axes = set(jax.sharding.get_abstract_mesh().axis_names) - set(mapped_axes())
    return jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)


def varying_alike(operands: PyTree) -> PyTree:
    """In a checked `shard_map`, all typed as varying where any is. Do it before rounding: its gradient is a sum."""
    differs_over = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(lambda x: vary(x, differs_over), operands)


def in_any_mesh(fn: Callable[[PyTree], jax.Array], operands: PyTree, result_dims: int) -> jax.Array:
    """`fn(operands)`, in any kind of mesh. The result's dims are the first `result_dims` of the first leaf."""
    leaves = jax.tree.leaves(operands)
    # Without `jax.set_mesh`, an array that was put on a mesh still tells of it.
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
    """The precision that an argument or `jax.default_matmul_precision` asks of products, or None."""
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
    return jnp.promote_types(x.dtype, jnp.float32)


def wide_product(subscripts: str, left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """An `einsum` with a result in at least float32. With half operands, its derivative's products are half too."""
    if left.dtype == wide_type(left):
        return jnp.einsum(subscripts, left, right, precision=precision)
    return _product_of_halves(subscripts, left, right)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _product_of_halves(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    if platform() == "cpu":
        # With AVX-512, some bfloat16 products with a float32 result fail as they run. This gives the same numbers.
        return jnp.einsum(subscripts, left.astype(jnp.float32), right.astype(jnp.float32), precision="highest")
    return jnp.einsum(subscripts, left, right, precision="default", preferred_element_type=jnp.float32)


@_product_of_halves.defjvp
def _(subscripts: str, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule would multiply a float32 cotangent by a half operand, which runs at float32's speed.
    _, tangent = jax.jvp(functools.partial(jnp.einsum, subscripts, precision="default"), primals, tangents)
    return _product_of_halves(subscripts, *primals), tangent.astype(jnp.float32)


def pad_to(x: jax.Array, dim: int, size: int, value: Any = 0) -> jax.Array:
    """`x`, with `dim` filled up at its end to `size`."""
    widths = [(0, size - length if d == dim % x.ndim else 0) for d, length in enumerate(x.shape)]
    return x if x.shape[dim] == size else jnp.pad(x, widths, constant_values=value)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


# The score of a key that is not seen. It is finite, so that a query which sees no key weighs them all alike.
UNSEEN = -0.7 * np.finfo(np.float32).max


class Operands(NamedTuple):
    """The arrays. A dim of `bias`, `mask`, `sinks` or `seeds` may be 1, and is then broadcast."""

    query: jax.Array  # [examples, queries, heads, features]
    key: jax.Array  # [examples, keys, key heads, features]
    value: jax.Array
    bias: jax.Array | None  # [examples, heads, queries, keys]
    mask: jax.Array | None  # likewise
    segment_ids: jax.Array | None  # [examples, tokens]
    seeds: jax.Array | None  # [examples, heads, 2], for dropout
    key_segment_ids: jax.Array | None = None  # [examples, keys], where the keys are other tokens than the queries
    sinks: jax.Array | None = None  # [examples, heads], in at least float32

    @property
    def lengths(self) -> tuple[int, int]:
        return self.query.shape[1], self.key.shape[1]

    @property
    def key_ids(self) -> jax.Array | None:
        return self.segment_ids if self.key_segment_ids is None else self.key_segment_ids


class Options(NamedTuple):
    """What is known while tracing.

    Attributes:
        before, after: How many tokens before and after its own a query sees. None is no limit, and `after=0` is causal.
        precision: What the products ask for, or None.
        fill: What a model's own mask does to the hidden scores. With None, hidden keys have no weight.
    """

    scale: float
    before: int | None
    after: int | None
    dropout_rate: float
    precision: Any
    soft_cap: float | None = None
    fill: Fill | None = None


class Partial(NamedTuple):
    """Attention to some of the keys, in a form that can be merged with that to the others."""

    mixed: jax.Array  # [examples, queries, heads, features]
    normalizer: jax.Array  # [examples, queries, heads]: the logsumexp of the scores, in at least float32

    @classmethod
    def of_no_keys(cls, x: Operands) -> "Partial":
        """Only the sinks take weight, and they give no value."""
        rows, wide = x.query.shape[:3], wide_type(x.query)
        normalizer = jnp.full(rows, UNSEEN, wide) if x.sinks is None else jnp.broadcast_to(x.sinks[:, None], rows)
        return cls(jnp.zeros((*rows, x.value.shape[-1]), wide), normalizer)

    def merged(self, other: "Partial") -> "Partial":
        normalizer = jnp.logaddexp(self.normalizer, other.normalizer)

        def weighted(part: Partial) -> jax.Array:
            share = jnp.exp(part.normalizer - normalizer)[..., None]
            # A kernel may give anything for a query that sees none of its keys.
            return jnp.where(share == 0, 0, share * part.mixed.astype(share.dtype))

        return Partial(weighted(self) + weighted(other), normalizer)

    def gradient_of(self, sinks: jax.Array, cotangent: jax.Array) -> jax.Array:
        """What a sink gains, all the keys lose in proportion."""
        along_result = (cotangent.astype(sinks.dtype) * self.mixed).sum(-1)
        by_example = -(jnp.exp(sinks[:, None] - self.normalizer) * along_result).sum(1)
        return by_example if len(sinks) > 1 else by_example.sum(0, keepdims=True)


def visible(x: Operands, options: Options, queries: jax.Array, keys: jax.Array) -> jax.Array | None:
    """Which keys each query sees, as `[examples, heads, queries, keys]` with dims of 1, or None if it sees all.

    Args:
        x: Its mask is that of these queries and keys alone. Its segment ids are those of all tokens.
        queries, keys: Their positions.
    """
    distance = (queries[:, None] - keys)[None, None]
    conditions = [] if x.mask is None else [x.mask]
    if options.before is not None:
        conditions.append(distance <= options.before)
    if options.after is not None:
        conditions.append(-distance <= options.after)
    if x.segment_ids is not None and x.key_ids is not None:
        own, others = jnp.take(x.segment_ids, queries, axis=1, mode="clip"), jnp.take(x.key_ids, keys, 1, mode="clip")
        conditions.append(own[:, None, :, None] == others[:, None, None, :])
    return jax.tree.reduce(jnp.logical_and, conditions) if conditions else None


def is_hidden_by(fill: float, x: Operands, options: Options) -> jax.Array:
    """Whether a mask with this value is sure to leave a key no weight beside any other. It reads no scores.

    No score is larger than the norm of the longest query times that of the longest key.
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


def sees_nothing(x: Operands, options: Options) -> jax.Array:
    """`[examples, queries, heads]`, with dims of 1: the queries from which every key is hidden."""
    seen = visible(x, options, *map(jnp.arange, x.lengths))
    return jnp.zeros((1, 1, 1), bool) if seen is None else ~seen.any(-1).swapaxes(1, 2)
