"""The checks of `jaxdist check`. Each returns a few words on what it has measured, and raises if a number is wrong."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxdist as jd
from jaxdist._check.rates import fastest_dtype, measured_rates, shortest_seconds
from jaxdist._common.trees import PyTree
from jaxdist._kernels.attention import kernels_named_in

HEAD_WIDTH = 64
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2, "float16": 5e-2}  # relative to an array's norm


class Check(NamedTuple):
    part: str
    name: str
    run: Callable[[], str]


def all_checks() -> Iterator[Check]:
    yield Check("devices", "a matmul on each", _matmuls)
    for name, (dtype, tokens, key_heads, keywords) in _ATTENTION.items():
        yield Check("attention", f"{dtype}, {name}", functools.partial(_attention, dtype, tokens, key_heads, keywords))
    for dtype in "float32", _half_type():
        yield Check("cross_entropy", dtype, functools.partial(_cross_entropy, dtype))
    for dtype in "float32", _half_type():
        yield Check("experts", f"{dtype}, a skewed router", functools.partial(_experts, dtype, 1))
    if devices := _smallest_factor(jax.device_count()):
        yield Check("experts", f"expert={devices}", functools.partial(_experts, "float32", devices))
    for name in _COLLECTIVES if jax.device_count() > 1 else ():
        yield Check("collective", name, functools.partial(_collective, name))
    for sizes in _meshes(jax.device_count()):
        name = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
        yield Check("step", name, functools.partial(_step, sizes))
    yield Check("rates", "for trainer.report", _rates)


def _rates() -> str:
    entries = (f'"{name}": {rate:.1e}' for name, rate in measured_rates().items())
    return f"`rates={{{', '.join(entries)}}}`"


def _half_type() -> str:
    return "bfloat16" if _is_on_host() else fastest_dtype()


def _is_on_host() -> bool:
    return jax.default_backend() == "cpu"


def _require_close(found: PyTree, expected: PyTree, dtype: str) -> str:
    pairs = zip(*(map(np.float64, jax.tree.leaves(tree)) for tree in (found, expected)), strict=True)
    error = np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs])
    if not error <= TOLERANCES[dtype]:
        raise ArithmeticError(f"off by {error:.1e} of its norm, where {TOLERANCES[dtype]:.0e} is allowed")
    return f"error {error:.0e}"


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _matmuls() -> str:
    size, dtype = 512 if _is_on_host() else 4096, fastest_dtype()
    (matrix,), square, speeds = _normal((size, size)), jax.jit(lambda x: x @ x), []
    for device in jax.local_devices():
        x = jax.device_put(matrix.astype(dtype), device)
        _require_close(np.asarray(square(x))[:8], matrix[:8] @ matrix, dtype)
        speeds.append(2 * size**3 / shortest_seconds(functools.partial(square, x)) / 1e9)
    return f"{min(speeds):,.0f} to {max(speeds):,.0f} GFLOP/s in {dtype}"


def _with_gradients(fn: Callable[..., jax.Array]) -> Any:
    def both(*arrays: jax.Array) -> PyTree:
        result, pullback = jax.vjp(fn, *arrays)
        return result, pullback(jnp.cos(jnp.arange(result.size)).reshape(result.shape).astype(result.dtype))

    return jax.jit(both)


def _compare_with_formula(
    kernel: Callable[..., jax.Array], formula: Callable[..., jax.Array], arrays: Any, dtype: str
) -> str:
    given = [x.astype(dtype) for x in arrays]
    with jax.default_matmul_precision("highest"):
        expected = _with_gradients(formula)(*(x.astype("float32") for x in given))
    program = _with_gradients(kernel).lower(*given).compile()
    # An accelerator rounds the operands of a float32 matmul too, unless it is told not to.
    error = _require_close(program(*given), expected, dtype if _is_on_host() else "bfloat16")
    return "; ".join([error, *kernels_named_in(program.as_text())])


_SEGMENTS = np.arange(2 * 255).reshape(2, -1) // 100
# By name: the dtype, the number of tokens, the number of key heads, and the keywords.
_ATTENTION: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "causal": ("bfloat16", 256, 4, {"is_causal": True}),
    "grouped heads, a window": ("bfloat16", 256, 2, {"is_causal": True, "local_window_size": (63, 0)}),
    "segments, an odd length": ("bfloat16", 255, 4, {"segment_ids": _SEGMENTS}),
    "left padding, sinks": (
        "bfloat16",
        255,
        1,
        {"is_causal": True, "mask": _SEGMENTS[:, None, None] > 0, "sinks": np.arange(4.0)},
    ),
    "a soft cap": ("float32", 256, 4, {"soft_cap": 2.0}),
}


def _attention(dtype: str, tokens: int, key_heads: int, keywords: dict[str, Any]) -> str:
    def formula(query: jax.Array, *others: jax.Array) -> jax.Array:
        key, value = (jnp.repeat(x, 4 // key_heads, axis=2) for x in others)
        scores = jnp.einsum("bqhf,bkhf->bhqk", query, key) / math.sqrt(HEAD_WIDTH)
        distance, cap = np.arange(tokens)[:, None] - np.arange(tokens), keywords.get("soft_cap")
        seen = keywords.get("mask", True) & ((distance >= 0) | (not keywords.get("is_causal")))
        seen = seen & (distance <= keywords.get("local_window_size", [tokens])[0])
        if (ids := keywords.get("segment_ids")) is not None:
            seen = seen & (ids[:, None, :, None] == ids[:, None, None])
        weights = jnp.where(seen, jnp.exp(cap * jnp.tanh(scores / cap) if cap else scores), 0)
        sinks = np.exp(keywords.get("sinks", np.full(4, -np.inf)))[None, :, None, None]
        return jnp.einsum("bhqk,bkhf->bqhf", weights / (weights.sum(-1, keepdims=True) + sinks), value)

    arrays = _normal(*((2, tokens, heads, HEAD_WIDTH) for heads in (4, key_heads, key_heads)))
    return _compare_with_formula(functools.partial(jd.attention, **keywords), formula, arrays, dtype)


def _cross_entropy(dtype: str) -> str:
    hidden, table = _normal((256, 64), (4099, 64))
    labels = np.arange(256) * 16

    def formula(hidden: jax.Array, table: jax.Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, labels)

    kernel = functools.partial(jd.cross_entropy, labels=labels)
    return _compare_with_formula(kernel, formula, (hidden, table / 8), dtype)


def _experts(dtype: str, devices: int) -> str:
    """Half of all choices go to the first expert, so that the kernel's overflow loop runs too."""
    count, rows = max(4, 2 * devices), 128 * jax.device_count()
    arrays = _normal((count, 64, 64), (rows, 64), (rows, 2))
    choices = np.stack([np.zeros(rows, int), 1 + np.arange(rows) % (count - 1)], 1)

    def kernel(weights: jax.Array, tokens: jax.Array, gates: jax.Array) -> jax.Array:
        return jd.experts(lambda own, rows: jnp.tanh(rows @ own / 8), weights, tokens, choices, gates)

    def formula(weights: jax.Array, tokens: jax.Array, gates: jax.Array) -> jax.Array:
        return jnp.einsum(
            "etf,tke,tk->tf", jnp.tanh(tokens @ weights / 8), np.eye(count, dtype="float32")[choices], gates
        )

    if devices == 1:
        return _compare_with_formula(kernel, formula, arrays, dtype)
    with jax.default_matmul_precision("highest"):
        expected = _with_gradients(formula)(*arrays)
    with jax.set_mesh(jd.hybrid_parallel(expert=devices).mesh):
        found = jax.jit(_with_gradients(kernel), in_shardings=jax.P(), out_shardings=jax.P())(*arrays)
    return _require_close(jax.device_get(found), expected, dtype if _is_on_host() else "bfloat16")


class _CollectiveCase(NamedTuple):
    """A collective to test. Each device starts with an `x` whose row `receiver` holds `devices * sender + receiver`."""

    run: Callable[[jax.Array, int], jax.Array]
    expected: Callable[[np.ndarray, int], np.ndarray]  # one device's result, given all `[sender, receiver]`
    sends: Callable[[int], float]  # by the ring algorithm, as a multiple of `x`


_COLLECTIVES = {
    "all-reduce": _CollectiveCase(lambda x, n: lax.psum(x, "all"), lambda x, i: x.sum(0), lambda n: 2 * (n - 1) / n),
    "all-gather": _CollectiveCase(
        lambda x, n: lax.all_gather(x[0], "all"), lambda x, i: x[:, 0], lambda n: (n - 1) / n
    ),
    "reduce-scatter": _CollectiveCase(
        lambda x, n: lax.psum_scatter(x, "all", tiled=True), lambda x, i: x.sum(0)[[i]], lambda n: (n - 1) / n
    ),
    "all-to-all": _CollectiveCase(
        lambda x, n: lax.all_to_all(x, "all", 0, 0), lambda x, i: x[:, i], lambda n: (n - 1) / n
    ),
    "permute": _CollectiveCase(
        lambda x, n: lax.ppermute(x, "all", [(i, (i + 1) % n) for i in range(n)]), lambda x, i: x[i - 1], lambda n: 1
    ),
}


def _collective(name: str) -> str:
    collective, count = _COLLECTIVES[name], jax.device_count()
    mesh, columns = jax.sharding.Mesh(np.array(jax.devices()), ("all",)), (2**20 if _is_on_host() else 2**25) // count
    numbers = np.arange(count * count, dtype=np.float32).reshape(count, count)

    def own(index: Any) -> np.ndarray:
        return np.repeat(numbers.reshape(-1, 1)[index[0]], columns, axis=1)

    x = jax.make_array_from_callback((count * count, columns), jax.NamedSharding(mesh, jax.P("all")), own)
    specs: Any = {"in_specs": jax.P("all"), "out_specs": jax.P("all"), "check_vma": False}
    run = jax.jit(jax.shard_map(lambda x: collective.run(x, count), mesh=mesh, **specs))
    # Time it first: a process that raised below would leave the others waiting.
    seconds = shortest_seconds(lambda: run(x))
    for shard in run(x).addressable_shards:
        expected = collective.expected(numbers, jax.devices().index(shard.device))
        if not np.allclose(shard.data, expected[:, None], rtol=1e-5):
            raise ArithmeticError(f"device {shard.device.id} has got wrong numbers")
    return f"{collective.sends(count) * 4 * count * columns / seconds / 1e9:.2f} GB/s from each device"


def _smallest_factor(devices: int) -> int | None:
    return next((size for size in range(2, 9) if devices % size == 0), None)


def _meshes(devices: int) -> list[dict[str, int]]:
    """The meshes to step on. `data` and `fsdp` span all devices, and each other axis gets the smallest factor."""
    factor = _smallest_factor(devices)
    others = [{"data": devices // factor, axis: factor} for axis in ("model", "sequence", "stage")] if factor else []
    return [{"data": devices}, *[{"fsdp": devices}] * (devices > 1), *others]


def _loss(params: PyTree, tokens: jax.Array) -> jax.Array:
    """A transformer that calls nothing of the library's, so that the step has to fuse it."""

    def layer(x: jax.Array, weights: PyTree) -> tuple[jax.Array, None]:
        query, key, value = jnp.einsum("btd,dphf->pbthf", x, weights["qkv"])
        output = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return x + jnp.einsum("bthf,hfd->btd", output, weights["out"]), None

    x, _ = lax.scan(layer, params["table"][tokens[:, :-1]], params["layers"])
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], tokens[:, 1:]).mean()


_DISTINCT_ROWS = 8
_LEARNING_RATE = 1e3  # so large that the gradient can be read from the step without rounding


@functools.cache
def _on_one_device(size: int, tokens: int) -> tuple[PyTree, np.ndarray, PyTree]:
    """Weights that an axis of this size divides, some rows, and their loss and gradient on one device."""
    width, vocabulary = 32, 256 * size
    qkv_shape, out_shape = (size, width, 3, size, HEAD_WIDTH), (size, size, HEAD_WIDTH, width)
    table, head, qkv, out = _normal((vocabulary, width), (width, vocabulary), qkv_shape, out_shape)
    params = {"table": table, "head": head / 8, "layers": {"qkv": qkv / 8, "out": out / 8}}
    rows = np.random.default_rng(0).integers(vocabulary, size=(_DISTINCT_ROWS, tokens + 1), dtype=np.int32)
    with jax.default_matmul_precision("highest"):
        return params, rows, jax.device_get(jax.jit(jax.value_and_grad(_loss))(params, rows))


def _step(sizes: dict[str, int]) -> str:
    size = max(2, *(sizes.get(axis, 1) for axis in ("model", "sequence", "stage")))
    params, rows, expected = _on_one_device(size, 144 if _is_on_host() else 128 * size)
    batch = np.resize(rows, (math.lcm(_DISTINCT_ROWS, 2 * jax.device_count()), rows.shape[1]))
    dtype = fastest_dtype()
    plan: Any = sizes
    tx = optax.chain(jd.all_reduce(), optax.sgd(_LEARNING_RATE))
    trainer = jd.distribute(_loss, tx, jd.hybrid_parallel(**plan), precision=None if _is_on_host() else dtype)
    state, metrics = trainer.step(trainer.init(params, batch=batch), batch)
    gradient = jax.tree.map(lambda old, new: (old - new) / _LEARNING_RATE, params, trainer.params(state, host=True))
    return f"{_require_close((metrics['loss'], gradient), expected, dtype)} in {dtype}"
