"""Rewrites operations that `vmap` or XLA's partitioner get wrong into forms that they get right.

Each function that takes an equation is a `Rule` for `rewrite`, and its docstring names the fault that it avoids.
Each has a test in `tests/execution/test_workarounds.py` that fails once JAX no longer needs it.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend import core
from jax.sharding import Mesh

from jaxdist._analysis.jaxprs import Jaxpr, as_function, equations, has_effects, shape_of, source_of
from jaxdist._analysis.primitives import Kind, describe
from jaxdist._common.checks import warn
from jaxdist._common.trees import PyTree, is_inexact, with_leaves
from jaxdist._passes import old_workarounds
from jaxdist._passes.rewrite import Bind, Rule, Wrapper, equation_for, once_per_jaxpr, rewrite, with_inner_jaxprs
from jaxdist._passes.unmapped_draws import unmapped_draw
from jaxdist._plans.gpus import generation_of
from jaxdist._plans.mesh import DATA, MODEL, SEQUENCE, devices_of_a_replica
from jaxdist._plans.specs import gathered_along, without_data

_IS_OLD_JAX = jax.__version_info__ < (0, 11)
_FEW_MAXIMA = 8


def workarounds(jaxpr: Jaxpr, mesh: Mesh, replicas: int) -> list[Rule]:
    """The rules for a jaxpr that the compiler partitions, and that `vmap` maps if there are several `replicas`."""
    rules = old_workarounds.workarounds(mesh, replicas) if _IS_OLD_JAX else []
    if not _IS_OLD_JAX:  # There, `gather_windows` covers this fault and more.
        rules.append(functools.partial(convolve_short_dims_whole, mesh, replicas))
    by_replicas = convolve_within_replicas, pool_short_dims_whole, keep_pallas_whole, constrain_within_replicas
    rules += [functools.partial(rule, mesh, replicas) for rule in by_replicas]
    by_mesh = pool_whole, clamp_updates, transform_whole, top_by_maxima
    rules += [functools.partial(rule, mesh) for rule in by_mesh]
    if devices_of_a_replica(mesh, replicas) > 1:
        rules.append(functools.partial(keep_nan_in_extremes, _shifted(jaxpr)))
    return rules


def vmap_workarounds() -> list[Rule]:
    """The rules for a jaxpr that `vmap` maps, whether or not the compiler then partitions it.

    Draws are unmapped once more here, since JAX traces custom derivatives after the passes have run.
    """
    return [branch_within_replicas, batch_ragged_matmuls, batch_convolutions, inline_custom_partitioning, unmapped_draw]


def call_with_workarounds(fn: Callable[[], PyTree], mesh: Mesh) -> PyTree:
    """`fn()`, for operations of the user's that run outside the replicas, on arrays that the compiler shards."""
    return fn() if mesh.size == 1 else call_rewritten(fn, lambda jaxpr: workarounds(jaxpr, mesh, replicas=1))


def call_rewritten(fn: Callable[[], PyTree], rules_for: Callable[[Jaxpr], list[Rule]]) -> PyTree:
    jaxpr, results = jax.make_jaxpr(fn, return_shape=True)()
    return with_leaves(results, as_function(rewrite(jaxpr, rules_for(jaxpr)))())


def convolve_within_replicas(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """`vmap` would merge the replicas into one grouped convolution, for which all their activations are gathered."""

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> jax.Array:
        return _in_shard_map({DATA}, functools.partial(bind, **params))(*operands)

    is_mapped = eqn.primitive.name == "conv_general_dilated" and replicas > 1
    is_summed_by_hand = old_workarounds.has_batch_groups(mesh, replicas, eqn) and _IS_OLD_JAX
    return wrapper if is_mapped and not is_summed_by_hand else None


def convolve_short_dims_whole(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA gets a convolution with strides or dilations wrong, or aborts, if its filter is longer than a shard.

    So such a dim is gathered. In the convolution that computes a filter's gradient, the filter is the result.
    """
    if eqn.primitive.name != "conv_general_dilated" or devices_of_a_replica(mesh, replicas) == 1:
        return None
    # The most devices that may shard a spatial dim. Beside `sequence`, only a user's rule puts another axis there.
    has_sequence = mesh.shape.get(SEQUENCE, 1) > 1
    shards = mesh.shape[SEQUENCE] * mesh.shape.get(MODEL, 1) if has_sequence else devices_of_a_replica(mesh, replicas)
    # Each of these has an entry for the input, the window and the result.
    shapes = [shape_of(var) for var in (*eqn.invars, *eqn.outvars)]
    spatial_dims = [spec[2:] for spec in eqn.params["dimension_numbers"]]
    spacings = [eqn.params[name] for name in ("lhs_dilation", "rhs_dilation", "window_strides")]

    def is_at_risk(i: int) -> bool:
        image, window, result = (
            (shape[dims[i]] - 1) * spacing[i] + 1
            for shape, dims, spacing in zip(shapes, spatial_dims, spacings, strict=True)
        )
        filter_fits = shards * window <= min(image, result) or shards * result <= min(image, window)
        return not filter_fits and any(spacing[i] > 1 for spacing in spacings)

    at_risk = [i for i in range(len(spacings[0])) if is_at_risk(i)]

    def wrapper(bind: Bind, x: jax.Array, window: jax.Array, **params: Any) -> jax.Array:
        # An earlier rule may have swapped the operands.
        of_input, of_window, of_result = ([spec[2 + i] for i in at_risk] for spec in params["dimension_numbers"])
        return gathered_along(bind(gathered_along(x, of_input), gathered_along(window, of_window), **params), of_result)

    return wrapper if at_risk else None


def branch_within_replicas(eqn: core.JaxprEqn) -> Wrapper | None:
    """Runs a `cond` with effects or callbacks for one replica after another. `vmap` would run both branches."""

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        branch = functools.partial(bind, **params)
        wrapped = jax.custom_batching.custom_vmap(lambda *operands: branch(*operands))

        @wrapped.def_vmap
        def _(size: int, is_batched: list[bool], *operands: jax.Array) -> tuple[Any, Any]:
            each = jax.custom_batching.sequential_vmap(branch) if is_batched[0] else branch
            results = jax.vmap(each, [0 if flag else None for flag in is_batched], axis_name=DATA)(*operands)
            return results, [True] * len(results)

        return wrapped(*operands)

    inner = (x for branch in eqn.params["branches"] for x in equations(branch)) if eqn.primitive.name == "cond" else ()
    return wrapper if any(has_effects(x) or x.primitive.name == "pure_callback" for x in inner) else None


def keep_nan_in_extremes(shifted: Container[int], eqn: Any) -> Wrapper | None:
    """A maximum or a minimum across devices ignores NaN, so this checks for one separately.

    A softmax's maximum is left alone. The NaN shows all the same in the array from which the maximum is subtracted.
    """

    def wrapper(bind: Bind, x: jax.Array, **params: Any) -> jax.Array:
        if jnp.iscomplexobj(x):  # No all-reduce can order complex numbers.
            return bind(gathered_along(x, params["axes"]), **params)
        return jnp.where(jnp.isnan(x).any(params["axes"]), jnp.nan, bind(x, **params))

    if eqn.primitive.name not in ("reduce_max", "reduce_min") or not is_inexact(eqn.invars[0].aval):
        return None
    is_softmax = id(eqn.invars[0]) in shifted and shape_of(eqn.outvars[0])
    return None if is_softmax else wrapper


def _shifted(jaxpr: Jaxpr) -> set[int]:
    """The ids of the variables from which something is subtracted."""
    return {id(eqn.invars[0]) for eqn in equations(jaxpr) if eqn.primitive.name == "sub"}


def batch_ragged_matmuls(eqn: core.JaxprEqn) -> Wrapper | None:
    """`vmap` can map a ragged matmul only if every operand is batched, on its first dim."""

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> jax.Array:
        return with_own_vmap(functools.partial(bind, **params), batch_all=True)(*operands)

    return wrapper if eqn.primitive.name == "ragged_dot_general" else None


def batch_convolutions(eqn: core.JaxprEqn) -> Wrapper | None:
    """`vmap` cannot map a grouped convolution that names its result's sharding, as those of a backward pass do."""
    return _without_out_sharding if eqn.primitive.name == "conv_general_dilated" else None


def _without_out_sharding(bind: Bind, *operands: jax.Array, **params: Any) -> jax.Array:
    return bind(*operands, **params | {"out_sharding": None})


def inline_custom_partitioning(eqn: core.JaxprEqn) -> Wrapper | None:
    """`vmap` cannot map a `custom_partitioning`, so the function itself runs, and the compiler partitions it."""

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        return [jnp.copy(x) for x in as_function(params["call"])(*operands)]

    return wrapper if eqn.primitive.name == "custom_partitioning" else None


def keep_pallas_whole(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """The compiler cannot partition a Pallas kernel, and for a TPU refuses one outside a `shard_map`."""

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        return _in_shard_map(set(mesh.axis_names), functools.partial(bind, **params))(*operands)

    if eqn.primitive.name != "pallas_call" or eqn.params["interpret"] or mesh.size == 1:
        return None
    if devices_of_a_replica(mesh, replicas) > 1:
        warn(
            f"The Pallas kernel at {source_of(eqn)} cannot be split by the compiler, so every device "
            "gathers its operands and runs all of it. Call it in a jax.shard_map, with specs such as "
            "P(('data', 'fsdp'), None, 'model') for [examples, tokens, heads]."
        )
    return wrapper


def constrain_within_replicas(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """`vmap` puts `data` into every spec itself, and refuses one that has it already.

    A placement on other devices than the plan's, as a model that was written for one device may have, is dropped.
    """

    def on_mesh(x: jax.Array, sharding: Any) -> jax.Array:
        is_on_mesh = isinstance(sharding, jax.NamedSharding) and sharding.mesh.shape == mesh.shape
        if not is_on_mesh:
            return jnp.copy(x)
        return lax.with_sharding_constraint(x, without_data(sharding.spec) if replicas > 1 else sharding.spec)

    def constraint(bind: Bind, x: jax.Array, **params: Any) -> jax.Array:
        return on_mesh(x, params["sharding"])

    def device_put(bind: Bind, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        return list(map(on_mesh, operands, params["devices"]))

    if eqn.primitive.name == "sharding_constraint":
        sharding = eqn.params["sharding"]
        is_fine = getattr(getattr(sharding, "mesh", None), "shape", None) == mesh.shape
        return None if is_fine and DATA not in jax.tree.leaves(tuple(sharding.spec)) else constraint
    names_devices = eqn.primitive.name == "device_put" and any(
        isinstance(target, jax.Device | jax.sharding.Sharding) for target in eqn.params["devices"]
    )
    return device_put if names_devices else None


def pool_whole(mesh: Mesh, eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA gives max pooling a wrong gradient along a sharded dim, up to jax 0.12.1."""

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> jax.Array:
        pooled = [dim for dim, size in enumerate(params["window_dimensions"]) if size > 1]
        return gathered_along(bind(*(gathered_along(x, pooled) for x in operands), **params), pooled)

    selects_in_windows = eqn.primitive.name in ("select_and_scatter_add", "select_and_gather_add")
    return wrapper if selects_in_windows and mesh.size > 1 and jax.__version_info__ < (0, 12, 2) else None


def pool_short_dims_whole(mesh: Mesh, replicas: int, eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA can get pooling wrong, or abort, if its window is longer than a shard. So such a dim is gathered."""
    if not eqn.primitive.name.startswith("reduce_window") or devices_of_a_replica(mesh, replicas) == 1:
        return None
    windows = zip(eqn.params["window_dimensions"], eqn.params["window_dilation"], strict=True)
    spans = [(size - 1) * dilation + 1 for size, dilation in windows]
    lengths, shards = shape_of(eqn.invars[0]), devices_of_a_replica(mesh, replicas)
    at_risk = [dim for dim, span in enumerate(spans) if span > 1 and shards * span > lengths[dim]]

    def gathered(arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda x: gathered_along(x, at_risk) if jnp.ndim(x) else x, arrays)

    def wrapper(bind: Bind, *operands: jax.Array, **params: Any) -> PyTree:
        return gathered(bind(*gathered(operands), **params))

    return wrapper if at_risk else None


def clamp_updates(mesh: Mesh, eqn: core.JaxprEqn) -> Wrapper | None:
    """An update that would stick out of its array is moved inside. Along a sharded dim, XLA drops it instead."""

    def wrapper(bind: Bind, x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
        lasts = (
            min(whole - part, jnp.iinfo(starts[0].dtype).max) for whole, part in zip(x.shape, update.shape, strict=True)
        )
        return bind(x, update, *(jnp.clip(start, 0, last) for start, last in zip(starts, lasts, strict=True)))

    return wrapper if eqn.primitive.name == "dynamic_update_slice" and mesh.size > 1 else None


def transform_whole(mesh: Mesh, eqn: core.JaxprEqn) -> Wrapper | None:
    """Gathers the dims of a Fourier transform, and fixes its layout.

    Up to jax 0.12.1, the CPU's compiler gives a sharded transform a layout that it then refuses to run. Under jax 0.10,
    the partitioner also aborts on a complex transform whose length does not divide by the square of the devices.
    """
    if eqn.primitive.name != "fft" or mesh.size == 1:
        return None
    lengths, is_complex = eqn.params["fft_lengths"], eqn.params["fft_type"] in (lax.FftType.FFT, lax.FftType.IFFT)
    needs_layout = mesh.devices.flat[0].platform == "cpu" and jax.__version_info__ < (0, 12, 2)
    may_abort = _IS_OLD_JAX and is_complex and lengths[-1] % mesh.size**2

    def row_major(x: jax.Array) -> jax.Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if needs_layout else x

    def wrapper(bind: Bind, x: jax.Array, **params: Any) -> jax.Array:
        transformed = range(x.ndim - len(lengths), x.ndim)
        gathered = row_major(gathered_along(x, transformed))
        return gathered_along(row_major(bind(gathered, **params)), transformed)

    return wrapper if needs_layout or may_abort else None


def top_by_maxima(mesh: Mesh, eqn: core.JaxprEqn) -> Wrapper | None:
    """XLA gathers all the rows of a `top_k`, as of a router's scores. A few maxima, one after another, stay sharded."""

    def wrapper(bind: Bind, x: jax.Array, *, k: int, axis: int, **_: Any) -> list[jax.Array]:
        positions, is_left = lax.broadcasted_iota(jnp.int32, x.shape, axis), jnp.ones(x.shape, bool)
        values, indices = [], []
        for _rank in range(k):
            values.append(x.max(axis, keepdims=True, where=is_left, initial=-jnp.inf))
            is_top = is_left & ((x == values[-1]) | jnp.isnan(x))
            indices.append(positions.min(axis, keepdims=True, where=is_top, initial=x.shape[axis] - 1))
            is_left &= positions != indices[-1]
        return [jnp.concatenate(values, axis), jnp.concatenate(indices, axis)]

    if eqn.primitive.name != "top_k" or mesh.size == 1:
        return None
    is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)  # type: ignore[attr-defined]
    return wrapper if is_float and 0 < eqn.params["k"] <= _FEW_MAXIMA and len(shape_of(eqn.invars[0])) > 1 else None


def options_for_checkpoints(mesh: Mesh) -> dict[str, Any]:
    """Compiler options that keep activation checkpointing effective.

    Under jax 0.10, the CPU's compiler drops the barrier of `jax.checkpoint` early, and then merges the recomputation
    with the forward pass.
    """
    is_affected = jax.__version_info__ < (0, 11) and mesh.devices.flat[0].platform == "cpu"
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if is_affected else {}


def options_for_float8(mesh: Mesh) -> dict[str, Any]:
    """Compiler options with which a GPU's float8 matmuls become calls of cuBLASLt. Triton would take them first."""
    return {"xla_gpu_enable_triton_gemm": False} if generation_of(mesh.devices.flat[0]) else {}


def options_for_overlap(mesh: Mesh) -> dict[str, Any]:
    """Compiler options with which a GPU's collectives within a node do not queue behind one between nodes."""
    has_option = jax.__version_info__ >= (0, 11, 2) and generation_of(mesh.devices.flat[0])
    return {"xla_gpu_collective_domain_assignment": "scale_up_fabric"} if has_option else {}


def drop_source_lines(mesh: Mesh) -> None:
    """Leaves source lines out of the programs of this process, in a run of several processes on CPUs.

    Such processes hang unless their programs agree even in the lines that they were traced from. They would not if one
    has called `report` first, or has searched for memory settings.
    """
    if mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)


def with_own_vmap(fn: Callable[..., Any], *, batch_all: bool = False) -> Callable[..., Any]:
    """`fn`, which the replicas' `vmap` maps on the first dim without saying that `data` shards that dim."""
    wrapped = jax.custom_batching.custom_vmap(lambda *operands: fn(*operands))

    @wrapped.def_vmap
    def _(size: int, is_batched: list[bool], *operands: jax.Array) -> tuple[Any, Any]:
        if batch_all:
            operands = tuple(
                x if flag else lax.broadcast(x, [size]) for x, flag in zip(operands, is_batched, strict=True)
            )
        in_axes = tuple(0 if flag or batch_all else None for flag in is_batched)
        results = jax.vmap(fn, in_axes, axis_name=DATA)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def _in_shard_map(axes: set[str], fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` on replicated operands. The replicas' `vmap` adds `data` to the specs."""
    return jax.shard_map(fn, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes, check_vma=False)


def with_unshared_scalars(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with a copy of each scalar for each of its uses on a matrix.

    In a partly manual `shard_map`, such as the one around the chain, the TPU's compiler makes one broadcast of a scalar
    for all arrays of a shape, and gives that one sharding. A weight that is sharded by rows is then resharded for
    its update, to match one that is sharded by columns.
    """

    def rewritten(*args: PyTree) -> PyTree:
        jaxpr, out = jax.make_jaxpr(fn, return_shape=True)(*args)
        return with_leaves(out, as_function(once_per_jaxpr(_unshare_scalars)(jaxpr))(*jax.tree.leaves(args)))

    return rewritten


def _unshare_scalars(jaxpr: core.Jaxpr) -> core.Jaxpr:
    eqns: list[core.JaxprEqn] = []
    latest: dict[Any, core.Var] = {}

    def own_copy(var: Any, user: core.JaxprEqn) -> Any:
        is_literal = isinstance(var, core.Literal)
        is_index = is_literal and not jnp.issubdtype(var.aval.dtype, jnp.floating)
        if is_index or getattr(var.aval, "shape", None) != ():
            return var
        # Each copy is made from the last, since equal barriers would be merged too.
        scalar = (float(var.val).hex(), var.aval) if is_literal else var
        eqns.append(equation_for(lax.optimization_barrier, [latest.get(scalar, var)], user))
        latest[scalar] = eqns[-1].outvars[0]
        return latest[scalar]

    for eqn in jaxpr.eqns:
        if any(len(shape_of(var)) > 1 for var in eqn.outvars) and describe(eqn).kind is not Kind.PALLAS:
            eqn = with_inner_jaxprs(eqn, once_per_jaxpr(_unshare_scalars))
            eqn = eqn.replace(invars=[own_copy(var, eqn) for var in eqn.invars])
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)
