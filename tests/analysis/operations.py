"""At least one call of every primitive in the table. An entry is a function that makes the call, and its operands."""

import functools
import gc
import itertools

import equinox.internal
import jax
import jax.experimental.compute_on
import jax.experimental.pallas as pl
import jax.experimental.xla_metadata
import jax.numpy as jnp
import numpy as np
from equinox.internal._loop.common import _maybe_set
from jax import P, lax, random
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention as cudnn_attention
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from jaxdist._analysis import kernel_calls
from jaxdist._analysis.jaxprs import bind_primitive
from tests.execution.kernels import partitioned_square

# Those that this version of JAX has.
PRIMITIVES = {x.name: x for x in gc.get_objects() if issubclass(type(x), core.Primitive)}
if jax.__version_info__ < (0, 11):  # There it is inlined as it is traced, so no jaxpr has it.
    del PRIMITIVES["eval_jaxpr"]
_rng = np.random.default_rng(0)


def floats(*shape):
    return _rng.uniform(0.1, 0.9, shape).astype(np.float32)


def ints(*shape, below=7):
    return _rng.integers(below, size=shape, dtype=np.int32)


def keys(*shape):
    return random.wrap_key_data(ints(*shape, 2, below=2**30).astype(np.uint32))


def mesh(axis_type=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2,), ("i",), (axis_type,), devices=jax.devices()[:2])


def bound(name, **params):
    return lambda *operands: PRIMITIVES[name].bind(*operands, **params)


def function(name):
    return lambda *operands: (getattr(lax, name, None) or bound(name))(*operands)


def each(names, *operands, make=function):
    return {name: [(make(name), *operands)] for name in names.split()}


X, Y, CUBE, N = floats(4, 3), floats(4, 3), floats(4, 3, 5), ints(4, 3)
SQUARES = floats(4, 3, 3) @ floats(4, 3, 3).mT + 2 * np.eye(3, dtype=np.float32)
UNARY = """
    abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos cosh cospi digamma erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p log2 log2p1 logistic neg one_minus_square round
    rsqrt sign sin sinh sinpi sqrt square stop_gradient tan tanh tanpi
"""
BINARY = """
    add add_any atan2 atan2pi complex div eq eq_to ge gt igamma igamma_grad_a igammac le le_to lt lt_to max min mul ne
    nextafter pow rem sub
"""
ELEMENTWISE = {
    **each(UNARY, X),
    **each(BINARY, X, Y),
    **each("fma fmuladd clamp", X, Y, floats(4, 3)),
    **each("clz not population_count", N),
    **each("and or xor mulhi shift_left shift_right_arithmetic shift_right_logical", N, ints(4, 3)),
    **each("conj imag real", X + 1j * Y),
    **each("acosh", 1 + X),
    **each("polygamma zeta", np.float32(2 + N), X),
    "regularized_incomplete_beta": [(lax.betainc, X, Y, floats(4, 3))],
    "add": [(lax.add, X, Y), (lax.add, X, Y[:1]), (lax.add, N, np.int32(2))],
    "div": [(lax.div, X, Y), (lax.div, 9 * N, np.int32(2))],
    "bitcast_convert_type": [(lambda x, t=t: lax.bitcast_convert_type(x, t), X) for t in ("int32", "uint8")],
    "convert_element_type": [
        (lambda x, new=new: x.astype(new), (9 * N).astype(old))
        for old, new in itertools.permutations(["float32", "float16", "int32", "uint8", "float8_e4m3fn"], 2)
        if "float32" in (old, new) or "float" not in old + new
    ],
    "copy": [(jnp.copy, X)],
    "integer_pow": [(lambda x: x**3, X)],
    "name": [(lambda x: checkpoint_name(x, "saved"), X)],
    "polynomial": [(lambda x, *coefficients: lax.polynomial(x, coefficients), X, Y, floats(4, 3))],
    "reduce_precision": [(lambda x: lax.reduce_precision(x, 5, 2), X)],
    "select_n": [(lax.select_n, N % 3, X, Y, floats(4, 3)), (lax.select_n, np.True_, X, Y)],
}


def window(size, strides=(1, 1), padding="VALID", **dilations):
    return {"window_dimensions": size, "window_strides": strides, "padding": padding, **dilations}


# Along one dim; over all of it; of one entry but strided or dilated; and with a result as long as the operand.
WINDOWS = [
    window((1, 2)),
    window((4, 1)),
    window((2, 1), padding="SAME"),
    window((1, 1), (2, 1), base_dilation=(2, 1)),
    window((1, 1), padding=((1, -1), (0, 0))),
]


def pooled(start, combine):
    return [(lambda x, w=w: lax.reduce_window(x, start, combine, **w), X) for w in WINDOWS]


def pooling_gradient(x, cotangent, w):
    return jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, **w), x)[1](cotangent)


def pooling_tangent(x, tangent, w):
    return jax.jvp(lambda x: lax.reduce_window(x, -np.inf, lax.max, **w), [x], [tangent])


def convolution(kernel, **options):
    numbers = {"dimension_numbers": ("NWC", "WIO", "NWC")}
    return lambda x, w: lax.conv_general_dilated(x, w, (1,), "SAME", **numbers, **options), floats(4, 5, 6), kernel


def along_each_dim(name, *operands):
    return [(lambda *xs, dim=dim: getattr(lax, name)(*xs, axis=dim), *operands) for dim in (0, 1)]


def reduced(name, x):
    return [(lambda x, dims=dims: getattr(lax, name)(x, dims), x) for dims in ((0,), (1,), (0, 1))]


def scatters(method):
    return [
        (lambda x, i, y: getattr(x.at[i], method)(y), floats(5, 3), np.array([4, 0, 2, 1]), X),
        (lambda x, y: getattr(x.at[1:3, np.array([2, 0])], method)(y), X, floats(2, 2)),
        (jax.vmap(lambda x, i, y: getattr(x.at[i], method)(y)), X, ints(4, below=3), floats(4)),
    ]


def write_if(flag, xs, x):
    return _maybe_set(jnp.asarray(flag), xs, x, 1, kwargs={}, makes_false_steps=True)


ON_DIMS = {
    "dot_general": [
        (jnp.matmul, X, floats(3, 5)),
        (jnp.matmul, CUBE, floats(4, 5, 2)),
        (lambda x, y: jnp.einsum("nf,ng->fg", x, y), X, floats(4, 2)),
        (jnp.matmul, N, floats(3)),
    ],
    "ragged_dot_general": [(lax.ragged_dot, X, floats(2, 3, 5), np.array([1, 3]))],
    "conv_general_dilated": [
        convolution(floats(3, 6, 2)),
        convolution(floats(3, 1, 6), feature_group_count=6),
        convolution(floats(3, 6, 2), batch_group_count=2),
    ],
    "broadcast_in_dim": [(lambda x: lax.broadcast_in_dim(x, (4, 2, 3), (0, 2)), x) for x in (X, X[:1])],
    "reshape": [
        *((lambda x, shape=shape: lax.reshape(x, shape), CUBE) for shape in [(12, 5), (4, 15), (2, 2, 15), (3, 4, 5)]),
        (lambda x: lax.reshape(x, (4, 15), (1, 0, 2)), CUBE),
    ],
    "squeeze": [(lambda x: lax.squeeze(x, [1]), X[:, None])],
    "transpose": [(lambda x: x.transpose(2, 0, 1), CUBE)],
    "concatenate": [(lambda *xs, dim=dim: lax.concatenate(xs, dim), X, Y) for dim in (0, 1)],
    "tile": [(lambda x: jnp.tile(x, (4, 2)), x) for x in (X, X[:1])],
    "pad": [
        (lambda x, y, w=w: lax.pad(x, y, [w, (0, 0, 0)]), X, floats()) for w in [(1, 2, 0), (1, -1, 0), (0, -3, 1)]
    ],
    "stack": [(lambda *xs: jnp.stack(xs, 1), X, Y)],
    "unstack": [(lambda x: jnp.unstack(x, axis=1), CUBE)],
    "slice": [(lambda x: x[1:3], X), (lambda x: x[:, :1], X), (lambda x: lax.slice(x, (0, 0), (4, 3), (2, 1)), X)],
    "split": [(lambda x, dim=dim: lax.split(x, (2, x.shape[dim] - 2), dim), X) for dim in (0, 1)],
    **{name: reduced(name, X) for name in ("reduce_max", "reduce_min", "reduce_prod")},
    "reduce_xor": reduced("reduce_xor", N),
    "reduce_sum": [*reduced("reduce_sum", X), (lambda x: lax.reduce_sum(x, [0]), np.uint8(40 * N))],
    "reduce_or": [*reduced("reduce_or", N > 4), (lambda x: lax.reduce_or(x, [0]), N)],
    "reduce_and": [*reduced("reduce_and", N > 1), (lambda x: lax.reduce_and(x, [0]), N | 2)],
    **{name: [(functools.partial(getattr(jnp, name), axis=dim), X) for dim in (0, 1)] for name in ("argmax", "argmin")},
    **{name: along_each_dim(name, X) for name in ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")},
    "reduce_window": pooled(1.0, lax.mul),
    "reduce_window_max": pooled(-np.inf, lax.max),
    "reduce_window_min": pooled(np.inf, lax.min),
    "reduce_window_sum": pooled(0.0, lax.add),
    "select_and_gather_add": [(functools.partial(pooling_tangent, w=w), X, Y) for w in WINDOWS[:3]],
    "select_and_scatter_add": [
        (functools.partial(pooling_gradient, w=w), X, floats(*shape))
        for w, shape in zip(WINDOWS, [(4, 2), (1, 3), (4, 3)], strict=False)
    ],
    "top_k": [(lambda x, k=k: lax.top_k(x, k), X) for k in (1, 3)],
    "approx_top_k": [(lambda x: lax.approx_max_k(x, 4, 0), X)],
    "fft": [(jnp.fft.fft, X + 1j * Y), (jnp.fft.rfft2, CUBE)],
    "rev": [(lambda x: lax.rev(x, [0]), X)],
    "sort": [(lambda *xs, dim=dim: lax.sort(xs, dim), X, N) for dim in (0, 1)],
    "gather": [
        (lambda x, i: x[i], X, ints(5, 2, below=4)),
        (lambda x, i: x[i], X, ints(4, below=4)),
        (lambda x, i: jnp.take_along_axis(x, i, 1), X, ints(4, 2, below=3)),
        (lambda x, i: x.at[i].get(mode="fill", fill_value=-1), N, np.array([1, 9])),
        (jax.vmap(lambda x, i: lax.dynamic_slice(x, [i, 0], [2, 3]), (None, 0)), X, ints(2, below=3)),
    ],
    "dynamic_slice": [(lambda x, i: lax.dynamic_slice(x, [i, i], (4, 2)), X, np.int32(1))],
    "dynamic_update_slice": [
        (lambda x, y, i: lax.dynamic_update_slice(x, y, [i, i]), X, floats(*shape), np.int32(1))
        for shape in [(4, 2), (1, 3)]
    ],
    **{
        f"scatter{suffix}": scatters(method)
        for suffix, method in {"": "set", "-add": "add", "-sub": "subtract", "-mul": "multiply"}.items()
    },
    "scatter-max": scatters("max"),
    "scatter-min": scatters("min"),
    **each("cholesky eigh lu qr svd", SQUARES, make=lambda name: getattr(lax.linalg, name)),
    "triangular_solve": [(lax.linalg.triangular_solve, SQUARES, floats(4, 2, 3))],
    "iota": [(lambda: lax.broadcasted_iota("int32", (4, 3), 0),)],
    "random_bits": [
        (lambda key: random.bits(key, (4, 3)), keys()),
        (jax.vmap(lambda key: random.bits(key, (3,), "uint8")), keys(4)),
        (lambda key: random.bits(key, (4, 3)), random.key(0, impl="rbg")),
        (jax.vmap(random.bits), random.split(random.key(0, impl="rbg"), 4)),
    ],
    "random_gamma": [(random.gamma, keys(), 1 + X[:, 0]), (jax.vmap(random.gamma), keys(2), 1 + X[:2])],
    "random_poisson": [(random.poisson, keys(), 9 * X[:, 0])],
    "random_clone": [(random.clone, keys(4))],
    "random_fold_in": [(jax.vmap(random.fold_in), keys(4), N[:, 0])],
    "random_seed": [(jax.vmap(random.key), N[:, 0])],
    "random_split": [(jax.vmap(lambda key: random.split(key, 3)), keys(4))],
    "random_unwrap": [(random.key_data, keys(2))],
    "random_wrap": [(random.wrap_key_data, np.uint32(N[:2, :2]))],
    "threefry2x32": [(bound("threefry2x32"), *(np.uint32(ints(4)) for _ in range(4)))],
    "rng_bit_generator": [(lambda state: lax.rng_bit_generator(state, (4, 3)), np.uint32(N[:, 0]))],
    "nonbatchable": [(equinox.internal.nonbatchable, X)],
    "select_if_vmap": [(bound("select_if_vmap"), N > 3, X, Y)],
    "vprim": [(jax.vmap(lambda xs, x: write_if(True, xs, x), (1, 0)), CUBE, floats(3, 5))],
    "optimization_barrier": [(lambda *xs: lax.optimization_barrier(xs), X, CUBE)],
    "device_put": [(jax.device_put, X)],
    "sharding_constraint": [(lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(mesh(), P())), X)],
    "reshard": [(lambda x: jax.sharding.reshard(x, jax.NamedSharding(mesh(jax.sharding.AxisType.Explicit), P())), X)],
}

# Their results are not functions of their operands, so only their shapes can be held to anything.
UNDEFINED = {
    "empty": [(lambda: lax.empty((4, 3), "float32"),)],
    "empty2": [(bound("empty2", dtype=np.dtype("float32"), memory_space=jax.memory.Space.Device),)],
    "platform_index": [(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), X)],
    "rng_uniform": [(lambda a, b: lax.rng_uniform(a, b, (4, 3)), floats(), floats())],
}


# Functions of one device's array along the axis "i", and whether the `shard_map` around them is checked.
COLLECTIVES = {
    "axis_index": (lambda x: lax.axis_index("i"), False),
    "pvary": (lambda x: lax.pcast(jnp.asarray(X), "i", to="varying"), True),
    "psum": (lambda x: lax.psum(x, "i"), False),
    "psum_invariant": (lambda x: lax.psum(x, "i"), True),
    "pmax": (lambda x: lax.pmax(x, "i"), False),
    "pmin": (lambda x: lax.pmin(x, "i"), False),
    "all_gather": (lambda x: lax.all_gather(x, "i"), False),
    "all_gather_invariant": (lambda x: lax.all_gather(x, "i", to="invarying"), True),
    "all_to_all": (lambda x: lax.all_to_all(x, "i", 0, 1, tiled=True), False),
    "reduce_scatter": (lambda x: lax.psum_scatter(x, "i", tiled=True), False),
    "ppermute": (lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)]), False),
}


def _with_rule(kind):
    fn = kind(jnp.sin)
    fn.defjvps(lambda t, *_: t) if kind is jax.custom_jvp else fn.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return fn


def _evaluated(name):
    return lambda x: bind_primitive(PRIMITIVES[name], x, call_jaxpr=jax.make_jaxpr(jnp.sin)(x))


def _kernel(x):
    return kernel_calls.kernel_call("test", lambda x, _: jnp.sin(x), lambda x, _: jnp.sin(x), x, None)


def _on_the_host(x):
    module = jax.experimental.compute_on
    wrap = getattr(module, "compute_on2", module.compute_on)
    return wrap(jnp.sin, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)(x)


def _sine_kernel(x, out):
    out[...] = jnp.sin(x[...])


# Functions of `X` that hold a program.
CALLS = {
    "jit": jax.jit(lambda x: jnp.sin(x)),
    "remat2": jax.checkpoint(jnp.sin),
    "closed_call": _evaluated("closed_call"),
    "eval_jaxpr": _evaluated("eval_jaxpr"),
    "composite": lax.composite(lambda x: jnp.sin(x), "test.sin"),
    "compute_on": _on_the_host,
    "custom_jvp_call": _with_rule(jax.custom_jvp),
    "custom_vjp_call": _with_rule(jax.custom_vjp),
    "custom_partitioning": partitioned_square(),
    "custom_vmap_call": jax.custom_batching.sequential_vmap(lambda x: jnp.sin(x)),
    "jaxdist_kernel": _kernel,
    "xla_metadata_call": lambda x: jax.experimental.xla_metadata.xla_metadata_call(tag="a")(jnp.sin)(x),
}
CONTROL_FLOW = {
    "cond": [(lambda x, y: lax.cond(y > 0.5, jnp.sin, lambda x: x + x[:, ::-1], x), X, floats())],
    "while": [
        (lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.sin(x).cumsum(1), x), X, np.int32(2)),
        (jax.vmap(lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: 2 * x, x)), X),
    ],
    "scan": [
        (lambda x, start: lax.scan(lambda total, x: (total + x,) * 2, start, x), X, floats(3)),
        (lambda x: lax.scan(lambda total, x: (total + x.sum(), x), 1.0, x), X),
        (lambda x: lax.map(jnp.cumsum, x), X),
    ],
    "shard_map": [
        (
            lambda x: jax.shard_map(lambda x: x.cumsum(1), mesh=mesh(), in_specs=P("i"), out_specs=P("i"))(x),
            floats(8, 3),
        )
    ],
    "pallas_call": [(pl.pallas_call(_sine_kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True), X)],
}


def _attention_gradient(*operands):
    return jax.vjp(cudnn_attention, *operands[:3])[1](operands[3])


_HEADS = [floats(3, 4, 2, 8).astype(jnp.bfloat16) for _ in range(4)]
CUDNN = {
    "dot_product_attention_fwd_wrapper": [(cudnn_attention, *_HEADS[:3])],
    "dot_product_attention_bwd_wrapper": [(_attention_gradient, *_HEADS)],
}
