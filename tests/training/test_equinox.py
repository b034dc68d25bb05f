"""Models that have functions and settings among their leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close, mlp_batches, plan_of, synced

ADAMW = optax.adamw(0.01, weight_decay=0.5)


class Layer(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    scale: float = 0.5  # Neither the gradient nor weight decay may move it.

    def __call__(self, x):
        return x + self.scale * self.dropout(self.mlp(x))


def layer(seed):
    return Layer(eqx.nn.MLP(8, 8, 16, 1, jax.nn.gelu, key=jax.random.key(seed)), eqx.nn.Dropout(0.3, inference=True))


def model():
    return {"blocks": [layer(0), layer(1)]}


STAGED = jd.staged_loss(
    lambda model, batch: batch["x"],
    lambda layer, x: jax.vmap(layer)(x),
    lambda _, x, batch: ((x - batch["y"]) ** 2).mean(),
)


def plain(model, batch):
    first, second = model["blocks"]
    return ((jax.vmap(lambda x: second(first(x)))(batch["x"]) - batch["y"]) ** 2).mean()


def as_equinox_trains(model, batches):
    opt_state = ADAMW.init(eqx.filter(model, eqx.is_array))
    for batch in batches:
        updates, opt_state = ADAMW.update(
            eqx.filter_grad(plain)(model, batch), opt_state, eqx.filter(model, eqx.is_array)
        )
        model = eqx.apply_updates(model, updates)
    return model


def assert_same_model(actual, expected):
    (arrays, rest), (expected_arrays, expected_rest) = (eqx.partition(x, eqx.is_array) for x in (actual, expected))
    assert_close(arrays, expected_arrays)
    assert eqx.tree_equal(rest, expected_rest)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("loss_fn", "options", "params"),
    [(plain, {"data": 2, "fsdp": 2, "model": 2}, model), (STAGED, {"data": 2, "stage": 2}, None), (STAGED, {}, None)],
)
def test_a_module_trains_as_it_does_in_equinox(loss_fn, options, params):
    trainer, batches = jd.distribute(loss_fn, synced(ADAMW), plan_of(**options)), mlp_batches(2)
    state = trainer.init(params or model())
    for batch in batches:
        state, _ = trainer.step(state, batch)
    assert_same_model(trainer.params(state), as_equinox_trains(model(), batches))


@pytest.mark.exhaustive
def test_the_other_tools_take_a_module(tmp_path):
    def loss_fn(model, x, frozen):
        return ((jax.vmap(model)(x) - jax.vmap(frozen)(x)) ** 2).mean()

    trainer, x = jd.distribute(loss_fn, synced(ADAMW), plan_of(data=2)), mlp_batches(1)[0]["x"]
    jd.verify(trainer, layer(0), x, frozen=layer(1))
    state, _ = trainer.step(trainer.init(layer(0), frozen=layer(1)), x)
    trained = trainer.params(state)
    assert_close(trainer.predict(lambda model, x: jax.vmap(model)(x), state, x), jax.vmap(trained)(x))
    with jd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(state)
        assert_same_model(trainer.params(checkpointer.restore(trainer.init(layer(2), frozen=layer(1)))), trained)
        assert_same_model(checkpointer.restore_params(layer(2)), trained)


def test_a_function_may_stand_in_a_plain_tree_but_text_may_not():
    trainer = jd.distribute(lambda p, x: p["activation"](p["w"] * x), synced(optax.sgd(1.0)), plan_of())
    state, _ = trainer.step(trainer.init({"activation": jnp.square, "w": 1.0}), np.ones(1))
    assert trainer.params(state) == {"activation": jnp.square, "w": -1}
    with pytest.raises(TypeError, match="must be an array"):
        trainer.init({"name": "mine", "w": 1.0})


def test_masks_and_plans_see_what_equinox_would_filter():
    module, x = layer(0), np.ones((4, 8), np.float32)
    arrays = eqx.filter(module, eqx.is_array)
    halve_matrices = optax.adamw(0.5, weight_decay=1.0, mask=jax.tree.map(lambda x: x.ndim > 1, arrays))
    trainer = jd.distribute(lambda model, x: 0 * jax.vmap(model)(x).mean(), synced(halve_matrices), plan_of(fsdp=2))
    trained = eqx.filter(trainer.params(trainer.step(trainer.init(module), x)[0]), eqx.is_array)
    assert_close(trained, jax.tree.map(lambda x: x / 2 if x.ndim > 1 else x, arrays))

    sharded = plan_of(model=2).shard(module, forward=lambda model: model(x[0]))
    assert_same_model(sharded, module)
    assert sharded.mlp.layers[0].weight.sharding.spec[0] == "model"
