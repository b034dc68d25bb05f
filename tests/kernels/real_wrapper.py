"""cuDNN on the host: JAX's own wrapper, with all its rules, around a formula."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.interpreters import mlir

from jaxdist._kernels import attention, cudnn

CALLS = []  # the shape of the queries of each forward pass that is lowered


def formula(query, key, value, bias, key_lengths, *, scale, variadic_args, mask_type, sliding_window_length, **_):
    (examples, queries, heads, _), keys = query.shape, key.shape[1]
    assert query.dtype in (jnp.bfloat16, jnp.float16) and len(key) == examples and queries % 2 == keys % 2 == 0
    assert max(examples, heads) < 2**16
    query, key, value = (jnp.repeat(x, heads // x.shape[2], 2).astype(float) for x in (query, key, value))
    scores = scale * jnp.einsum("bqhf,bkhf->bhqk", query, key)
    if variadic_args[0]:
        assert bias.shape[0] in (1, examples) and bias.shape[1] in (1, heads) and bias.shape[2:] == (queries, keys)
        scores += bias
    distance = jnp.arange(queries)[:, None] - jnp.arange(keys)
    is_causal = mask_type == wrapper.MaskType.CAUSAL
    hidden = (is_causal & (distance < 0)) | (distance >= (sliding_window_length or queries))
    if mask_type == wrapper.MaskType.PADDING:
        hidden |= (jnp.arange(keys) >= key_lengths[:, None])[:, None, None]
    return jnp.where(hidden, -jnp.inf, scores), value


def forward(query, key, value, bias, _, key_lengths, *others, is_training, **params):
    CALLS.append(query.shape)
    scores, values = formula(query, key, value, bias, key_lengths, **params)
    mixed = jnp.einsum("bhqk,bkhf->bqhf", jax.nn.softmax(scores), values).astype(query.dtype)
    return [mixed, jax.nn.logsumexp(scores, -1)][: 1 + is_training]


def backward(query, key, value, bias, *others, **params):
    """As the kernel does, it takes the normalizer and the result on trust. It has the fault of Hopper's too."""
    normalizer, mixed, cotangent = (x.astype(float) for x in others[6:9])
    (scores, values), pullback = jax.vjp(lambda *x: formula(*x, bias, others[1], **params), query, key, value)
    weights = jnp.exp(scores - normalizer[..., None])
    d_weights = (
        jnp.einsum("bqhf,bkhf->bhqk", cotangent, values) - jnp.einsum("bqhf,bqhf->bhq", cotangent, mixed)[..., None]
    )
    gradients = pullback((weights * d_weights, jnp.einsum("bhqk,bqhf->bkhf", weights, cotangent)))
    is_plain_causal = params["mask_type"] == wrapper.MaskType.CAUSAL and not params["variadic_args"][0]
    if key.shape[1] % 128 == 64 and not is_plain_causal:  # The rest of the last tile has keys of 0, and scores of 0.
        overflows = jnp.isinf(jnp.exp(-normalizer)).swapaxes(1, 2)[..., None]
        gradients = jnp.where(overflows, jnp.nan, gradients[0]), *gradients[1:]
    return [*gradients, *[jnp.zeros_like(bias)] * params["variadic_args"][1]]


@contextlib.contextmanager
def cudnn_here():
    """Makes `jd.attention` take cuDNN. On a GPU that is the real one. Gives the list of the formula's calls."""
    with contextlib.ExitStack() as stack:
        if jax.default_backend() == "cpu":
            mlir.register_lowering(wrapper._dot_product_attention_fwd_p, mlir.lower_fun(forward), "cpu")
            mlir.register_lowering(wrapper._dot_product_attention_bwd_p, mlir.lower_fun(backward), "cpu")
            hopper = {
                "check_compute_capability": lambda c: float(c) <= 9,
                "is_cuda_compute_capability_equal": "9.0".__eq__,
            }
            stack.enter_context(mock.patch.multiple(wrapper, check_cudnn_version=lambda: 91200, **hopper))
            stack.enter_context(mock.patch.multiple(cudnn, PLATFORM="cpu", compute_capability=lambda: 9))
            stack.enter_context(mock.patch.dict(attention._FUSED, cpu=cudnn))
        attention.run_attention.clear_cache()
        stack.callback(attention.run_attention.clear_cache)
        CALLS.clear()
        yield CALLS
