"""Each model equals one device under each plan, or is refused. The table in docs/models.md says the same."""

import functools
import warnings

import diffrax
import jax
import numpy as np
import pytest

import jaxdist as jd
from tests.execution.test_exact import TX, assert_exact
from tests.losses import BATCH, W
from tests.models import plan_of
from tests.test_docs import BLOCKS
from tests.zoo.animals import ANIMALS

PLANS = {
    "data": {"data": 2},
    "fsdp": {"fsdp": 2},
    "model": {"model": 4},
    "sequence": {"sequence": 2},
    "stage": {"stage": 2},
}
REFUSED = {
    ("resnet", "sequence"): "Give the plan token_dim=2 or token_dim=3",
    ("resnet", "stage"): "its examples meet at .*normalization.py",
    ("unet", "stage"): "cannot be cut into stages",
}
WARNED = {
    ("bart", "stage"): "Only params/model/decoder",
    ("unet", "sequence"): "The sequence is gathered",
    ("mixtral", "sequence"): "The sequence is gathered",
}


@functools.cache
def on_one_device(name):
    loss_fn, params, batch, variables = ANIMALS[name]()

    def run(params):
        out = loss_fn(params, batch) if variables is None else loss_fn(params, batch, variables)
        return (out, None) if variables is None else (out.value, out.variables)

    return jax.jit(jax.value_and_grad(run, has_aux=True))(params)


def step(name, plan):
    loss_fn, params, batch, variables = ANIMALS[name]()
    trainer = jd.distribute(loss_fn, TX, plan_of(**PLANS[plan]))
    return trainer, *trainer.step(trainer.init(params, variables=variables, batch=batch), batch)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", ANIMALS)
def test_it_equals_one_device(name, plan):
    if (name, plan) in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name, plan]):
            step(name, plan)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer, state, metrics = step(name, plan)
    ours = [str(x.message) for x in caught if x.category is UserWarning and "weights move" not in str(x.message)]
    assert bool(ours) == ((name, plan) in WARNED) and all(text.startswith(WARNED[name, plan]) for text in ours), ours

    ((loss, variables), grads), params = on_one_device(name), ANIMALS[name]().params
    np.testing.assert_allclose(metrics["loss"], loss, 1e-5)
    largest = max(abs(x).max() for x in jax.tree.leaves(grads))
    for old, new, grad in zip(*map(jax.tree.leaves, (params, trainer.params(state, host=True), grads)), strict=True):
        np.testing.assert_allclose(old - new, grad, atol=1e-4 * largest)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), trainer.variables(state), variables)

    execution = next(iter(trainer._programs._steps.values())).step.execution
    made = execution.trace
    assert {x.how for x in made.fusions} == (set() if name == "resnet" else {"kernel"}) and not made.unfused_attention
    if plan == "stage":
        assert execution.runner.depth == (2 if name == "bart" else 4)
    if plan in ("fsdp", "model", "stage") and name not in ("resnet", "unet"):
        held = sum(x.addressable_shards[0].data.size for x in jax.tree.leaves(state.params))
        assert held < 0.55 * sum(x.size for x in jax.tree.leaves(params))


def test_the_recipes_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCKS["models.md"]), "models.md", "exec"), {})
    assert (tmp_path / "tuned" / "model.safetensors").exists()


@pytest.mark.parametrize("sizes", [{"data": 2}, {"data": 2, "fsdp": 2}], ids=str)
def test_an_adaptive_solver_for_each_example_can_be_accumulated(sizes):
    def loss_fn(w, x):
        def solve(start):
            term, controller = diffrax.ODETerm(lambda t, y, w: jax.nn.tanh(y @ w)), diffrax.PIDController(1e-3, 1e-3)
            options = {"args": w, "stepsize_controller": controller, "max_steps": 32}
            return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, start, **options).ys[-1]

        return (jax.vmap(solve)(x @ w) ** 2).mean()

    trainer = jd.distribute(loss_fn, TX, plan_of(**sizes), accumulate=2)
    assert_exact(trainer, W / 4, BATCH["x"][:7, 0], tolerance=1e-4)
