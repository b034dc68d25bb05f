"""jaxdist against hand-written JAX on 8 host devices: `python benchmarks/host_devices.py [data] [plans]`."""

import sys
from collections.abc import Callable

import jax
import optax
from jax import NamedSharding, P

import jaxdist as jd

import data
import models
from data import Tree
from models import ADAMW
from timing import Loop, alternate, print_table, ratio, require_agreement, spread

ROUNDS, STEPS = 15, 8


def plain_step(loss_fn: Callable, sync: Callable = lambda x: x) -> Callable:
    def step(state: tuple[Tree, Tree], batch: Tree) -> tuple[tuple[Tree, Tree], jax.Array]:
        params, opt_state = state
        loss, grads = sync(jax.value_and_grad(loss_fn)(params, batch))
        updates, opt_state = ADAMW.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return step


def pmean(tree: Tree) -> Tree:
    return jax.lax.pmean(tree, "data")


def with_pmap(loss_fn: Callable, params: Tree, batch: Tree) -> Loop:
    state = jax.pmap(lambda _: (params, ADAMW.init(params)), "data")(jax.numpy.arange(8))
    batch = jax.pmap(lambda x: x, "data")(jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), batch))
    return Loop(jax.pmap(plain_step(loss_fn, pmean), "data", donate_argnums=0), state, batch)


def with_shard_map(loss_fn: Callable, params: Tree, batch: Tree, sync: Callable = pmean) -> Loop:
    plan = jd.data_parallel()
    step = jax.shard_map(
        plain_step(loss_fn, sync), mesh=plan.mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False
    )
    state = jax.device_put((params, ADAMW.init(params)), NamedSharding(plan.mesh, P()))
    return Loop(jax.jit(step, donate_argnums=0), state, plan.shard_batch(batch))


def with_jit(loss_fn: Callable, params: Tree, batch: Tree, plan: jd.Plan) -> Loop:
    """The plan's shardings, with all else left to the compiler."""
    hints = {"forward": lambda params: loss_fn(params, batch)}
    state = plan.shard(params, **hints), plan.shard_state(ADAMW.init(params), params, **hints)
    shardings = jax.tree.map(lambda x: x.sharding, state)
    step = jax.jit(plain_step(loss_fn), donate_argnums=0, out_shardings=(shardings, None))
    return Loop(step, state, plan.shard_batch(batch))


def with_jaxdist(loss_fn: Callable, params: Tree, batch: Tree, plan: jd.Plan) -> Loop:
    trainer = jd.distribute(loss_fn, optax.chain(jd.all_reduce(), ADAMW), plan)
    return Loop(trainer.step, trainer.init(params, batch=batch), plan.shard_batch(batch))


def data_parallel(name: str) -> None:
    job = models.LOSSES[name], *data.WORKLOADS[name]()
    loops = {
        "`shard_map`, a `pmean` per leaf": with_shard_map(*job),
        "`pmap`": with_pmap(*job),
        "`jit` with shardings": with_jit(*job, jd.data_parallel()),
        "jaxdist": with_jaxdist(*job, jd.data_parallel()),
        "no sync (the limit)": with_shard_map(*job, sync=lambda x: x),
    }
    times = alternate(loops, ROUNDS, STEPS)
    require_agreement({who: loop.loss for who, loop in list(loops.items())[:-1]}, 1e-2)
    reference = next(iter(times.values()))
    rows = [(who, spread(t), ratio(t, reference), f"{loops[who].first_step:.1f}") for who, t in times.items()]
    print_table(f"{name}, data parallel, jax {jax.__version__}", ["", "ms per step", "ratio", "first step, s"], rows)


def root_of_the_mean(params: Tree, batch: Tree) -> jax.Array:
    """Its examples meet, so the step takes the whole batch at once."""
    return jax.numpy.sqrt(models.gpt(params, batch))


def plans() -> None:
    rows = []
    for loss_fn, plan in (
        (models.gpt, jd.fully_sharded()),
        (models.gpt, jd.fully_sharded(shard="optimizer")),
        (models.gpt, jd.hybrid_parallel(data=2, model=4)),
        (models.gpt, jd.hybrid_parallel(data=2, fsdp=2, model=2)),
        (root_of_the_mean, jd.data_parallel()),
    ):
        job = loss_fn, *data.gpt()
        loops = {"jit": with_jit(*job, plan), "jaxdist": with_jaxdist(*job, plan)}
        theirs, ours = alternate(loops, ROUNDS, STEPS // 2).values()
        require_agreement({who: loop.loss for who, loop in loops.items()}, 1e-2)
        rows.append(
            (
                f"`{plan}`" + ", the whole batch" * (loss_fn is root_of_the_mean),
                spread(theirs),
                spread(ours),
                ratio(ours, theirs),
                " / ".join(f"{loop.first_step:.1f}" for loop in loops.values()),
            )
        )
    print_table(
        f"gpt, sharded, jax {jax.__version__}", ["", "`jit`, ms", "jaxdist, ms", "ratio", "first steps, s"], rows
    )


if __name__ == "__main__":
    jd.simulate_devices(8)
    parts = sys.argv[1:] or ["data", "plans"]
    for workload in ("mlp", "gpt") if "data" in parts else ():
        data_parallel(workload)
    if "plans" in parts:
        plans()
