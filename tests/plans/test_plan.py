"""Meshes and specs, without the trainer."""

import dataclasses
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import jaxdist as jd
from jaxdist._common.trees import named_leaves
from jaxdist._plans import batches
from tests.models import (
    assert_close,
    assert_matches_one_device,
    mlp,
    mlp_batches,
    mlp_params,
    on_8_devices,
    one_device,
    plan_of,
    synced,
    token_batches,
    transformer,
    transformer_params,
)


def zeros(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("make_plan", "sizes"),
    [
        (jd.data_parallel, (8, 1, 1, 1)),
        (jd.pipeline_parallel, (1, 8, 1, 1)),
        (lambda: jd.fully_sharded(devices=jax.devices()[:4]), (1, 1, 4, 1)),
        (jd.model_parallel, (1, 1, 1, 8)),
        (lambda: jd.hybrid_parallel(model=2), (4, 1, 1, 2)),
        (lambda: jd.hybrid_parallel(fsdp=-1, model=2), (1, 1, 4, 2)),
        (lambda: jd.hybrid_parallel(data=2, stage=-1), (2, 4, 1, 1)),
    ],
)
@pytest.mark.devices(8)
def test_sizes(make_plan, sizes):
    plan = make_plan()
    assert tuple(plan.mesh.shape.items()) == tuple(zip(("data", "stage", "fsdp", "model"), sizes, strict=True))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.mesh = None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        on_8_devices({"data": 3, "model": 2}, "mesh data=3 x model=2 needs 6 devices, but 8 are visible"),
        ({"model": 3}, "model=3 needs a multiple of 3 devices"),
        ({"data": -1, "fsdp": -1}, "data and fsdp are both -1"),
        ({"model": 0}, "model=0"),
        ({"model": 2.0}, "model=2.0"),
        ({"shard": "params"}, "'all', 'optimizer'"),
        ({"schedule": "dualpipe"}, "'1f1b', 'gpipe', 'interleaved'"),
        ({"microbatches": 0}, "microbatches=0"),
        ({"chunks": 2}, "needs schedule='interleaved'"),
        ({"devices": []}, r"devices=\[\]"),
        ({"devices": jax.devices()[:1] * 2}, "twice"),
        ({"rules": [("*", P())]}, "regex"),
        ({"rules": ("kernel", P())}, "a regex and a spec"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.hybrid_parallel(**options)


def test_fsdp_takes_the_largest_dim_that_divides():
    specs = plan_of(fsdp=4).specs(zeros(tall=(16, 4), odd=(17, 8), none=(3, 5), scalar=()))
    assert specs == {"tall": P("fsdp", None), "odd": P(None, "fsdp"), "none": P(), "scalar": P()}


def test_the_first_rule_wins_and_fsdp_takes_what_is_free():
    plan = plan_of(fsdp=2, model=2, rules=[("out/w", P("model", None)), ("w$", P(None, "model"))])
    specs = plan.specs({"in": zeros(w=(4, 16)), "out": zeros(w=(16, 4))})
    assert specs == {"in": {"w": P("fsdp", "model")}, "out": {"w": P("model", "fsdp")}}


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        (P("tensor"), "no axis 'tensor'"),
        (P("data"), "'fsdp' instead"),
        (P(None, None, "model"), "3 entries for 2 dims"),
        (P("model"), "6 does not divide by model=4"),
    ],
)
def test_a_bad_rule_names_the_leaf_its_shape_and_the_rule(spec, problem):
    with pytest.raises(ValueError, match=rf"layer/w has shape \(6, 8\), and its rule 'w\$'.*{problem}"):
        plan_of(model=4, rules=[("w$", spec)]).specs({"layer": zeros(w=(6, 8))})


def test_warnings():
    with pytest.warns(UserWarning, match="'kernal'.*matches no leaf.*'kernel'"):
        plan_of(model=4, rules=[("kernal", P("model"))]).specs(zeros(kernel=(8, 8)))
    with pytest.warns(UserWarning, match=r"table of shape \(1001, 1001\) stays whole under fsdp=4"):
        plan_of(fsdp=4).specs(zeros(table=(1001, 1001)))


@pytest.mark.parametrize("with_loss", [False, True])
def test_flax_layers_split_by_column_then_row(with_loss):
    forward = (lambda params: transformer(params, token_batches(1)[0])) if with_loss else None
    specs = plan_of(model=4).specs(transformer_params(), forward=forward)
    split = {
        name.removeprefix("blocks/").removeprefix("MultiHeadDotProductAttention_0/"): tuple(s).index("model")
        for name, s in named_leaves(specs)
        if s != P()
    }
    heads = {
        f"{name}/{leaf}": dim for name in ("query", "key", "value") for leaf, dim in {"kernel": 2, "bias": 1}.items()
    }
    dense = {"Dense_1/kernel": 2, "Dense_1/bias": 1, "Dense_0/kernel": 1}  # the outer layer is made first
    assert split == heads | dense | {"out/kernel": 1, "embed/embedding": 0}


def test_a_llama_is_split_by_its_names():
    def dense(**shapes):
        return {f"{name}_proj": zeros(kernel=shape) for name, shape in shapes.items()}

    layer = {
        "attention": dense(q=(16, 16), k=(16, 8), v=(16, 8), o=(16, 16)),
        "mlp": dense(gate=(16, 32), up=(16, 32), down=(32, 16)),
    }
    specs = plan_of(model=2).specs(layer)
    rows = {name.split("/")[1] for name, spec in named_leaves(specs) if spec == P("model", None)}
    columns = {name.split("/")[1] for name, spec in named_leaves(specs) if spec == P(None, "model")}
    assert (rows, columns) == ({"o_proj", "down_proj"}, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"})


def annotated(kind):
    """Parameters of a dense layer whose kernel is split by row, a loss, and the plan's options."""
    init, options = nn.initializers.normal(), {}
    if kind.startswith("nnx"):
        names, rules = (
            (("rows", None), {"sharding_rules": (("rows", "model"),)}) if "logical" in kind else (("model", None), {})
        )

        def make():
            return nnx.Linear(8, 8, kernel_init=nnx.with_metadata(init, out_sharding=names, **rules), rngs=nnx.Rngs(0))

        with nnx.use_eager_sharding(False):
            graphdef, _ = nnx.split(make())
        return lambda: nnx.state(make()), lambda p, b: (nnx.merge(graphdef, p)(b["x"]) ** 2).mean(), options
    if kind == "linen":
        dense = nn.Dense(8, kernel_init=nn.with_partitioning(init, ("model", None)))
    else:
        dense = nn.Dense(8, kernel_init=nn.with_logical_partitioning(init, ("embed", "mlp")))
        options = {"logical_rules": [("embed", "model"), ("mlp", "model")]} if kind == "logical" else {}
    return (
        lambda: dense.init(jax.random.key(0), jnp.ones(8))["params"],
        lambda p, b: (dense.apply({"params": p}, b["x"]) ** 2).mean(),
        options,
    )


@pytest.mark.parametrize("kind", ["linen", "logical", "logical in context", "nnx", "nnx logical"])
def test_flax_annotations_place_weights_and_moments_even_per_replica(kind):
    make, loss_fn, options = annotated(kind)
    tx = optax.chain(optax.sgd(0.1, 0.9), jd.average_parameters())
    trainer = jd.distribute(loss_fn, tx, plan_of(data=2, model=4, **options))
    with nn.logical_axis_rules([("embed", "model")] if "context" in kind else []):
        state = trainer.init(make)
    expected, _ = one_device(loss_fn, optax.sgd(0.1, 0.9), jax.device_get(state.params), mlp_batches(1))
    state, _ = trainer.step(state, mlp_batches(1)[0])
    specs = {name: x.sharding.spec for name, x in named_leaves(state)}
    assert (specs["params/kernel"], specs["opt_state/0/0/trace/kernel"]) == (P("model", None), P("data", "model", None))
    assert_close(trainer.params(state), expected)


def test_an_annotated_model_also_trains_data_parallel():
    make, loss_fn, _ = annotated("linen")
    assert_matches_one_device(jd.distribute(loss_fn, synced(optax.sgd(0.1))), optax.sgd(0.1), make(), mlp_batches(1))


def test_a_plan_serves_a_jit_step_of_ones_own():
    plan, optimizer = plan_of(data=2, fsdp=2, model=2, rules=[("w1", P(None, "model"))]), optax.adafactor(0.1, 8)
    params = plan.shard(mlp_params())
    state = plan.shard_state(optimizer.init(params), params)

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(lambda p: mlp(p, batch).mean())(params), state, params)
        return optax.apply_updates(params, updates), state

    assert params["w1"].addressable_shards[0].data.shape == (4, 8)
    assert state[0].v_row["w1"].sharding.spec == P("fsdp")
    for batch in map(plan.shard_batch, mlp_batches()):
        assert batch["x"].addressable_shards[0].data.shape == (4, 8)
        params, state = step(params, state, batch)
    assert_close(params, one_device(mlp, optimizer, mlp_params(), mlp_batches())[0])
    with pytest.raises(ValueError, match="6 examples does not divide by data=2 x fsdp=2"):
        plan.shard_batch(np.ones(6))


def test_processes_that_share_a_replica_read_the_same_data(monkeypatch):
    sizes = {"data": 2, "stage": 1, "fsdp": 1, "model": 2}
    devices = np.array([types.SimpleNamespace(process_index=i) for i in range(4)]).reshape(*sizes.values())
    mesh = types.SimpleNamespace(devices=devices, shape=sizes, axis_names=tuple(sizes))
    for process, index in enumerate([0, 0, 1, 1]):
        monkeypatch.setattr(jax, "process_index", lambda process=process: process)
        assert batches.data_shard(mesh) == (index, 2)
