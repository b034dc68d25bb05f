"""The plan's fifth axis, and which dim the trace takes for the tokens. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._analysis.jaxprs import trace_for_analysis
from jaxdist._analysis.token_dims import find_tokens
from tests.models import plan_of, synced

WEIGHTS = np.ones((8, 8), np.float32)


def test_only_a_plan_that_asks_for_it_has_the_axis():
    assert plan_of(fsdp=2, sequence=2, model=2).mesh.axis_names == ("data", "stage", "fsdp", "sequence", "model")
    assert plan_of(fsdp=2, sequence=1).mesh.axis_names == ("data", "stage", "fsdp", "model")
    plan = jd.hybrid_parallel(fsdp=2, sequence=-1, token_dim=2, devices=jax.devices()[:8])
    assert repr(plan) == "Plan(fsdp=2, sequence=4, token_dim=2)"
    assert plan.specs(WEIGHTS) == jax.P(None, "fsdp")


def test_it_splits_no_weights():
    with pytest.raises(ValueError, match="splits tokens, not weights"):
        plan_of(rules=[("", jax.P("sequence"))]).specs(WEIGHTS)


@pytest.mark.devices(8)
def test_the_config_has_it():
    config = jd.DistributedTrainingConfig(strategy="hybrid", mesh={"sequence": "4"}, token_dim="1")
    assert repr(config.build(lambda w, x: (x @ w).mean(), optax.sgd(1)).plan) == "Plan(data=2, sequence=4, token_dim=1)"
    with pytest.raises(ValueError, match="token_dim=1 acts on the sequence axis"):
        jd.DistributedTrainingConfig(token_dim=1)


def tokens_in(loss_fn, *shapes, named=None):
    batch = [np.ones(shape, np.float32) for shape in shapes]
    mesh = plan_of(sequence=2).mesh.abstract_mesh
    jaxpr = trace_for_analysis(lambda arrays: loss_fn(*arrays), [WEIGHTS, *batch], mesh, axis="data")
    return find_tokens(jaxpr, 1, range(1, 1 + len(batch)), "sequence", named)


def upsampled(x, groups):
    filters, layout = jnp.broadcast_to(x.mean(), (3, 8 // groups, 8)), ("NWC", "WIO", "NWC")
    return jax.lax.conv_general_dilated(x, filters, (1,), [(1, 2)], (2,), None, layout, groups)


def attend(x):
    heads = x.reshape(*x.shape[:-1], 2, 4)
    return jd.attention(heads, heads, heads)


@pytest.mark.parametrize(
    ("loss_fn", "shapes", "dims", "length"),
    [
        (lambda w, x, y: (x @ w).mean(1) - y, [(2, 8, 8), (2, 8)], [(0, 1)], 8),
        (lambda w, x: x.swapaxes(1, 2) @ w, [(2, 8, 20)], [(0, 2)], 20),
        (lambda w, x: w[x[:, :-1].astype(int)], [(1, 21)], [(0, 1)], 21),
        (lambda w, x, y: (x @ w).mean(1)[:, None] + y @ w, [(2, 6, 8), (2, 20, 8)], [(0, 1), (1, 1)], 20),
        (lambda w, x: attend(x @ w), [(2, 3, 20, 8)], [(0, 2)], 20),
        (lambda w, x: jax.vmap(attend)(x @ w), [(2, 20, 8)], [(0, 1)], 20),
        (lambda w, x: attend(x.reshape(2, 6, 8) @ w), [(2, 48)], [(0, 1)], 6),
    ],
    ids=["pooled", "features first", "shifted", "two sequences", "choices", "for one example", "patches"],
)
def test_the_trace_finds_the_tokens(loss_fn, shapes, dims, length):
    tokens = tokens_in(loss_fn, *shapes)
    assert (list(tokens.dims), tokens.length, tokens.gathers) == (dims, length, ())


@pytest.mark.parametrize(
    ("mix", "reason"),
    [
        (lambda x: jnp.cumsum(x, 1), "cumsum along the tokens"),
        (lambda x: jnp.sort(x, 1), "sort along the tokens"),
        (lambda x: jnp.fft.fft(x.swapaxes(1, 2)), "fft along the tokens"),
        (lambda x: x[:, np.arange(20) * 7 % 20] + x[:, np.array([3])], "gather along the tokens"),
        (lambda x: jax.image.resize(x, (2, 40, 8), "nearest"), "gather along the tokens"),
        (lambda x: jax.image.resize(x, (2, 40, 8), "linear"), "a matmul that mixes the tokens, as in resizing"),
        (lambda x: jnp.einsum("btd,t->bd", x, np.ones(20)) + upsampled(x, groups=1).sum(), None),
        (
            lambda x: upsampled(x, groups=2),
            "the filter's gradient of a transposed convolution with groups or a second stride",
        ),
        (lambda x: x.reshape(-1, 8), "a reshape that merges the tokens into an earlier dim"),
        (
            lambda x: jnp.cumsum(x, 2) + jnp.cumsum(x[..., 0], 1)[..., None] + jnp.roll(x, 1, 1) + x.max(1)[:, None],
            None,
        ),
    ],
)
def test_it_finds_where_all_the_tokens_are_needed(mix, reason):
    gathers = tokens_in(lambda w, x: mix(x @ w), (2, 20, 8)).gathers
    assert [gather.reason for gather in gathers] == [reason] * bool(reason)
    assert all(gather.source.startswith(f"{__file__}:") for gather in gathers)


def lower(shape, **options):
    trainer = jd.distribute(lambda w, x: jnp.tanh(x @ w).mean(), synced(optax.sgd(1)), plan_of(sequence=4, **options))
    return trainer.lower(trainer.init(jax.eval_shape(lambda: WEIGHTS)), np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 12, 12, 8), {}, r"several dims.*batch \(12, 12, 8\).*token_dim=1 or token_dim=2"),
        ((2, 8), {}, "not seen to have any.*token_dim=1"),
        ((2, 3, 8), {}, "needs at least 4 tokens, but an example has 3"),
        ((2, 12, 8), {"token_dim": 3}, "token_dim=3 is a dim of no array"),
        ((2, 12, 8), {"token_dim": 0}, "token_dim=0 must be an integer of at least 1"),
    ],
)
def test_what_the_trace_cannot_tell_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        lower(shape, **options)


def test_the_keyword_names_the_dim():
    assert '[{?}, {?}, {"sequence"}, {?}]' in lower((2, 12, 12, 8), token_dim=2).as_text()
