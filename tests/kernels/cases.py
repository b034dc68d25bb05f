"""Calls of attention, and what JAX's own unfused attention gives for them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.models import assert_close


def operands(queries, keys=None, heads=4, key_heads=2, examples=2, features=8):
    rng = np.random.default_rng(0)
    shapes = [(examples, queries, heads, features), *[(examples, keys or queries, key_heads, features)] * 2]
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def segments(tokens, examples=2):
    """Documents of unequal lengths, whose ids include 0 and negative numbers."""
    return np.cumsum(np.random.default_rng(1).random((examples, tokens)) < 4 / tokens, axis=1, dtype=np.int32) - 1


def random_mask(*shape):
    """In it, query 1 sees nothing."""
    mask = np.random.default_rng(2).random(shape) < 0.5
    return mask & (np.arange(shape[-2]) != 1)[:, None]


def unfused(query, key, value, bias=None, mask=None, segment_ids=None, soft_cap=None, sinks=None, **keywords):
    if segment_ids is not None:
        same = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
        mask = same if mask is None else same & mask
    if soft_cap is None and sinks is None:
        return jax.nn.dot_product_attention(query, key, value, bias, mask, **keywords)

    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = jnp.einsum("bqhf,bkhf->bhqk", query, key) * keywords.get("scale", query.shape[-1] ** -0.5)
    scores = (soft_cap * jnp.tanh(scores / soft_cap) if soft_cap else scores) + (0 if bias is None else bias)
    distance, (before, after) = (
        np.subtract.outer(*map(np.arange, scores.shape[2:])),
        keywords.get("local_window_size", (np.inf,) * 2),
    )
    seen = (distance <= before) & (-distance <= (0 if keywords.get("is_causal") else after))
    scores = jnp.where(seen if mask is None else seen & mask, scores, -0.7 * np.finfo("float32").max)
    sinks = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[:, None, None], (*scores.shape[:3], 1))
    return jnp.einsum("bhqk,bkhf->bqhf", jax.nn.softmax(jnp.concatenate([scores, sinks], -1))[..., :-1], value)


def with_gradients(attend, arrays):
    def both(*arrays):
        result, pullback = jax.vjp(attend, *arrays)
        return result, pullback(jnp.cos(jnp.arange(result.size)).reshape(result.shape).astype(result.dtype))

    return jax.tree.map(lambda x: np.asarray(x, np.float32), jax.jit(both)(*arrays))


def assert_like_unfused(attend, arrays, keywords, tolerance=1e-5):
    actual = with_gradients(lambda *x: attend(*x, **keywords), arrays)
    expected = with_gradients(lambda *x: unfused(*x, **keywords), [np.asarray(x, np.float32) for x in arrays])
    assert_close(actual, expected, tolerance)


def plain_cross_entropy(hidden, table, labels, bias=0, soft_cap=None, label_smoothing=0, z_loss=0):
    logits = hidden @ table.T + bias
    logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
    if label_smoothing:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, len(table)), label_smoothing)
        losses = optax.softmax_cross_entropy(logits, targets)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return jnp.where(labels >= 0, losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2, 0)
