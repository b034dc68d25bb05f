"""Attention on an NVIDIA GPU: cuDNN's fused kernel, by way of `jax.nn.dot_product_attention`."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._common.checks import warn
from jaxdist._common.compiler import CompilerOptions, compile_error
from jaxdist._kernels import residuals, tiles
from jaxdist._kernels.operands import (
    MASKED_SCORE,
    AttentionOperands,
    AttentionOptions,
    PartialAttention,
    mask_hides_keys,
    pad_to,
    round_up,
    visible,
)
from jaxdist._plans.gpus import generation_of

T = TypeVar("T")

NAME, PLATFORM = "cuDNN", "cuda"
_SHORTEST = 16
_MOST_EXAMPLES = _MOST_HEADS = 2**16 - 1  # A call with more compiles, but CUDA cannot launch it.
_KEY_TILE = 128  # the keys that cuDNN's backward pass takes at once on Hopper
_LARGEST_MASK = 2**29  # entries, which take 1 GiB as a half-precision bias
_FLOAT16_FILL = -(2.0**15)  # what JAX's wrapper adds to a masked score in that type


def unsupported(x: AttentionOperands, options: AttentionOptions) -> str | None:
    """The feature of this call that cuDNN does not support, or None if it can run the call."""
    features, capability = x.query.shape[-1], compute_capability()
    if capability < 8:
        return "this GPU"
    if x.query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"{x.query.dtype} operands"
    if options.soft_cap is not None:
        return "a soft cap"
    if features % 8 or features > (256 if capability == 9 else 128) or features != x.value.shape[-1]:
        return f"heads of size {features}"
    if min(x.lengths) < _SHORTEST:
        return f"fewer than {_SHORTEST} tokens"
    if x.query.shape[2] > _MOST_HEADS:
        return f"more than {_MOST_HEADS:,} heads"
    if _needs_mask(x, options) and math.prod(_mask_shape(x)) > _LARGEST_MASK:
        return "a mask, segments or a window of this size"
    return None


@functools.cache
def refusal(
    x: AttentionOperands, options: AttentionOptions, compiler_options: CompilerOptions, *, is_backward: bool
) -> str | None:
    """What cuDNN answers if it cannot build one pass of this call, or None if it can. `x` holds shapes.

    That depends on the card, on cuDNN's version and on whether it finds NVRTC. A refusal would fail the compilation of
    the whole program, so the pass is first compiled by itself.
    """
    if (device := local_device()).platform != "gpu":  # The program is compiled for a card that is not here.
        return None
    output = jax.ShapeDtypeStruct(x.query.shape, x.query.dtype)
    final = PartialAttention(output, jax.ShapeDtypeStruct(x.query.shape[:3], jnp.float32))  # type: ignore[arg-type]
    one_pass, others = (_gradients, (final, output)) if is_backward else (_attend_partly, ())
    # Autotuning would take memory on the card, and would wait for the job's other processes.
    without_autotuning = ("xla_gpu_autotune_level", 0), ("xla_gpu_shard_autotuning", False)
    error = compile_error(
        lambda x, *others: _in_groups_of_examples(one_pass, x, options, *others),
        (x, *others),
        device,
        (*compiler_options, *without_autotuning),
    )
    if error is None:
        return None
    which = "backward" if is_backward else "forward"
    first_line = re.sub(r"( for )?_{3,}", " ", error.partition("\n")[0])  # cuDNN blanks out the names of its engines.
    answer = " ".join(re.findall(r"[\w.,:=()-]+", first_line))[:200].rstrip(" .")  # fit for the name of a scope
    warn(
        f"cuDNN cannot build the {which} pass of attention for queries of {x.query.dtype}{list(x.query.shape)}: "
        f"{answer}. That pass runs in blocks, which gives the same results more slowly. If this happens for every "
        'shape, cuDNN or NVRTC may be missing or too old: pip install --upgrade "jax[cuda12]" brings both.'
    )
    return f"cuDNN cannot build its {which} pass ({answer})"


def local_device() -> Any:
    return jax.local_devices()[0]


def compute_capability() -> int:
    """The generation of the local GPU, such as 9 for an H100, or 0 if it is not NVIDIA's."""
    return generation_of(local_device()) or 0


def attend_partly(x: AttentionOperands, options: AttentionOptions) -> PartialAttention:
    return _unless_mask_leaks(_attend_partly, tiles.attend_partly, x, options)


def gradients(
    x: AttentionOperands, options: AttentionOptions, final: PartialAttention, cotangent: jax.Array
) -> residuals.Arrays:
    return _unless_mask_leaks(_gradients, tiles.gradients, x, options, final, cotangent)


def _unless_mask_leaks(
    with_cudnn: Callable[..., T],
    in_tiles: Callable[..., T],
    x: AttentionOperands,
    options: AttentionOptions,
    *others: Any,
) -> T:
    """Runs a pass with cuDNN, or in tiles if its mask might be too weak.

    cuDNN takes a mask as an additive bias. In float16, that cannot hide a key whose score is very large.
    """
    kernel = functools.partial(_in_groups_of_examples, with_cudnn, x, options, *others)
    if x.query.dtype != jnp.float16 or not _needs_mask(x, options):
        return kernel()

    def fallback() -> T:
        results = in_tiles(x, options, *others)
        return jax.tree.map(lambda array, like: array.astype(like.dtype), results, jax.eval_shape(kernel))

    return lax.cond(mask_hides_keys(_FLOAT16_FILL, x, options), kernel, fallback)


def _in_groups_of_examples(
    one_pass: Callable[..., T], x: AttentionOperands, options: AttentionOptions, *others: Any
) -> T:
    """Runs a pass in as few calls as cuDNN's limit on the examples allows. Attention within windows can exceed it."""
    examples = len(x.query)
    if examples <= _MOST_EXAMPLES:
        return one_pass(x, options, *others)
    size = math.ceil(examples / math.ceil(examples / _MOST_EXAMPLES))

    def for_group(start: int) -> T:
        own, *own_others = jax.tree.map(lambda y: y if len(y) == 1 else y[start : start + size], (x, *others))
        return one_pass(own, options, *own_others)

    return jax.tree.map(lambda *groups: jnp.concatenate(groups), *map(for_group, range(0, examples, size)))


def _attend_partly(x: AttentionOperands, options: AttentionOptions) -> PartialAttention:
    # JAX can return the logsumexp too, but rounds it to the half type, which makes the weights several percent off.
    output, logsumexp = residuals.forward(_kernel(x, options), _padded_operands(x, options))
    return jax.tree.map(lambda array: array[:, : x.query.shape[1]], PartialAttention(output, logsumexp.swapaxes(1, 2)))


def _gradients(
    x: AttentionOperands, options: AttentionOptions, final: PartialAttention, cotangent: jax.Array
) -> residuals.Arrays:
    queries, _ = _padded_lengths(x, options)
    # With a huge logsumexp, a padding query gives every key a weight of zero.
    logsumexp = pad_to(final.logsumexp, 1, queries, -MASKED_SCORE).swapaxes(1, 2)
    output, cotangent = (pad_to(array, 1, queries) for array in (final.output, cotangent))
    padded = residuals.backward(_kernel(x, options), _padded_operands(x, options), output, logsumexp, cotangent)
    return tuple(gradient[:, : array.shape[1]] for gradient, array in zip(padded, x[:3], strict=True))


def _kernel(x: AttentionOperands, options: AttentionOptions) -> Callable[..., jax.Array]:
    """The cuDNN call, as a function of what `_padded_operands` returns."""
    (queries, keys), (padded_queries, padded_keys) = x.lengths, _padded_lengths(x, options)
    is_causal = _is_causal(x, options)
    kernel = functools.partial(
        jax.nn.dot_product_attention, scale=options.scale, is_causal=is_causal, implementation="cudnn"
    )
    if _needs_mask(x, options):
        seen = visible(x, options, jnp.arange(queries), jnp.arange(keys))
        assert seen is not None
        seen = pad_to(jnp.broadcast_to(seen, _mask_shape(x)), 3, padded_keys, False)
        return functools.partial(kernel, mask=pad_to(seen, 2, padded_queries, True))
    if is_causal:  # The padding comes after every real query, so none sees it.
        return functools.partial(kernel, local_window_size=None if options.before is None else (options.before, 0))
    if padded_keys > keys:
        return functools.partial(kernel, key_value_seq_lengths=jnp.full(len(x.key), keys, jnp.int32))
    return kernel


def _padded_operands(x: AttentionOperands, options: AttentionOptions) -> residuals.Arrays:
    queries, keys = _padded_lengths(x, options)
    return pad_to(x.query, 1, queries), pad_to(x.key, 1, keys), pad_to(x.value, 1, keys)


def _padded_lengths(x: AttentionOperands, options: AttentionOptions) -> tuple[int, int]:
    """The numbers of queries and keys that cuDNN gets.

    JAX refuses to differentiate the kernel for an odd number of tokens.

    On Hopper, if the keys fill exactly half of their last tile, the backward pass gives the other half a score of 0.
    For a query whose logsumexp is below -88, their weights overflow, and its gradient is NaN. Only plain causal
    attention is safe from that. So the keys are padded to a whole tile, and the padding is masked. cuDNN 9.26 is said
    to mend this (https://github.com/NVIDIA/cudnn-frontend/pull/628), but JAX has no public way to ask for the version.
    """
    queries, keys = (round_up(length, 2) for length in x.lengths)
    is_causal = _is_causal(x, options)
    is_safe = is_causal and not _needs_mask(x, options)
    if is_safe or keys % _KEY_TILE != _KEY_TILE // 2 or compute_capability() != 9:
        return queries, keys
    keys = round_up(keys, _KEY_TILE)
    return keys if is_causal else queries, keys


def _is_causal(x: AttentionOperands, options: AttentionOptions) -> bool:
    """Whether this is causal self-attention, for which cuDNN skips the hidden half."""
    return options.after == 0 and x.query.shape[1] == x.key.shape[1]


def _needs_mask(x: AttentionOperands, options: AttentionOptions) -> bool:
    """Whether cuDNN needs a mask array.

    Without one, it can only do causal self-attention, with or without a window, or attend to all keys.
    """
    sees_all = options.before is None and options.after is None
    return x.mask is not None or x.segment_ids is not None or not (sees_all or _is_causal(x, options))


def _mask_shape(x: AttentionOperands) -> tuple[int, int, int, int]:
    """The shape of that array. cuDNN broadcasts it over the examples and the heads, but not over the tokens."""
    examples, heads = (1, 1) if x.mask is None else x.mask.shape[:2]
    return examples if x.segment_ids is None else x.query.shape[0], heads, *x.lengths
