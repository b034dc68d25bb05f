"""A quarter of Llama 3 8B, unedited and with default settings: the bytes that it sends, and how well they overlap.

The bytes are read from the program. The times are the report's estimates, and their limits leave a margin of 2%.
"""

import math

import jax
import optax
import pytest

import jaxdist as jd
from benchmarks import llama, overlap
from benchmarks.absent_gpu import h200s
from jaxdist._training.inputs import checked_call

# Fixed here, so that only a change of the program moves the figures.
RATES = {"flops": 700e12, "memory_bandwidth": 4e12, "bandwidth": 450e9, "network_bandwidth": 50e9, "latency": 20e-6}


def report_of(mesh, *, layers=8, is_scanned=True, rows=None, accumulate=None):
    count = math.prod(mesh.get(axis, 1) for axis in ("data", "stage", "fsdp", "model"))
    plan = jd.hybrid_parallel(**{"data": 1} | mesh, devices=h200s(nodes=math.ceil(count / llama.NODE)))
    trainer = jd.distribute(llama.loss, llama.TX, plan, precision="bfloat16", accumulate=accumulate)
    params, batch = llama.weights(layers, 32_768, is_scanned=is_scanned), llama.batch(rows or count)
    report = trainer.report(trainer.init(params, batch=batch), batch, rates=RATES)
    assert (report.unread, report.untimed) == ((), ())
    return report


@pytest.mark.parametrize(
    ("mesh", "options", "gigabytes", "waiting", "milliseconds"),
    [
        ({"data": 8, "fsdp": 8}, {}, 12.8, 0.08, 235),
        ({"data": 8}, {}, 14.1, 0.04, 247),
        ({"model": 8}, {}, 33.5, 0.22, 298),
        ({"fsdp": 8, "shard": "optimizer"}, {"accumulate": 4, "rows": 32}, 14.5, 0.03, 940),
        ({"data": 2, "stage": 4, "microbatches": 16}, {"rows": 32}, 8.8, 0.02, 1260),
        ({"fsdp": 8}, {"is_scanned": False}, 7.8, 0.02, 209),
    ],
    ids=str,
)
def test_traffic_and_overlap(mesh, options, gigabytes, waiting, milliseconds):
    report = report_of(mesh, **options)
    assert report.bytes_per_step <= gigabytes * 1e9
    assert report.exposed_seconds <= waiting * report.seconds
    assert report.seconds <= milliseconds / 1e3


def test_many_devices_add_their_gradients_in_float32():
    sums = [x for x in report_of({"fsdp": 64}, layers=2).collectives if x.kind == "reduce-scatter"]
    assert {x.dtype for x in sums} == {"float32"}


@pytest.mark.parametrize(("data", "compress"), [(16, None), (2, None), (2, jd.compression.int8())])
def test_overlapped_rounds_hide_a_link_that_is_busy_for_most_of_the_step(data, compress):
    plan = jd.hybrid_parallel(data=data, fsdp=16 // data, devices=h200s(nodes=2))
    assert overlap.waiting(llama, plan, overlap=True, compress=compress) <= 0.05


def test_two_steps_with_overlapped_rounds_compile_as_one_program():
    """XLA would refuse them if their collectives were in one group."""
    tx = optax.chain(optax.sgd(0.1), jd.average_parameters(every=4, overlap=True))
    plan = jd.data_parallel(devices=h200s())
    trainer = jd.distribute(lambda w, x: (x @ w[0] @ w[1]).sum(1), tx, plan)
    weight, batch = (jax.ShapeDtypeStruct((rows, 1024), "float32") for rows in (1024, 32))
    state = trainer.init([weight] * 2)
    assert "collective_group_key" in trainer.lower(state, batch).as_text()
    program = trainer._programs.step_for(state, checked_call(trainer, batch)).program.run_nested
    assert (
        "all-reduce" in jax.jit(lambda s, x: program(program(s, [x])[0], [x])).lower(state, batch).compile().as_text()
    )
