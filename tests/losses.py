"""Losses as people write them, by the way that each must take over a batch that is cut."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P, lax
from jax.experimental import pallas as pl

import jaxdist as jd
from tests.models import random_like

# The key that the trainer gives the loss in its first step.
KEY = jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 0), 0)
ROWS, TOKENS, WIDTH = 16, 5, 6
W = random_like(np.empty((WIDTH, WIDTH)))
BATCH = {
    "x": random_like(np.empty((ROWS, TOKENS, WIDTH)), seed=1),
    "y": np.arange(ROWS) % WIDTH,
    "mask": np.arange(TOKENS) < 1 + np.arange(ROWS)[:, None] % TOKENS,
}


def hidden(w, b):
    return jnp.tanh(b["x"] @ w)


def pooled(w, b):
    return hidden(w, b).mean(1)


def by_token(w, b):
    return (hidden(w, b) ** 2).sum(-1)


def masked(w, b, count=jnp.sum):
    return (by_token(w, b) * b["mask"]).sum() / count(b["mask"])


def rnn(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, jnp.zeros_like(xs[0]), xs)[1]


def preference(w, b):
    chosen, rejected = jnp.split(by_token(w, {"x": jnp.concatenate([b["x"], -b["x"]])}).sum(1), 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def dropless_experts(w, b):
    tokens = jnp.reshape(b["x"], (-1, WIDTH))
    experts = (tokens @ w[:, :2]).argmax(-1)
    order = jnp.argsort(experts)
    routed = lax.ragged_dot(tokens[order], jnp.stack([w, w.T]), jnp.bincount(experts, length=2))
    return ((tokens + routed[jnp.argsort(order)]) ** 2).mean()


def in_chunks(w, b):
    chunks = b["x"].reshape(-1, TOKENS, WIDTH)
    total, _ = lax.scan(lambda total, x: (total + jnp.tanh(x @ w).sum(), None), 0.0, chunks)
    return total / b["x"].size


def copied_by_a_kernel(x):
    def kernel(x, out):
        out[...] = x[...]

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def by_shard(fn, w, b):
    return jax.shard_map(fn, in_specs=P("data"), out_specs=P("data"))(hidden(w, b)).mean()


def noise(key, b):
    return jax.random.normal(key, b["x"].shape)


def with_backward(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (backward(cotangent),))
    return identity


@jax.custom_vjp
def own_product(x, w):
    return x @ w


own_product.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, 2 * jnp.einsum("nti,nto->io", saved[0], g))
)


def layers_with_terms(w, b, term):
    @jax.checkpoint
    def layer(carry, scale):
        h = jnp.tanh(scale * carry[0] @ w)
        return (h, carry[1] + term(h)), None

    (h, terms), _ = lax.scan(layer, (b["x"], 0.0), jnp.array([0.5, 1.0, 1.5]))
    return (h**2).mean() + terms


def in_token_chunks(w, b):
    def chunk(totals, tokens):
        x, mask = tokens
        return (totals[0] + (jnp.tanh(x @ w).sum(-1) * mask).sum(), totals[1] + mask.sum()), None

    (total, count), _ = lax.scan(chunk, (0.0, 0), (b["x"].swapaxes(0, 1), b["mask"].T))
    return total / count


def all_metrics(w, b):
    z = pooled(w, b)
    hits = z.argmax(1) == b["y"]
    metrics = {"hits": jd.Sum(hits.sum()), "low": z.min(), "any": hits.any(), "median": jnp.median(z[:, 0])}
    return jd.Loss(z.mean(), metrics=metrics | {"table": jd.Sum(jnp.zeros((6, 6), int).at[b["y"], z.argmax(1)].add(1))})


# Sums over the examples, with weights that the batch alone decides.
ONE_PASS = {
    "kernel": lambda w, b: by_token(w, {"x": copied_by_a_kernel(b["x"])}).mean(),
    "mean": lambda w, b: by_token(w, b).mean(),
    "per example": lambda w, b: by_token(w, b).sum(1),
    "sum over len": lambda w, b: by_token(w, b).sum() / len(b["y"]),
    "weight decay": lambda w, b: by_token(w, b).mean() + 0.0001 * jnp.sqrt((w**2).sum()),
    "flattened": lambda w, b: jax.nn.logsumexp(b["x"].reshape(-1, WIDTH) @ w, -1).mean(),
    "empty slice": lambda w, b: jnp.concatenate([jnp.sin(b["x"] @ w), b["x"][..., WIDTH:]], -1).mean(),
    "arange": lambda w, b: -jax.nn.log_softmax(pooled(w, b))[jnp.arange(len(b["y"])), b["y"]].mean(),
    "one hot": lambda w, b: optax.softmax_cross_entropy(pooled(w, b), jax.nn.one_hot(b["y"], WIDTH)).mean(),
    "accuracy": lambda w, b: jd.Loss(pooled(w, b).mean(), metrics={"hit": (pooled(w, b).argmax(1) == b["y"]).mean()}),
    "tokens": lambda w, b: jd.Loss(masked(w, b), b["mask"].sum()),
    "where": lambda w, b: jd.Loss(by_token(w, b).mean(where=b["mask"]), b["mask"].sum()),
    "guarded by max": lambda w, b: jd.Loss(masked(w, b, lambda m: jnp.maximum(m.sum(), 1)), b["mask"].sum()),
    "guarded by eps": lambda w, b: jd.Loss(masked(w, b, lambda m: m.sum() + 1e-08), b["mask"].sum()),
    "guarded by where": lambda w, b: jd.Loss(jnp.where(b["mask"].sum() > 0, masked(w, b), 0), b["mask"].sum()),
    "normalised weights": lambda w, b: jd.Loss((by_token(w, b) * (b["mask"] / b["mask"].sum())).sum(), b["mask"].sum()),
    "weights per example": lambda w, b: jd.Loss(by_token(w, b).mean(1, where=b["mask"]), b["mask"].sum(1)),
    "shifted mask": lambda w, b: jd.Loss(by_token(w, b)[:, 1:].mean(where=b["mask"][:, 1:]), b["mask"][:, 1:].sum()),
    "mask from labels": lambda w, b: jd.Loss(jnp.average(pooled(w, b)[:, 0], weights=b["y"] != 2), (b["y"] != 2).sum()),
    "mask from lengths": lambda w, b: jd.Loss(
        masked(w, b | {"mask": jnp.arange(TOKENS) < b["y"][:, None]}), b["y"].sum()
    ),
    "count of nonzeros": lambda w, b: jd.Loss(masked(w, b), jnp.count_nonzero(b["mask"])),
    "adversarial": lambda w, b: by_token(w, {"x": jnp.sign(jax.grad(lambda x: (x @ w).mean())(b["x"]))}).mean(),
    "dropout": lambda w, b, key: (hidden(w, b) * jax.random.bernoulli(key, 0.9, b["x"].shape)).mean(),
    "keys per example": lambda w, b, key: jax.vmap(jax.random.normal)(jax.random.split(key, len(b["y"]))) * w[0, 0],
    "vmap": lambda w, b: jax.vmap(lambda x, y: jnp.sort(x @ w, 0)[0, y])(b["x"], b["y"]).mean(),
    "map": lambda w, b: lax.map(lambda x: jnp.tanh(x @ w).sum(), b["x"]).mean(),
    "rnn": lambda w, b: rnn(w, b["x"].swapaxes(0, 1)).mean(),
    "preference pairs": preference,
    "ctc": lambda w, b: optax.ctc_loss(hidden(w, b), 1.0 * ~b["mask"], b["y"][:, None], 0.0 * b["y"][:, None]).mean(),
    "mixup": lambda w, b, key: hidden(w, {"x": b["x"] + jax.random.permutation(key, b["x"])}).mean(),
    "rolled": lambda w, b: (hidden(w, b) * jnp.roll(b["x"], 1, 0)).mean(),
    "table in the batch": lambda w, b: (b["x"][b["y"]] @ w).mean(),
    "branch on a mean": lambda w, b: lax.cond(b["x"].mean() > 0, jnp.sin, jnp.cos, by_token(w, b)).mean(),
    "sum": lambda w, b: by_token(w, b).sum(),
    "sum by a product": lambda w, b: by_token(w, b)[:, 0] @ b["x"][:, 0, 0],
    "summed term": lambda w, b: by_token(w, b).mean() + 0.1 * jnp.abs(hidden(w, b)).sum(),
    "divided twice": lambda w, b: by_token(w, b).sum(1) / len(b["y"]),
    "no weight": masked,
    "another weight": lambda w, b: jd.Loss(masked(w, b), b["y"].sum()),
    "weight of the unshifted mask": lambda w, b: jd.Loss(
        by_token(w, b)[:, 1:].mean(where=b["mask"][:, 1:]), b["mask"].sum()
    ),
    "metric over other labels": lambda w, b: jd.Loss(
        w.sum(), (b["y"] > 0).sum(), {"rare": pooled(w, b)[:, 0].mean(where=b["y"] == 2)}
    ),
    "discounted": lambda w, b: (pooled(w, b)[:, 0] * 0.9 ** jnp.arange(len(b["y"]))).mean(),
    "over n - 1": lambda w, b: by_token(w, b).sum() / (len(b["y"]) - 1),
    "count": lambda w, b: jd.Loss(by_token(w, b).mean(), metrics={"n": len(b["y"])}),
    "maximum": lambda w, b: jd.Loss(by_token(w, b).mean(), metrics={"top": b["x"].max()}),
    "perplexity": lambda w, b: jd.Loss(w.sum(), metrics={"ppl": jnp.exp(by_token(w, b).mean())}),
    "unweighted metric": lambda w, b: jd.Loss(masked(w, b), b["mask"].sum(), {"y": b["y"].mean()}),
    "count plus one": lambda w, b: jd.Loss(masked(w, b, lambda m: m.sum() + 1), b["mask"].sum()),
    "two counts": lambda w, b: masked(w, b) + masked(-w / 2, b | {"mask": ~b["mask"]}),
    "under jit": jax.jit(lambda w, b: masked(w, b)),
    "in chunks of tokens": in_token_chunks,
    "a term in each layer": lambda w, b: layers_with_terms(w, b, jnp.mean),
    "fixed key": lambda w, b: ((hidden(w, b) - noise(jax.random.key(3), b)) ** 2).mean(),
    "noise alone": lambda w, b: jnp.tanh(noise(jax.random.PRNGKey(3), b) @ w).var(-1).mean() - pooled(w, b).mean(),
    "flat dropout": lambda w, b, key: nn.Dropout(0.5).apply({}, hidden(w, b).reshape(-1, WIDTH), False, key).mean(),
    "reversed gradient": lambda w, b: (with_backward(jnp.negative)(hidden(w, b)) ** 2).mean(),
    "a backward pass along the features": lambda w, b: (
        with_backward(lambda g: jnp.fft.irfft(jnp.fft.rfft(jnp.flip(g.cumsum(-1), -1))))(hidden(w, b)) ** 2
    ).mean(),
    "a solver for each example": lambda w, b: jax.vmap(
        lambda z: jax.scipy.sparse.linalg.cg(lambda v: (2 + z**2) * v + z * (z @ v), z + w[0])[0]
    )(pooled(w, b)).mean(),
    "a loop for each example": lambda w, b: (
        pooled(w, b)[:, 0] * jax.vmap(lambda y: lax.while_loop(lambda n: n < 20, lambda n: 2 * n + 1, y))(b["y"])
    ).mean(),
    "a matrix for each example": lambda w, b: jnp.linalg.cholesky((h := hidden(w, b)) @ h.mT + jnp.eye(TOKENS)).mean(),
    "own product": lambda w, b: jax.nn.relu(own_product(b["x"], w)).mean(),
    "norm of the inputs": lambda w, b: by_token(w, {"x": jax.nn.standardize(b["x"], (0, 1))}).mean(),
    "attention": lambda w, b: jd.attention(*[hidden(w, b).reshape(-1, TOKENS, 2, 3)] * 3, is_causal=True).mean(),
    "fused loss": lambda w, b: jd.cross_entropy(pooled(w, b), w, b["y"]).sum(),
    "metrics": all_metrics,
}
# Their examples meet after the heavy part.
TWO_PASSES = {
    "kernel per example": lambda w, b: jax.vmap(lambda z: jnp.convolve(z, z[:3]))(pooled(w, b)).mean(),
    "nan_to_num": lambda w, b: jd.Loss(jnp.nan_to_num(masked(w, b)), b["mask"].sum()),
    "a detached norm with a row of zeros": lambda w, b: (
        by_token(w, b).mean() ** 2 / lax.stop_gradient(jnp.linalg.norm(pooled(w, b) * b["y"][:, None], axis=1).mean())
    ),
    "a rounded sum": lambda w, b: lax.reduce_precision(by_token(w, b).mean(), 4, 1),
    "contrastive": lambda w, b: jax.nn.logsumexp(pooled(w, b) @ pooled(w, b).T, 1).mean(),
    "pairwise": lambda w, b: jnp.abs(pooled(w, b)[:, None] - pooled(w, b)[None]).mean(),
    "batch norm": lambda w, b: (jax.nn.standardize(hidden(w, b), (0, 1)) ** 3).mean(),
    "softmax over examples": lambda w, b: (jax.nn.softmax(pooled(w, b), 0) ** 2).mean(),
    "balance": lambda w, b: (pooled(w, b).mean(0) * jnp.exp(pooled(w, b)).mean(0)).sum(),
    "root of a mean": lambda w, b: jnp.sqrt(by_token(w, b).mean()),
    "hardest examples": lambda w, b: lax.top_k(by_token(w, b).sum(1), 2)[0].mean(),
    "time-major shift": lambda w, b: ((hidden(w, b)[:-1] - b["x"][1:]) ** 2).mean(),
    "time-major sum": lambda w, b: (hidden(w, b).cumsum(0) ** 2).mean(),
    "hardest half": lambda w, b: (z := pooled(w, b)[:, 0])[jnp.argsort(z)[: len(z) // 2]].mean(),
    "next row": lambda w, b: ((z := pooled(w, b)) * z[(jnp.arange(len(z)) + 1) % len(z)]).mean(),
    "numpy's arange": lambda w, b: -pooled(w, b).at[np.arange(len(b["y"])), b["y"]].add(1).mean(),
    "halves": lambda w, b: -jax.nn.log_sigmoid(pooled(w, b)[:8, 0] - pooled(w, b)[-8:, 0]).mean(),
    "loop over rows": lambda w, b: (lambda z: lax.fori_loop(0, len(z), lambda i, total: total + z[i], 0.0))(
        pooled(w, b)[:, 0]
    ),
    "singular values": lambda w, b: jnp.linalg.svd(pooled(w, b), compute_uv=False).sum(),
    "squared norm": lambda w, b: jnp.linalg.norm(pooled(w, b)) ** 2 / len(b["y"]),
    "trace": lambda w, b: jnp.trace(pooled(w, b) @ pooled(w, b).T) / len(b["y"]),
    "the gradient of pooling over all rows": lambda w, b: (
        jax.grad(lambda z: lax.reduce_window(z, -np.inf, lax.max, (len(z), 1), (1, 1), "VALID").sum())(pooled(w, b))
        * pooled(w, b)
    ).sum(),
    "worst example": lambda w, b: by_token(w, b).max(),
    "temperature": lambda w, b: jax.nn.logsumexp(pooled(w, b) @ pooled(w, b).T * jnp.exp(w[0, 0]), 1).mean(),
    "clipped cotangent": lambda w, b: (with_backward(lambda g: g.clip(-1e-3, 1e-3))(hidden(w, b)) ** 2).mean(),
    "balance in each layer": lambda w, b: layers_with_terms(w, b, lambda h: (h.mean((0, 1)) ** 2).sum()),
    "learnt weight": lambda w, b: jd.Loss(by_token(w, b), jnp.exp(hidden(w, b)[..., 0])),
}
# Their examples meet in the middle, or cannot be followed.
WHOLE = {
    "scanned sum": in_chunks,
    "python loop": lambda w, b: jnp.stack([jnp.tanh(x @ w).sum() for x in b["x"]]).mean(),
    "guarded by any": lambda w, b: jd.Loss(
        lax.cond(b["mask"].any(), lambda: masked(w, b), lambda: 0.0), b["mask"].sum()
    ),
    "map in chunks": lambda w, b: lax.map(lambda x: jnp.tanh(x @ w).sum(), b["x"], batch_size=3).mean(),
    "dropless experts": dropless_experts,
    "time-major rnn": lambda w, b: (rnn(w, b["x"]) ** 2).mean(),
    "batch norm between layers": lambda w, b: by_token(w, {"x": jax.nn.standardize(hidden(w, b), (0, 1))}).mean(),
    "clipped gradient of weights": lambda w, b: by_token(with_backward(lambda g: g.clip(-0.1, 0.1))(w), b).mean(),
}
# They name the replicas' axis.
NAMED = {
    "named axis": lambda w, b: ((pooled(w, b) - lax.pmean(pooled(w, b).mean(0), "data")) ** 2).mean(),
    "global count": lambda w, b: (
        lax.psum((by_token(w, b) * b["mask"]).sum(), "data") / lax.psum(b["mask"].sum(), "data")
    ),
    "gathered": lambda w, b: jax.nn.logsumexp(pooled(w, b) @ lax.all_gather(pooled(w, b), "data", tiled=True).T, 1),
}


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(8, (4, 4), 4)(images).reshape(len(images), -1, 8)
        token = self.param("token", nn.initializers.zeros, (1, 1, 8))
        x = nn.Dropout(0.1, deterministic=False)(jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1))
        x += nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)(nn.RMSNorm()(x))
        x += jax.nn.dot_product_attention(*[x.reshape(len(x), -1, 2, 4)] * 3, is_causal=True).reshape(x.shape)
        return nn.Dense(4)(nn.remat(nn.Dense)(8)(nn.gelu(x))[:, 0])


class UNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.max_pool(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(images)), (2, 2), (2, 2))
        x = nn.ConvTranspose(4, (2, 2), 2)(nn.avg_pool(x, (2, 2), padding="SAME"))
        x = jax.image.resize(x, (len(x), 4, 4, 4), "bilinear")
        return nn.RNN(nn.LSTMCell(4))(x.mean(1))[:, -1]
