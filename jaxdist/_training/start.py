"""The first state: born sharded, in buffers of its own, and the same in every process."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxdist._common import flax_support
from jaxdist._common.checks import warn
from jaxdist._common.signatures import hide_statics
from jaxdist._common.trees import PyTree, dtype_of, floats, is_inexact, is_key, named_leaves, shapes_of
from jaxdist._plans.batches import to_devices
from jaxdist._plans.mesh import DATA
from jaxdist._training.chain import chain_for
from jaxdist._training.inputs import Inputs, Recipe
from jaxdist._training.layout import Layouts
from jaxdist._training.state import TrainState, copied_to_replicas, stored_like, with_per_replica
from jaxdist._training.transfer import handed_out, taken_back
from jaxdist._transforms.rehearsal import Setting, rehearsing


def first_state(
    recipe: Recipe, layouts: Layouts, inputs: Inputs, key: Any, **sources: PyTree | Callable[[], PyTree]
) -> TrainState:
    """`sources` are `params`, `variables` and `frozen`: each a pytree, or a function that makes one."""
    mesh = recipe.plan.mesh
    makers = {name: source for name, source in sources.items() if _is_function(source)}
    given = {name: hide_statics(source) for name, source in sources.items() if name not in makers}
    if key is None:  # Made within the state's program, it needs no program of its own.
        makers["key"] = lambda: jax.random.key(0)
    else:
        given["key"] = _as_key(key)
    for name, leaf in named_leaves(given):
        if not isinstance(leaf, int | float | complex) and not hasattr(leaf, "shape"):
            raise TypeError(f"{name} is {leaf!r}, but must be an array. Keep what is not one outside the pytree.")

    @jax.jit  # It is needed first for its shapes and then for its values, and is thus traced only once.
    def build(given: dict[str, PyTree]) -> TrainState:
        with flax_support.deferred_sharding():
            trees = jax.tree.map(_own, given | {name: hide_statics(make()) for name, make in makers.items()})
        _check_params(trees["params"])
        with rehearsing(Setting(DATA, mesh.shape[DATA], inputs.tx_args)):
            opt_state = chain_for(recipe.tx, recipe.precision, trees["params"]).init(trees["params"])
        return TrainState(jnp.zeros((), jnp.int32), opt_state=jax.tree.map(_own, opt_state), **trees)

    whole = jax.NamedSharding(mesh, jax.P())
    shapes = shapes_of(jax.eval_shape(build, jax.tree.map(lambda x: x.update(sharding=whole), shapes_of(given))))
    _warn_of_half_weights(shapes.params, recipe.precision)
    shardings = layouts(shapes, inputs, at_init=True).shardings
    stored = jax.tree.map(_placed, stored_like(shapes, shardings), shardings)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(given)):
        return stored
    if mesh.is_multi_process:
        _require_agreement(given, makers)

    def build_for_replicas(given: dict[str, PyTree]) -> TrainState:
        return copied_to_replicas(build(given), shardings.per_replica, mesh.shape[DATA])

    # The state is made in the user's shapes, and any padding is added to one leaf after another.
    as_built = jax.tree.map(lambda x: x.sharding, handed_out(stored))
    stored_once = with_per_replica(as_built, frozenset(), lambda s: s.update(spec=jax.P(*s.spec[1:])))
    given = {name: jax.tree.map(to_devices, tree, getattr(stored_once, name)) for name, tree in given.items()}
    return taken_back(jax.jit(build_for_replicas, out_shardings=as_built)(given), stored)


def _placed(x: jax.ShapeDtypeStruct, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _is_function(source: Any) -> bool:
    """A module that is a pytree of arrays is callable too."""
    return callable(source) and (jax.tree_util.all_leaves([source]) or isinstance(source, jax.tree_util.Partial))


def _as_key(key: Any) -> Any:
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if not (hasattr(key, "dtype") and is_key(key) and key.shape == ()):
        raise TypeError(f"key={key!r} must be one random key, such as jax.random.key(0).")
    return key


def _own(x: Any) -> jax.Array:
    """A copy, which may be donated, of a fixed dtype, so that the second step does not compile again."""
    return jnp.copy(x) if is_key(x) else jnp.array(x, jax.dtypes.canonicalize_dtype(dtype_of(x)))


def _check_params(params: PyTree) -> None:
    if state := {name for name, leaf in named_leaves(params) if is_key(leaf)} | flax_support.held_in(
        "BatchStat", params
    ):
        raise ValueError(
            f"params holds {min(state)}, which cannot be trained. With NNX, split the model as "
            "`graphdef, params, rest = nnx.split(model, nnx.Param, ...)` and pass variables=rest."
        )
    if not floats(params):
        raise ValueError(f"params={shapes_of(params)} has nothing to train. It needs a floating-point array.")


def _warn_of_half_weights(params: PyTree, precision: str | None) -> None:
    """Mixed precision needs wide master weights: in a half type, a step far below the weight is rounded away."""
    half = [(name, x) for name, x in named_leaves({"params": params}) if is_inexact(x) and jnp.finfo(x.dtype).bits < 32]
    if precision and half:
        name, x = half[0]
        rounding = float(jnp.finfo(x.dtype).eps) / 2
        warn(
            f"{name} is {x.dtype}, so an update below {rounding:.1e} of a weight is rounded away. "
            f"precision={precision!r} casts for the products, and expects float32 weights. Give trainer.init "
            "optax.tree.cast(params, jnp.float32); only frozen weights can stay in a half type."
        )


def _require_agreement(given: dict[str, PyTree], makers: dict[str, Callable[[], PyTree]]) -> None:
    """Each process fills its own devices, so processes that seed differently would start from different models."""
    sums = {}
    for name, leaf in named_leaves(given):
        if getattr(leaf, "is_fully_addressable", True):
            sums[name] = zlib.crc32(np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes())
    with flax_support.deferred_sharding():
        sums |= {
            name: zlib.crc32(jax.jit(lambda make=make: hide_statics(make())).lower().as_text().encode())
            for name, make in makers.items()
        }
    everyone = multihost_utils.process_allgather(np.array(list(sums.values()), np.uint32))
    if apart := [name for name, column in zip(sums, everyone.T, strict=True) if len(set(column)) > 1]:
        raise ValueError(
            f"The processes give trainer.init different values for {', '.join(apart[:3])}, but all replicas must start "
            "alike. Use the same seed in every process; the trainer gives each replica its own dropout keys."
        )
