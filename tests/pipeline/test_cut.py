"""Where an ordinary loss is cut, and that its parts, called in turn on one device, compute what it does."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdist as jd
from jaxdist._analysis.jaxprs import equations
from jaxdist._analysis.trace import LossInputs, Trace, TraceContext
from jaxdist._common.signatures import hide_statics
from jaxdist._common.trees import row, shapes_of
from jaxdist._execution.group_loss import Group, GroupLoss
from jaxdist._execution.runner import Model
from jaxdist._pipeline.choices import costs_of
from jaxdist._pipeline.partitioned_loss import BoundLoss, PartitionedLoss
from tests.models import assert_close
from tests.pipeline import layered
from tests.pipeline.layered import (
    DEPTH,
    TOKENS,
    WIDTH,
    Case,
    embed,
    head,
    layer,
    listed,
    listed_params,
    looping,
    scanned,
    stacked_params,
    weights,
)

BATCH = layered.batch_of(2)
X = 2, TOKENS, WIDTH


def cut_loss(case):
    key, mesh = jax.eval_shape(jax.random.key, 0), jd.data_parallel(devices=jax.devices()[:1]).mesh.abstract_mesh
    model = shapes_of(hide_statics((case.params, case.frozen, case.variables)))
    inputs = LossInputs(*model, Group(key), shapes_of(BATCH), case.context)
    return PartitionedLoss(
        Trace(GroupLoss(case.loss_fn), inputs, TraceContext(mesh, "data", None, contextlib.nullcontext))
    )


def bind(loss, case, params):
    trees = {"params": params, "variables": case.variables, "frozen": case.frozen}
    model = Model(*(loss.split(tree, field) for field, tree in trees.items()))
    return BoundLoss(loss, model, case.context)


def assert_parts_match(case):
    """Compares the results and the gradients under one key, and returns the cut. The cases share their operations."""
    loss, key = cut_loss(case), Group(jax.random.key(1))

    def in_parts(params):
        bound = bind(loss, case, params)
        x = bound.first(BATCH, key)
        for index in range(loss.depth):
            x = bound.block(row(bound.model.layers, index), index, x, key)
        return bound.last(x, BATCH, key)

    def whole(params):
        return loss.trace.fn(LossInputs(params, case.frozen, case.variables, key, BATCH, case.context)).results

    def gradients_and_results(fn):
        def mean(params):
            results = fn(params)
            return results["loss"].mean(), results

        return jax.grad(mean, has_aux=True)(jax.tree.map(jnp.asarray, hide_statics(case.params)))

    assert_close(gradients_and_results(in_parts), gradients_and_results(whole))
    return loss.partition


def travelling(cut):
    return sorted(activation.from_first.aval.shape for activation in cut.activations)


def over(step):
    """A loss whose layers are `step(params, x)` as a whole."""
    return lambda params, batch: head(params, step(params["blocks"], embed(params, batch)), batch)


def indexed(blocks, x):
    for index in range(DEPTH):
        x = layer(jax.tree.map(lambda w, index=index: w[index], blocks), x)
    return x


def in_fori_loop(blocks, x):
    return lax.fori_loop(0, DEPTH, lambda i, x: layer(jax.tree.map(lambda w: w[i], blocks), x) / (1 + i), x)


def in_reverse(blocks, x):
    return lax.scan(lambda x, own: (layer(own, x), None), x, blocks, reverse=True)[0]


def two_back(blocks, x):
    before = x
    for own in blocks:
        x, before = layer(own, x) + before, x
    return x


def stacked_inside(params, batch):
    return scanned(params | {"blocks": jax.tree.map(lambda *rows: jnp.stack(rows), *params["blocks"])}, batch)


def with_penalty(params, batch):
    return scanned(params, batch) + (params["blocks"]["up"] ** 2).sum()


def with_teacher(params, batch, frozen):
    return listed(params, batch) * listed(frozen, batch)


def with_shared_weight(params, batch):
    return looping(lambda index, own, x: layer(own, x * params["scale"]))(params, batch)


def with_roots_between(blocks, x):
    """The last layer takes no root, and its result is negative."""
    for index, own in enumerate(blocks):
        x = layer(own, x) + (20.0 if index < DEPTH - 1 else -20.0)
        x = jnp.sqrt(x) if index < DEPTH - 1 else x
    return x


def with_unused_penalty(params, batch):
    """The first layer's penalty is left out, and would have an infinite derivative."""
    x, penalties = embed(params, batch), []
    for index, own in enumerate(params["blocks"]):
        x = layer(own, x)
        penalties.append(jnp.sqrt(float(index) * (x * x).mean((1, 2))))
    return head(params, x, batch) + sum(penalties[1:])


def sine_in(*layers):
    return looping(lambda index, own, x: layer(own, x, jnp.sin if index in layers else jnp.tanh))


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def scale_gradient(factor, x):
    return x


scale_gradient.defvjp(lambda factor, x: (x, None), lambda factor, _, cotangent: (factor * cotangent,))

STACKED, LISTED, HALVED = stacked_params(), listed_params(), jax.tree.map(lambda x: x / 2, listed_params())
NAMES = ["owl", "k7", "z", "a1", "m", "b22", "tin", "c", "9x", "q", "e0", "hat"]
FIELDS = "up", "down", "gain"
FLAT = {"table": LISTED["table"]} | dict(
    zip(NAMES, (own[name] for own in LISTED["blocks"] for name in FIELDS), strict=True)
)


def by_random_names(params, batch):
    blocks = [{field: params[NAMES[3 * i + j]] for j, field in enumerate(FIELDS)} for i in range(DEPTH)]
    return listed({"table": params["table"], "blocks": blocks}, batch)


def with_own_numbers(index, own, x):
    x = lax.cond(x.sum() > 0, lambda y: y / (2.0 + index), lambda y: y, layer(own, x))
    x, _ = lax.scan(lambda x, _: (jnp.sin(x + 0.1 * index), None), x, length=2)
    return jax.jit(lambda x: x * (1.5 + index))(x)


ALL_ROWS, ALL_ENTRIES = ["params/blocks[0]", "params/blocks[3]"], ["params/blocks/0", "params/blocks/3"]
# For each way to write a model: its first and last layer, and the shapes of what travels.
WAYS = {
    "indexed": (Case(over(indexed), STACKED), ALL_ROWS, [X]),
    "fori_loop": (Case(over(in_fori_loop), STACKED), ALL_ROWS, [X]),
    "reverse": (Case(over(in_reverse), STACKED), ALL_ROWS[::-1], [X]),
    "stacked inside": (Case(stacked_inside, LISTED), ALL_ENTRIES, [X]),
    "jit": (Case(jax.jit(listed), LISTED), ALL_ENTRIES, [X]),
    "penalty": (Case(with_penalty, STACKED), ALL_ROWS, [X, (DEPTH,)]),
    "teacher": (Case(with_teacher, LISTED, frozen=HALVED), ALL_ENTRIES, [X, X]),
    "shared weight": (Case(with_shared_weight, LISTED | weights(scale=())), ALL_ENTRIES, [(), X]),
    "two back": (Case(over(two_back), LISTED), ALL_ENTRIES, [X, X]),
    "taking turns": (Case(sine_in(1, 3), LISTED), ["params/blocks/0", "params/blocks/2"], [X]),
    "odd first": (Case(sine_in(0), LISTED), ["params/blocks/1", "params/blocks/3"], [X]),
    "bare last": (Case(over(with_roots_between), LISTED), ALL_ENTRIES, [X]),
    "unused penalty": (Case(with_unused_penalty, LISTED), ALL_ENTRIES, [X, (DEPTH - 1, 2)]),
    "custom_vjp": (Case(looping(lambda i, own, x: scale_gradient(0.5, layer(own, x))), LISTED), ALL_ENTRIES, [X]),
    "frozen weights below": (
        Case(looping(lambda i, own, x: layer(lax.stop_gradient(own) if i < 2 else own, x)), LISTED),
        ALL_ENTRIES,
        [X],
    ),
    "stopped in the middle": (
        Case(looping(lambda i, own, x: layer(own, lax.stop_gradient(x) if i == 2 else x)), LISTED),
        ALL_ENTRIES,
        [X],
    ),
    "numbers in branches, loops and calls": (Case(looping(with_own_numbers), LISTED), ALL_ENTRIES, [X]),
    "random names": (Case(by_random_names, FLAT), ["params/" + NAMES[0], "params/" + NAMES[-3]], [X]),
}


@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("way", WAYS)
def test_ways_to_loop_over_layers(way):
    case, ends, shapes = WAYS[way]
    cut = assert_parts_match(case)
    assert ([cut.layer_names[0], cut.layer_names[-1]], travelling(cut)) == (ends, shapes)


MODELS = {
    "nn.remat": (lambda: layered.linen_case("remat"), "params/CheckpointLinenBlock_3", [X]),
    "nn.scan": (lambda: layered.linen_case("scan"), "params/ScanLinenBlock_0[3]", [X]),
    "nnx.List": (lambda: layered.nnx_case("list"), "params/layers/3", [X]),
    "nnx.scan": (lambda: layered.nnx_case("scan"), "params/layers[3]", [X]),
    "Equinox": (layered.equinox_case, "params/layers/4", [(2, WIDTH)]),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.exhaustive
def test_models_with_dropout_from_the_libraries(name):
    make, last_layer, shapes = MODELS[name]
    cut = assert_parts_match(make())
    assert (len(cut.layer_names), cut.layer_names[-1], travelling(cut)) == (DEPTH, last_layer, shapes)


@pytest.mark.parametrize(("depth", "is_stacked"), [(2, False), (2, True), (4, False)])
@pytest.mark.exhaustive
def test_dit_blocks_whose_conditioning_first_meets_the_batch_within_the_first(depth, is_stacked):
    """The weights have names as in Linen, where only a number tells the matrices of a block apart."""

    def loss_fn(params, batch, key):
        x, time = embed(params, batch), jax.random.uniform(key, (len(jax.tree.leaves(batch)[0]), 1, WIDTH))
        condition = jax.nn.silu(time @ params["Dense_0"]) @ params["Dense_1"]
        for index in range(depth):
            own = row(params["blocks"], index) if is_stacked else params["blocks"][index]
            normed = jax.nn.standardize(x) * own["Norm_0"]
            shift, scale, gate = jnp.split(jax.nn.silu(condition) @ own["Dense_0"], 3, -1)
            x = x + gate * (jnp.tanh((normed * (1 + scale) + shift) @ own["Dense_1"]) @ own["Dense_2"])
        return head(params, x, batch)

    stacks = weights(
        Norm_0=(depth, WIDTH), Dense_0=(depth, WIDTH, 3 * WIDTH), Dense_1=(depth, WIDTH, 32), Dense_2=(depth, 32, WIDTH)
    )
    params = weights(Dense_0=(WIDTH, WIDTH), Dense_1=(WIDTH, WIDTH)) | {"table": LISTED["table"]}
    params["blocks"] = stacks if is_stacked else [row(stacks, index) for index in range(depth)]
    assert [len(own) for own in assert_parts_match(Case(loss_fn, params)).layers] == [4] * depth


def test_only_the_sources_of_what_layers_share_travel():
    cut = cut_loss(Case(layered.with_all_that_layers_share, LISTED, context={"frequency": 0.3})).partition
    key, segments, per_layer = (), (2, TOKENS), (DEPTH, 2)
    weights, total, means = (2, TOKENS), (), (DEPTH,)  # for the metrics that each layer has
    assert travelling(cut) == [key, total, segments, weights, X, means, per_layer]


def test_the_parts_do_not_grow_with_the_layers():
    def loss_fn(params, batch, key):
        x = embed(params, batch)
        for index, own in enumerate(params["blocks"]):
            key, own_key = jax.random.split(key)
            x = layer(own, x * jax.random.bernoulli(own_key, 1 - index / 100, x.shape))
        return head(params, x, batch)

    cuts = [cut_loss(Case(loss_fn, listed_params(depth))).partition for depth in (3, 12)]
    few, many = ([len(part.jaxpr.eqns) for part in (cut.first, cut.block, cut.last)] for cut in cuts)
    assert few == many


def test_a_layer_keeps_its_checkpoint_and_the_kernel_takes_its_formulas_place():
    policy = jax.checkpoint_policies.dots_saveable

    def step(index, own, x):
        heads = jax.checkpoint(layer, policy=policy)(own, x)[:, :, None]
        return jd.attention(heads, heads, heads)[:, :, 0]

    case = Case(looping(step), LISTED)
    bound = bind(cut_loss(case), case, LISTED)
    jaxpr = jax.make_jaxpr(lambda x, key: bound.block(row(bound.model.layers, 0), 0, x, key))(
        [jnp.ones(X)], jax.random.key(0)
    )
    assert [eqn.params["policy"] for eqn in equations(jaxpr) if "policy" in eqn.params] == [policy]
    assert any("attention<in blocks>" in str(eqn.source_info.name_stack) for eqn in equations(jaxpr))


def wider_in_the_middle():
    params = listed_params(5)
    params["blocks"][2] |= weights(up=(WIDTH, 3), down=(3, WIDTH))
    return params


def with_long_skips(blocks, x):
    skips = []
    for index, own in enumerate(blocks):
        x = layer(own, x + (skips.pop() if index > 2 else x))
        skips += [x] * (index < 2)
    return x


def with_ref(params, batch):
    return listed(params, batch) + jax.new_ref(jnp.zeros(()))[...]


FIVE = listed_params(5)
REFUSED = {
    "operation": (sine_in(2), FIVE, r"blocks/4 computes tanh at .*layered.py:\d+.*, but params/blocks/2 does not"),
    "setting": (looping(lambda i, own, x: layer(own, x, lambda h: h ** (2 + (i == 2)))), FIVE, "blocks/2 does not"),
    "ending": (
        looping(lambda i, own, x: (jnp.sin if i == 2 else jnp.tanh)(layer(own, x))),
        FIVE,
        "blocks/2 hands on sin",
    ),
    "shape": (listed, wider_in_the_middle(), r"blocks/0/up is float32\[8, 16\], but .*blocks/2/up is float32\[8, 3\]"),
    "derivative": (looping(lambda i, own, x: scale_gradient(0.5**i, layer(own, x))), FIVE, "blocks/1 hands on custom"),
    "long skips": (over(with_long_skips), FIVE, "layers are not alike"),
    "used twice": (lambda p, batch: listed(p | {"blocks": p["blocks"] * 2}, batch), FIVE, "blocks/0/up is used again"),
    "whole stack": (lambda p, batch: scanned(p, batch) + p["blocks"]["up"].max(), STACKED, "blocks/up are also used"),
    "no layers": (over(lambda blocks, x: x), LISTED, r"no repeated layers .* \['params/table'\]"),
    "Ref": (with_ref, LISTED, "jax.Ref"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_layers_that_are_not_alike_are_refused_by_name(fault):
    loss_fn, params, message = REFUSED[fault]
    with pytest.raises(ValueError, match=message):
        cut_loss(Case(loss_fn, params))


def test_a_cut_that_is_right_but_costly_says_so():
    def encoded_first(params, batch):
        memory = functools.reduce(lambda x, own: layer(own, x), params["encoder"], embed(params, batch))
        return looping(lambda index, own, x: layer(own, x + memory @ params["mix"].T @ params["mix"] * own["gain"]))(
            params, batch
        )

    mix = np.empty((2**15, WIDTH), np.float32)
    cut = cut_loss(Case(encoded_first, listed_params(5) | {"encoder": LISTED["blocks"], "mix": mix})).partition
    unspread, travels = costs_of(cut)
    assert "Only params/blocks/0 to params/blocks/4 are spread" in unspread and "params/encoder/0" in unspread
    assert "use params/mix, so its 1,048,576 bytes travel" in travels
