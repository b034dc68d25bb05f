"""What a mixture of experts sends and skips, in programs that are compiled for H200s."""

import functools
import math

import jax
import pytest

import jaxdist as jd
from benchmarks.absent_gpu import h200s
from jaxdist._report.hlo import parse
from jaxdist._report.work import WorkReader
from tests.gpu.gpt import ADAMW, weight
from tests.mixture import expert_shapes, gated

COUNT, WIDTH, HIDDEN, TOKENS = 32, 1024, 2048, 8 * 4096


def loss_fn(params, batch):
    gates, choices = jax.lax.top_k(jax.nn.softmax(batch @ params["router"]), 2)
    return (jd.experts(gated, params["experts"], batch * params["scale"], choices, gates) ** 2).mean()


@functools.cache
def step_with(replicas):
    params = {"experts": expert_shapes(COUNT, WIDTH, HIDDEN), "router": weight(WIDTH, COUNT), "scale": weight()}
    plan = jd.hybrid_parallel(data=replicas, expert=8 // replicas, devices=h200s())
    trainer, batch = jd.distribute(loss_fn, ADAMW, plan, precision="bfloat16"), weight(TOKENS, WIDTH)
    state = trainer.init(params, batch=batch)
    return trainer.report(state, batch), parse(trainer.lower(state, batch).compile().as_text())


@pytest.mark.parametrize("replicas", [1, 2])
def test_rows_travel_only_in_ragged_all_to_alls_even_in_the_overflow(replicas):
    report, program = step_with(replicas)
    exchanges = [
        (op.opcode.removesuffix("-start"), scope[op.operands[0]].buffers[0].dtype)
        for scope in program.computations.values()
        for op in scope.values()
        if op.opcode.removesuffix("-start").endswith("all-to-all")
    ]
    # The rows go there and back in both passes. The overflow does the same, and sends the rows again to recompute.
    assert [x for x in exchanges if x[1] != "int32"] == [("ragged-all-to-all", "bfloat16")] * (4 + 5)

    devices = 8 // replicas
    there_and_back = 4 * (2 * TOKENS / 8) * 2 * WIDTH * (devices - 1) / devices
    sent = sum(c.bytes_per_step for c in report.collectives if c.kind.endswith("all-to-all"))
    assert sent == pytest.approx(there_and_back, rel=0.01) and report.unread == ()


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_batched_matmuls_are_in_branches_that_a_skewed_router_skips(replicas):
    _, program = step_with(replicas)
    reader = WorkReader(program)
    branches = [
        sorted(reader.total(callee, period=1)[0] for callee in op.callees)
        for op in program.computations[program.entry].values()
        if op.opcode == "conditional"
    ]
    skipped, taken = map(math.fsum, zip(*branches, strict=True))
    assert skipped == 0 and taken == 9 / 8 * 6 * 3 * WIDTH * HIDDEN * 2 * TOKENS / 8
