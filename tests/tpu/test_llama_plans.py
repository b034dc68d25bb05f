"""A Llama's memory and traffic under each kind of plan, as the TPU's compiler gives them, held to formulas.

The model is narrow, which is quick to compile, and deep, so that its arrays outgrow the chip's fast memory.
"""

import functools
import math

import jax
import optax
import pytest

import jaxdist as jd
from jaxdist._report.work import read_work
from jaxdist._training.inputs import checked_call
from jaxdist._training.programs import compile_and_report
from tests.tpu import llama
from tests.tpu.llama import EXAMPLES, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH
from tests.tpu.topologies import GENERATIONS, tpu_devices

pytestmark = pytest.mark.parametrize("generation", GENERATIONS)

PERIOD, MICROBATCHES = 10, 4
MESHES = {
    "data": {"data": 8},
    "fsdp": {"fsdp": 8},
    "tensor": {"data": 2, "model": 4},
    "pipeline": {"data": 2, "stage": 4, "microbatches": MICROBATCHES},
    "diloco": {"data": 2, "fsdp": 4},
}

# The model in bytes of float32. A TPU rounds the operands of a product to bfloat16, which halves them.
Q_WIDTH, KV_WIDTH = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
MATRICES = 4 * LAYERS * WIDTH * (2 * Q_WIDTH + 2 * KV_WIDTH + 3 * HIDDEN)  # q and o; k and v; gate, up and down
TABLE = 4 * VOCABULARY * WIDTH  # the embedding, and likewise the head
LAYER_NORMS, LAST_NORM = 4 * LAYERS * 2 * WIDTH, 4 * WIDTH
MODEL = MATRICES + 2 * TABLE + LAYER_NORMS + LAST_NORM
TOKENS = EXAMPLES * LENGTH
SCALARS = 64  # bytes for the loss, its weight and counters


@functools.cache
def compiled(generation, name):
    """The program of a step, and the report that `trainer.report` makes of it."""
    tx = optax.chain(jd.all_reduce(), optax.adamw(1e-3))
    if name == "diloco":
        tx = optax.chain(optax.adamw(1e-3), jd.average_parameters(jd.averaging.diloco(), every=PERIOD))
    plan, batch = jd.hybrid_parallel(**MESHES[name], devices=tpu_devices(generation)), llama.batch_of()
    trainer = jd.distribute(llama.loss_fn, tx, plan)
    state = trainer.init(llama.PARAMS, batch=batch)
    return compile_and_report(trainer._programs, state, checked_call(trainer, batch))


def report_of(generation, name):
    report = compiled(generation, name)[1]
    assert report.unread == () and all(collective.trips for collective in report.collectives)
    return report


def sent(report, axis, kind=None):
    return sum(c.bytes_per_step for c in report.collectives if c.axes == (axis,) and kind in (None, c.kind))


def share(devices):
    """The part of an array that a device sends to gather it, or to reduce and scatter it. An all-reduce does both."""
    return (devices - 1) / devices


def test_replicas_average_the_gradient_once(generation):
    assert sum(4 * math.prod(leaf.shape) for leaf in jax.tree.leaves(llama.PARAMS)) == MODEL
    assert report_of(generation, "data").bytes_per_step == pytest.approx(2 * share(8) * MODEL, abs=SCALARS)


def fsdp_traffic(devices, tokens):
    """The least and the most that a device sends when `devices` shard one replica, which has `tokens` tokens."""
    # A layer's matrices are gathered in bfloat16 for each of the two passes. Their float32 gradients are scattered.
    layers = 2 * MATRICES / 2 + MATRICES
    # The head is gathered once, since its backward pass follows at once.
    head = TABLE / 2 + TABLE
    # The compiler gathers a norm's scale with an all-reduce, in each pass, and all-reduces its gradient.
    norms = 2 * (3 * LAYER_NORMS + 2 * LAST_NORM)
    # In each pass, either the embedding moves or else the rows that were looked up. For those, the tokens move once.
    embedding = sorted([2 * TABLE, 2 * 4 * tokens * WIDTH + 4 * tokens])
    return [share(devices) * (layers + head + norms + moved) for moved in embedding]


def test_fsdp_gathers_twice_and_scatters_once(generation):
    least, most = fsdp_traffic(8, TOKENS)
    assert least <= report_of(generation, "fsdp").bytes_per_step <= most + SCALARS


def test_diloco_crosses_replicas_only_in_its_rounds(generation):
    report = report_of(generation, "diloco")
    # In a round, each device averages its own quarter of the model with the other replica.
    assert sent(report, "data") == pytest.approx(2 * share(2) * MODEL / 4 / PERIOD, abs=SCALARS)
    assert {c.period for c in report.collectives if c.axes == ("data",) and c.bytes > SCALARS} == {PERIOD}

    # Within a replica it is FSDP. A v5e all-reduces the gradients of q and o, which sends twice what scattering does.
    least, most = fsdp_traffic(4, TOKENS / 2)
    unscattered = share(4) * 4 * LAYERS * 2 * WIDTH * Q_WIDTH if generation == "v5e" else 0
    assert least <= sent(report, "fsdp") <= most + unscattered
    assert report.bytes_per_step == pytest.approx(sent(report, "data") + sent(report, "fsdp"))


def test_tensor_splits_reduce_four_activations_in_each_layer(generation):
    report = report_of(generation, "tensor")
    tokens = TOKENS / 2
    # Attention and the MLP each end in one all-reduce in each pass. The embedding has one forward, the head one
    # backward. The loss over a split vocabulary reduces four numbers for each token.
    reduced = (4 * LAYERS + 2) * 4 * tokens * WIDTH + 4 * 4 * tokens
    assert sent(report, "model", "all-reduce") == pytest.approx(2 * share(4) * reduced, abs=SCALARS)
    # Each device averages its own shards with the other replica. The norms are whole.
    shards = (MATRICES + 2 * TABLE) / 4 + LAYER_NORMS + LAST_NORM
    assert sent(report, "data") == pytest.approx(2 * share(2) * shards, abs=SCALARS)
    assert {collective.kind for collective in report.collectives} == {"all-reduce"}


def test_a_pipeline_passes_one_microbatch_in_each_slot(generation):
    report = report_of(generation, "pipeline")
    # Each of the two directions has a slot for every microbatch, and three more in which four stages fill or drain.
    microbatch = 4 * (TOKENS / 2 / MICROBATCHES) * WIDTH
    passed = 2 * (MICROBATCHES + 3) * microbatch
    # The embedding and the head are sharded over the stages. Their parts go to the end that reads them, the head's
    # perhaps in bfloat16, and their gradients come back. The last norm takes at most an all-reduce each way.
    least, most = share(4) * (3 * TABLE + TABLE / 2), share(4) * (4 * TABLE + 2 * 2 * LAST_NORM)
    assert passed + least <= sent(report, "stage") <= passed + most + 2 * SCALARS
    assert sent(report, "data") == pytest.approx(2 * share(2) * MODEL / 4, abs=SCALARS)
    # No device takes part in all of those transfers.
    assert report.bytes_per_step < sent(report, "data") + sent(report, "stage")


HELD = {  # bytes of parameters on each device
    "data": MODEL,
    "fsdp": MODEL / 8,
    "tensor": (MATRICES + 2 * TABLE) / 4 + LAYER_NORMS + LAST_NORM,
    "pipeline": MODEL / 4,
    "diloco": MODEL / 4,
}


@pytest.mark.parametrize("name", MESHES)
def test_the_state_is_a_share_of_the_model(generation, name):
    memory = report_of(generation, name).memory
    copies = 4 if name == "diloco" else 2  # Adam's two moments; DiLoCo adds the global model and its momentum
    assert memory["params"] == HELD[name]
    assert memory["opt_state"] == pytest.approx(copies * HELD[name], abs=SCALARS)
    assert memory["padding"] < 0.001 * HELD[name]


def saved_for_backward(tokens, model=1):
    """The bytes that differentiation keeps of all the layers, on one of `model` devices that split them."""
    # Each of the two norms keeps its input and that input normalised, and in bfloat16 its output.
    whole = 2 * (4 + 4 + 2) * WIDTH
    # Attention keeps q, k, v and its result in bfloat16, and a float32 score for each head and key.
    attention = 2 * (2 * Q_WIDTH + 2 * KV_WIDTH) + 4 * HEADS * LENGTH
    # SwiGLU keeps gate, its sigmoid, that sigmoid's slope, the SiLU and up, and in bfloat16 their product.
    mlp = (5 * 4 + 2) * HIDDEN
    return LAYERS * tokens * (whole + (attention + mlp) / model)


SAVED = {
    "data": saved_for_backward(TOKENS / 8),
    "fsdp": saved_for_backward(TOKENS / 8),
    "tensor": saved_for_backward(TOKENS / 2, model=4),
    "pipeline": LAYERS / 4 * 4 * TOKENS / 2 * WIDTH,  # only the input of each of its layers, for every microbatch
    "diloco": saved_for_backward(TOKENS / 8),
}
FAST_MEMORY = {"v5e": 128 * 2**20, "tpu7x": 64 * 2**20}


@pytest.mark.parametrize("name", MESHES)
def test_the_temporaries_are_gradients_and_saved_activations(generation, name):
    # The gradient is as large as the parameters. The compiler also rounds them to bfloat16 once, outside the loops.
    expected = SAVED[name] + HELD[name] + HELD[name] / 2
    # The mean gradient can have a buffer of its own. Only in a pipeline are the activations too few to give it theirs.
    mean_gradient = HELD[name] if name == "pipeline" else 0
    # What the compiler keeps in the chip's fast memory is not counted, and buffers do not pack perfectly.
    least, most = expected - FAST_MEMORY[generation], 1.1 * (expected + mean_gradient)
    assert least <= report_of(generation, name).memory["temporaries"] <= most


@pytest.mark.parametrize("name", ["data", "fsdp", "tensor", "diloco"])
def test_each_device_does_an_eighth_of_the_products(generation, name):
    # For each token, a weight is used in one multiply-add forward and two backward. So is each of attention's
    # LENGTH x Q_WIDTH keys, and as many values.
    multiplied = (MATRICES + TABLE) / 4 + LAYERS * 2 * LENGTH * Q_WIDTH
    work = read_work(compiled(generation, name)[0].as_text())
    assert (work.flops, work.unread) == (6 * multiplied * TOKENS / 8, ())
