"""The four ways in which users map a function over workers. Each takes and returns arrays stacked by worker."""

import jax
import jax.numpy as jnp
import optax
import pytest

WORKERS = 4


def _shard_map(fn, workers, check_vma):
    mesh = jax.make_mesh((workers,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:workers])

    def one(*args):
        return jax.tree.map(lambda x: jnp.asarray(x)[None], fn(*jax.tree.map(lambda x: x[0], args)))

    return jax.jit(jax.shard_map(one, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"), check_vma=check_vma))


CONTEXTS = {
    "pmap": lambda fn, workers=WORKERS: jax.pmap(fn, "data", devices=jax.devices()[:workers]),
    "checked": lambda fn, workers=WORKERS: _shard_map(fn, workers, True),
    "unchecked": lambda fn, workers=WORKERS: _shard_map(fn, workers, False),
    "vmap": lambda fn, workers=WORKERS: jax.jit(jax.vmap(fn, axis_name="data")),
}
every_context = pytest.mark.parametrize("mapped", CONTEXTS.values(), ids=CONTEXTS)
checked, vmapped = CONTEXTS["checked"], CONTEXTS["vmap"]


def once(tx, params=None):
    """One worker's first update, from its gradient and its keywords."""
    return lambda grads, keywords=None: tx.update(grads, tx.init(grads), params, **(keywords or {}))[0]


def trajectory(tx, params):
    """One worker's parameters after each step and its last state, from its gradients and keywords at each step."""

    def run(grads, keywords=None):
        def step(carry, inputs):
            updates, state = tx.update(inputs[0], carry[1], carry[0], **(inputs[1] or {}))
            new = optax.apply_updates(carry[0], updates)
            return (new, state), new

        start = jax.tree.map(jnp.asarray, params)
        (_, state), path = jax.lax.scan(step, jax.tree.map(_varying, (start, tx.init(start))), (grads, keywords))
        return path, state

    return run


def _varying(x):
    """As a checked `shard_map` types what comes in stacked by worker."""
    on_mesh = "data" in jax.sharding.get_abstract_mesh().manual_axes
    is_checked = on_mesh and jax.typeof(jax.lax.axis_index("data")).manual_axis_type.varying
    return jax.lax.pcast(x, "data", to="varying") if is_checked else x
