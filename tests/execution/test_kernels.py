"""Kernels in a loss: `shard_map`, `custom_partitioning` and Pallas, held to plain `jit` or to plain arithmetic."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P, lax

import jaxdist as jd
from tests.execution.kernels import (
    PARAMS,
    attention,
    batch_of,
    model_with,
    pallas_square,
    partitioned_square,
    with_derivative,
)
from tests.models import assert_close, assert_matches_one_device, plan_of, synced, train

SGD = optax.sgd(0.1)
HYBRID = {"data": 2, "fsdp": 2, "model": 2}
HEADS = P(("data", "fsdp"), None, "model")
PLAIN = model_with(attention)


def matches(loss_fn, plan, *, reference=PLAIN, params=PARAMS, rows=16, **options):
    trainer = jd.distribute(loss_fn, synced(SGD), plan, **options)
    return trainer, assert_matches_one_device(trainer, SGD, params, [batch_of(rows)], loss_fn=reference)


def mapped(fn, spec, **keywords):
    return jax.shard_map(fn, in_specs=spec, out_specs=spec, **keywords)


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize(
    ("options", "spec", "keywords"),
    [
        pytest.param(HYBRID, HEADS, {"mesh": True}, marks=pytest.mark.optimized),
        (HYBRID, HEADS, {"check_vma": False}),
        (HYBRID, P("fsdp", None, "model"), {"mesh": True, "check_vma": False}),
        (HYBRID, P(None, None, "model"), {"axis_names": ["model"]}),
        (HYBRID, P("data", None, "model"), {"axis_names": ["data", "model"]}),
        ({"data": 4}, HEADS, {"mesh": True}),
        ({"fsdp": 2, "model": 2}, HEADS, {"mesh": True}),
        ({"data": 2, "stage": 2, "model": 2, "microbatches": 2}, HEADS, {"mesh": True}),
        ({"data": 2, "stage": 2, "model": 2, "microbatches": 2}, P(None, None, "model"), {"axis_names": ["model"]}),
        ({"data": 2, "stage": 2, "fsdp": 2, "microbatches": 2}, P("fsdp"), {"check_vma": False}),
    ],
    ids=str,
)
def test_a_shard_map_under_every_plan(options, spec, keywords):
    plan = plan_of(**options)
    given = {"mesh": plan.mesh if "mesh" in keywords else None, "axis_names": set(keywords.get("axis_names", ()))}
    loss_fn = model_with(mapped(attention, spec, **keywords | given))
    trainer, state = matches(loss_fn, plan)
    assert_close(trainer.evaluate(state, batch_of())["loss"], jax.jit(PLAIN)(jax.device_get(state.params), batch_of()))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("options", [HYBRID, {"data": 2, "stage": 2, "model": 2, "microbatches": 2}], ids=str)
def test_a_checked_shard_map_with_a_vmap_in_it(options):
    kernel = mapped(lambda h: jax.nn.dot_product_attention(h, h, h, scale=1.0), P("fsdp", None, "model"))
    matches(model_with(kernel), plan_of(**options))


@pytest.mark.parametrize("check_vma", [True, False])
def test_specs_that_name_data_cost_no_more_than_those_that_leave_it_out(check_vma):
    def report(spec):
        trainer = jd.distribute(
            model_with(mapped(attention, spec, check_vma=check_vma)), synced(SGD), plan_of(**HYBRID)
        )
        return trainer.report(trainer.init(PARAMS, batch=batch_of(64)), batch_of(64))

    with_data, without = report(HEADS), report(P("fsdp", None, "model"))
    assert with_data.bytes_per_step <= 1.01 * without.bytes_per_step
    assert with_data.memory["temporaries"] <= 1.1 * without.memory["temporaries"]
    assert [with_data.leaves[f"params/blocks/{name}"].reason for name in ("in", "out")] == ["column", "row"]


def ring_attention(h, axes):
    """Each device has some of the tokens, and passes its keys round."""
    size = lax.axis_size(axes)
    positions = lax.axis_index(axes) * h.shape[1] + jnp.arange(h.shape[1])

    ring = [(i, (i + 1) % size) for i in range(size)]

    def visit(carry, _):
        keys, at, total, norm = carry
        weights = jnp.exp(jnp.einsum("bqhd,bkhd->bqhk", h, keys)) * (at <= positions[:, None])[:, None]
        total += jnp.einsum("bqhk,bkhd->bqhd", weights, keys)
        return (*lax.ppermute((keys, at), axes, ring), total, norm + weights.sum(-1)), None

    (_, _, total, norm), _ = lax.scan(visit, (h, positions, 0 * h, 0 * h[..., 0]), length=size)
    return total / norm[..., None]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(("options", "axes"), [(HYBRID, "model"), ({"data": 2, "fsdp": 2}, "data")], ids=str)
def test_ring_attention(options, axes):
    causal = model_with(lambda h: jax.nn.dot_product_attention(h, h, h, scale=1.0, is_causal=True))
    spec = P(("data", "fsdp") if axes == "model" else "fsdp", axes)
    matches(
        model_with(mapped(functools.partial(ring_attention, axes=axes), spec)), plan_of(**options), reference=causal
    )


def test_shards_along_data_and_fsdp_keep_their_numbers():
    def numbered(h):
        return h * (1 + lax.axis_index("data") + 10 * lax.axis_index("fsdp")) / 10

    reference = model_with(lambda h: h * jnp.array([1, 11, 2, 12])[:, None, None] / 10)
    matches(model_with(mapped(numbered, P(None, ("data", "fsdp")))), plan_of(data=2, fsdp=2), reference=reference)


ROWS = ("data", "fsdp")


def gathered_weights(w, x):
    return x @ lax.all_gather(w, ROWS, tiled=True)


def scattered_product(w, x):
    return lax.psum_scatter(x @ w, ROWS, scatter_dimension=2, tiled=True)


def passed_round(w, x):
    """Each device has a part of the features, and adds up the products of all parts as they come by."""
    size = lax.axis_size(ROWS)
    whole = lax.all_gather(w, ROWS)
    total = 0
    for hop in range(size):
        total += x @ whole[(lax.axis_index(ROWS) - hop) % size]
        x = lax.ppermute(x, ROWS, [(i, (i + 1) % size) for i in range(size)])
    return lax.pmean(total, ROWS)


@pytest.mark.parametrize(
    ("body", "x_spec", "out_spec", "options"),
    [
        (gathered_weights, P(ROWS), P(ROWS), {"data": 2}),
        (gathered_weights, P(ROWS), P(ROWS), HYBRID),
        (scattered_product, P(None, None, ROWS), P(None, None, ROWS), HYBRID),
        (passed_round, P(None, None, ROWS), P(), HYBRID),
    ],
)
def test_collectives_over_data_and_fsdp_at_once(body, x_spec, out_spec, options):
    product = jax.shard_map(body, in_specs=(P(ROWS), x_spec), out_specs=out_spec)
    ours, plain = (lambda w, x, fn=fn: (fn(w, x) ** 2).mean() for fn in (product, lambda w, x: x @ w))
    matches(ours, plan_of(**options), reference=plain, params=PARAMS["blocks"]["in"][0])


@pytest.mark.parametrize("options", [{"data": 2}, {"fsdp": 2}], ids=str)
def test_a_sum_over_an_axis_of_size_1(options):
    matches(
        model_with(
            jax.shard_map(
                lambda h: lax.psum(attention(h), "model"),
                in_specs=P(None, None, "model"),
                out_specs=P(),
                axis_names={"model"},
            )
        ),
        plan_of(**options),
    )


@pytest.mark.exhaustive
def test_verify_and_auto_plan_of_a_shard_map_on_the_plans_mesh():
    plan = plan_of(data=2, model=2)
    loss_fn = model_with(mapped(attention, HEADS, mesh=plan.mesh))
    assert jd.verify(jd.distribute(loss_fn, synced(SGD), plan), PARAMS, batch_of()).notes == ()
    jd.verify(jd.distribute(lambda p, x: len(x) * loss_fn(p, x), synced(SGD), plan), PARAMS, batch_of())
    with pytest.raises(ValueError, match="Leave mesh= out"):
        jd.auto_plan(loss_fn, synced(SGD), PARAMS, batch_of())


def whole_loss(params, x, **keywords):
    """Weights, sums over `model` and the mean over the batch, all within the `shard_map`."""

    def body(layers, x):
        y = x + lax.psum(jnp.tanh(x @ layers["in"][0]) @ layers["out"][0], "model")
        return lax.pmean((y**2).mean(), ("data", "fsdp"))

    specs = {"in": P(None, None, "model"), "out": P(None, "model")}, P(("data", "fsdp"))
    return jax.shard_map(body, in_specs=specs, out_specs=P(), **keywords)(params["blocks"], x)


def plain_whole_loss(params, x):
    return ((x + jnp.tanh(x @ params["blocks"]["in"][0]) @ params["blocks"]["out"][0]) ** 2).mean()


@pytest.mark.parametrize("check_vma", [True, False])
def test_weights_and_collectives_in_a_shard_map(check_vma):
    loss_fn = functools.partial(whole_loss, check_vma=check_vma)
    matches(loss_fn, plan_of(**HYBRID), reference=plain_whole_loss, accumulate=2)


@pytest.mark.parametrize("compress", [None, jd.compression.bfloat16()], ids=["exact", "compressed"])
def test_replicas_that_differ_keep_their_own_weights_and_send_nothing_between_rounds(compress):
    tx = optax.chain(SGD, jd.average_parameters(jd.averaging.diloco(), every=2, compress=compress))
    ours, plain = jd.distribute(whole_loss, tx, plan_of(**HYBRID)), jd.distribute(plain_whole_loss, tx, plan_of(data=2))
    state, expected = (train(trainer, PARAMS, [batch_of()] * 3)[0] for trainer in (ours, plain))
    assert_close(state.params, expected.params, 1e-3 if compress else 1e-5)
    every_step = [c for c in ours.report(state, batch_of()).collectives if "data" in c.axes and c.period == 1]
    assert sum(collective.bytes for collective in every_step) <= 8  # the loss and its weight


def test_rows_that_a_shard_map_cannot_split_are_padded():
    plan = plan_of(data=4, fsdp=2)
    loss_fn = model_with(mapped(attention, HEADS, mesh=plan.mesh))
    trainer, state = matches(loss_fn, plan, accumulate=2)
    assert trainer.evaluate(state, batch_of(8))["weight"] == 8
    per_example = dataclasses.replace(loss_fn, last=lambda params, h, x: (h**2).mean((1, 2)))
    matches(per_example, plan, rows=13)


def test_a_shard_map_that_only_the_backward_pass_has():
    @jax.custom_vjp
    def kernel(h):
        return attention(h)

    backward = mapped(lambda h, g: jax.vjp(attention, h)[1](g)[0], HEADS)
    kernel.defvjp(lambda h: (attention(h), h), lambda h, g: (backward(h, g),))
    matches(model_with(kernel), plan_of(data=2))


def on_one_device(h):
    h = lax.with_sharding_constraint(h, jax.sharding.make_single_device_sharding(jax.devices()[0]))
    return jax.device_put(attention(h), jax.devices()[0])


@pytest.mark.parametrize("options", [{"data": 2}, {"fsdp": 2}, HYBRID], ids=str)
def test_placements_on_one_device_are_dropped(options):
    matches(model_with(on_one_device), plan_of(**options))


def test_a_constraint_to_one_device_is_named_under_stages():
    with pytest.raises(ValueError, match=r"constraint at .*on_one_device.*SingleDeviceSharding.*PartitionSpec"):
        matches(model_with(on_one_device), plan_of(stage=2))


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("square", "options"),
    [
        (partitioned_square(), {"data": 2}),
        (partitioned_square(), {"fsdp": 2, "model": 2}),
        (partitioned_square(), HYBRID),
        (pallas_square, {"data": 2, "stage": 2}),
        (pallas_square, HYBRID),
        (mapped(pallas_square, HEADS, check_vma=False), HYBRID),
    ],
    ids=["partitioned-data", "partitioned-sharded", "partitioned-hybrid", "pallas-stages", "pallas", "pallas-mapped"],
)
def test_other_kernels(square, options):
    matches(
        with_derivative(square),
        plan_of(**options),
        reference=with_derivative(jnp.square),
        independent_microbatches=True,
    )
    if "stage" not in options:
        matches(with_derivative(square), plan_of(**options), reference=with_derivative(jnp.square))


def test_under_stages_a_kernel_must_be_readable():
    matches(with_derivative(partitioned_square()), plan_of(stage=2, model=2), reference=with_derivative(jnp.square))
    with pytest.raises(ValueError, match=r"stage=2.*kernels.py.*independent_microbatches=True"):
        matches(with_derivative(pallas_square), plan_of(stage=2))


def test_a_bare_pallas_kernel_lowers_for_a_tpu_with_a_warning():
    loss_fn = with_derivative(functools.partial(pallas_square, interpret=False))
    trainer = jd.distribute(loss_fn, synced(SGD), plan_of(**HYBRID))
    with pytest.warns(UserWarning, match=r"Pallas kernel at .*kernels\.py.*jax\.shard_map"):
        traced = jax.jit(trainer.step).trace(trainer.init(PARAMS), batch_of())
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
