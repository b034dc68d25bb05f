"""A transposed convolution along the tokens keeps them sharded, in its filter's gradient too."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxdist as jd
from jaxdist._passes.rewrite import rewrite
from jaxdist._passes.transposed_convolutions import crop_afterwards, swap_filter_gradients
from tests.models import assert_close, assert_matches_one_device, plan_of, random_like, synced

SGD = optax.sgd(0.5)
# By name: the filter's extent, the stride, the padding and the filter's dilation.
LAYERS = {
    "as in a U-Net": (2, 2, "SAME", 1),
    "overlapping": (4, 2, "SAME", 1),
    "valid": (3, 2, "VALID", 1),
    "with gaps": (2, 3, "SAME", 1),
    "dilated": (3, 2, "SAME", 2),
    "padded": (2, 2, ((4, 5), (0, 3)), 1),
    "cropped": (3, 4, ((-1, 3), (2, -2)), 1),
}


def case(name, tokens):
    extent, stride, padding, dilation = LAYERS[name]

    def loss_fn(params, x):
        y = lax.conv_transpose(jnp.tanh(x @ params["mix"]), params["up"], (stride, 2), padding, (dilation, 1))
        return jnp.sin(y + jnp.arange(y.shape[1])[:, None, None]).mean()

    params = {"mix": np.empty((4, 4)), "up": np.empty((extent, 3, 4, 6))}
    return loss_fn, *random_like((params, np.empty((4, tokens, 5, 4))), scale=0.5)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", LAYERS)
def test_the_rewrites_change_no_number(name):
    loss_fn, params, x = case(name, 7)
    jaxpr = jax.make_jaxpr(jax.grad(loss_fn))(params, x)
    assert sum(swap_filter_gradients(eqn) is not None for eqn in jaxpr.eqns) == 1
    swapped = jax.jit(jax.extend.core.jaxpr_as_fun(rewrite(jaxpr, [swap_filter_gradients, crop_afterwards])))
    assert_close(swapped(*jax.tree.leaves((params, x))), jax.tree.leaves(jax.jit(jax.grad(loss_fn))(params, x)))


@pytest.mark.optimized
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="A workaround gathers every filter's gradient there.")
def test_nothing_is_gathered():
    loss_fn, params, x = case("as in a U-Net", 32)
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(sequence=4, token_dim=1))
    report = trainer.report(trainer.init(params, batch=x), x)
    assert not report.gathers and {c.kind for c in report.collectives} <= {"all-reduce", "collective-permute"}


@pytest.mark.optimized
@pytest.mark.exhaustive
@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("tokens", [4, 9, 16, 19])
@pytest.mark.parametrize("sizes", [{"sequence": 4}, {"data": 2, "fsdp": 2, "sequence": 2}], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_it_trains_as_on_one_device(name, sizes, tokens):
    loss_fn, params, x = case(name, tokens)
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**sizes, token_dim=1))
    assert_matches_one_device(trainer, SGD, params, [x])
