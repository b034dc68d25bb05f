"""States built by hand, so that what a checkpoint does to them can be worked out by hand too."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdist as jd
from jaxdist._common.trees import named_leaves
from jaxdist._training.state import TrainState

W = np.random.default_rng(0).standard_normal((32, 32), np.float32)  # noise, which is stored as it is


def state_of(params, *, step=1, data=1, per_replica=(), opt_state=(), variables=None):
    mesh = jd.data_parallel(devices=jax.devices()[:data]).mesh
    fields = {"params": params, "opt_state": opt_state, "variables": variables, "frozen": None}
    state = TrainState(step=jnp.int32(step), key=jax.random.key(0), per_replica=frozenset(per_replica), **fields)
    placed = [
        jax.device_put(x, NamedSharding(mesh, P("data") if name in per_replica else P()))
        for name, x in named_leaves(state)
    ]
    return jax.tree.structure(state).unflatten(placed)


def bits(tree):
    """Each leaf's name, type, shape and bytes."""

    def raw(x):
        return np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x).tobytes()

    return {name: (str(x.dtype), x.shape, raw(x)) for name, x in named_leaves(tree)}


def reopen(directory, state, like):
    with jd.Checkpointer(directory) as checkpointer:
        checkpointer.save(state)
    return jd.Checkpointer(directory).restore(like)


def files_in(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def at_step(state, step):
    return dataclasses.replace(state, step=jax.device_put(np.int32(step), state.step.sharding))
