"""The estimated time of small programs, held to arithmetic by hand."""

import types
import xml.etree.ElementTree as ET

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._report.pictures import timeline_html
from jaxdist._report.rates import HOST_BANDWIDTH, Links, Rates, nodes_of, rates_for
from jaxdist._report.timeline import DEVICE, read_timeline
from tests.blocks import weight
from tests.models import plan_of, synced

# At these rates, MATMUL takes 4 seconds, and an all-reduce of %x within a node takes 1 + 5.
RATES = Rates("test", 500, float("inf"), bandwidth=80, network_bandwidth=8, latency=1, launch=0)
MATRIX = "f32[10,10]{1,0}"
MATMUL = f"{MATRIX} dot(%x, %x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
START = f"{MATRIX} all-reduce-start(%x), replica_groups={{{{0,1}}}}"
BLOCKING = START.replace("-start", "")


def gpus(count, kind="NVIDIA H200", per_slice=8, per_process=8):
    return [
        types.SimpleNamespace(
            id=i, platform="gpu", device_kind=kind, slice_index=i // per_slice, process_index=i // per_process
        )
        for i in range(count)
    ]


def mesh_of(**sizes):
    devices = np.array(gpus(np.prod(list(sizes.values())))).reshape(list(sizes.values()))
    return types.SimpleNamespace(devices=devices, shape=sizes, axis_names=tuple(sizes))


def done(start):
    return f"{MATRIX} all-reduce-done(%{start})"


def computation(name, lines):
    """Each has the parameter %x. Its other instructions are named %0, %1 and so on."""
    body = [
        f"  %x = {MATRIX} parameter(0)",
        *(f"  {'ROOT ' * (i + 1 == len(lines))}%{i} = {x}" for i, x in enumerate(lines)),
    ]
    return "\n".join([f"{name} (x: f32[10,10]) -> f32[10,10] {{", *body, "}"])


def timeline_of(*entry, rates=RATES, **others):
    parts = [computation(f"%{name}", lines) for name, lines in others.items()] + [computation("ENTRY %main", entry)]
    timeline, untimed = read_timeline("\n".join(parts), mesh_of(data=2), rates)
    assert untimed == ()
    return timeline


def times(*entry, **keywords):
    timeline = timeline_of(*entry, **keywords)
    return pytest.approx((timeline.seconds, timeline.exposed_seconds))


def loop(trips):
    return f'{MATRIX} while(%x), condition=%empty, body=%body, backend_config={{"known_trip_count":{{"n":"{trips}"}}}}'


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ([BLOCKING, MATMUL], (10, 6)),
        ([START, MATMUL, done(0)], (6, 2)),
        ([START, MATMUL, MATMUL, done(0)], (8, 0)),
        ([START + ', backend_config={"is_sync":true}', MATMUL, done(0)], (10, 6)),
        ([START, START, MATMUL, done(0), MATMUL, done(1)], (12, 4)),
        ([START, BLOCKING, MATMUL, done(0)], (16, 12)),
    ],
    ids=["blocking", "partly hidden", "hidden", "marked as blocking", "two share the link", "one waits for the link"],
)
def test_a_collective_is_hidden_by_what_runs_between_its_start_and_its_end(entry, expected):
    assert times(*entry) == expected


def test_a_loop_repeats_its_waits_and_hides_a_collective_that_began_before_it():
    assert times(loop(1000), empty=[], body=[START, MATMUL, done(0)]) == (6000, 2000)
    assert times(START, loop(3), done(0), empty=[], body=[MATMUL]) == (12, 0)
    # The first trip's collective starts when the earlier one has ended.
    assert times(START, loop(3), done(0), empty=[], body=[START, MATMUL, done(0)]) == (12 + 6 + 6, 8 + 2 + 2)


def test_the_slowest_branch_counts_and_a_round_is_averaged_over_its_steps():
    branch = f"{MATRIX} conditional(%x, %x, %x), branch_computations={{%local, %round}}"
    branches = {"local": [MATMUL], "round": [BLOCKING]}
    assert times(branch, **branches) == (6, 6)
    assert times(MATMUL, branch + ', metadata={op_name="once_every_3/cond"}', **branches) == (4 + 2, 2)


def test_a_tpus_collective_runs_from_the_first_fusion_that_holds_it_to_the_last():
    chained = BLOCKING + ', frontend_attributes={chain_id="7"}'
    fusions = [f"{MATRIX} fusion(%x), kind=kCustom, calls=%{name}" for name in ("first", "middle", "last")]
    assert times(*fusions, first=[chained], middle=[chained, MATMUL], last=[chained]) == (6, 2)


def test_a_copy_to_the_host_has_a_link_of_its_own():
    size, on_host = int(HOST_BANDWIDTH * 5), f"u8[{int(HOST_BANDWIDTH * 5)}]{{0:S(5)}}"
    copy = f"({on_host}, u8[{size}]{{0}}, u32[]) copy-start(%x)"
    assert times(START, copy, MATMUL, f"{on_host} copy-done(%1)", done(0)) == (6, 2)


def test_a_fusion_reads_and_writes_only_the_slices_that_it_touches():
    rates = Rates("test", 500, memory_bandwidth=1, bandwidth=1, network_bandwidth=1, latency=0, launch=0.5)
    fusion, row = f"{MATRIX} fusion(%x), kind=kLoop, calls=%body", "f32[1,10]{1,0}"
    assert times(fusion, body=[f"{MATRIX} negate(%x)", f"{MATRIX} add(%x, %0)"], rates=rates) == (800.5, 0)
    one_row = [f"{row} slice(%x)", f"{row} negate(%0)", f"{MATRIX} dynamic-update-slice(%x, %1)"]
    assert times(fusion, body=one_row, rates=rates) == (80.5, 0)


@pytest.mark.parametrize(
    ("operation", "passes"),
    [
        ("{1,0} transpose(%0), dimensions={1,0}", 2 + 13),
        ("{0,1} copy(%0)", 2 + 13),
        ("{0,1} transpose(%0), dimensions={1,0}", 2),  # The layout undoes it.
        ("{1,0} copy(%0)", 2),
    ],
)
def test_a_large_transpose_costs_extra(operation, passes):
    rates, large = Rates("test", 1, 2**22, 1, 1, latency=0, launch=0, transpose_cost=13), "f32[1024,1024]"
    assert times(large + "{1,0} parameter(1)", large + operation, rates=rates) == (passes, 0)


@pytest.mark.parametrize(
    ("dtype", "attributes", "teraflops"),
    [
        ("bf16", "", 989),
        ("f8e4m3fn", "", 2 * 989),
        ("f32", "", 989 / 2),
        ("f32", ", operand_precision={highest,highest}", 62),
    ],
)
def test_a_matmul_runs_at_the_rate_of_its_type(dtype, attributes, teraflops):
    large = f"{dtype}[1000000,1000000]{{1,0}}"
    matmul = f"{large} dot(%0, %0), lhs_contracting_dims={{1}}{attributes}"
    seconds = timeline_of(f"{large} parameter(1)", matmul, rates=rates_for(gpus(2))).seconds
    assert seconds == pytest.approx(2e18 / (0.8 * teraflops * 1e12), rel=0.01)


@pytest.mark.parametrize(
    ("config", "seen", "matmuls"),
    [
        ('"mask_type": "NO_MASK"', 64, 2),
        ('"mask_type":"CAUSAL","sliding_window_length":0', 32, 2),
        ('"mask_type": "CAUSAL", "sliding_window_length": 16', 14, 2),
        ('"mask_type": "CAUSAL", "bmm1_grad_gemm1_dot_dimension_numbers": {}', 32, 5),
    ],
)
def test_cudnns_attention_counts_the_scores_that_it_does_not_skip(config, seen, matmuls):
    scores = '"intermediate_tensor_shape": {"element_type": "BF16", "dimensions": ["2", "3", "64", "64"]}'
    call = f'{MATRIX} custom-call(%x), backend_config={{"cudnn_fmha_backend_config": {{{scores}, {config}}}}}'
    assert timeline_of(call).flops == matmuls * 2 * (2 * 3 * 64) * seen * 10


@pytest.mark.parametrize(
    ("kind", "axes", "bandwidth"),
    [
        ("all-gather", ["fsdp"], 80),
        ("all-reduce", ["data"], 8),
        ("all-reduce", ["data", "fsdp"], 8 * 8),  # eight rings, each through another adapter
        ("all-to-all", ["data", "fsdp"], 8 * 31 / 24),  # 24 of a device's 31 peers are in other nodes
        ("collective-permute", ["data", "fsdp"], 8),
    ],
)
def test_links_between_nodes_are_slower(kind, axes, bandwidth):
    mesh = mesh_of(data=4, fsdp=8)
    devices = np.prod([mesh.shape[axis] for axis in axes])
    assert Links(mesh, RATES).seconds(kind, axes, devices, sent=1000) == pytest.approx(1 + 1000 / bandwidth)


def test_a_node_of_gpus_is_a_machine_however_many_processes_it_has():
    assert nodes_of(gpus(8, per_slice=4, per_process=1)) == [0] * 4 + [1] * 4
    assert nodes_of(gpus(16, per_slice=16)) == [0] * 8 + [1] * 8  # as a topology that is only compiled for has them
    assert nodes_of(gpus(16, "NVIDIA GB200", per_slice=72, per_process=4)) == [0] * 16


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        *{"NVIDIA A10": 125, "NVIDIA A100-SXM4-80GB": 312, "NVIDIA H100 PCIe": 756, "NVIDIA GB200": 2500}.items(),
        *{"Tesla T4": 65, "TPU v5 lite": 197, "TPU v5": 459, "NVIDIA H100 80GB HBM3 MIG 1g.10gb": 0, "New": 0}.items(),
    ],
)
def test_the_rates_follow_the_kind_of_device_or_say_that_they_are_guessed(kind, teraflops):
    rates = rates_for(gpus(1, kind))
    assert rates.peak_flops == teraflops * 1e12 and ("guessed" in rates.source) == (not teraflops)


def test_the_picture_accounts_for_all_of_a_long_loop():
    timeline = timeline_of(MATMUL, loop(10**6), empty=[], body=[START, MATMUL, done(0)])
    moments = np.array([0, 4, 9, 6e6 + 4])
    until = {(x.row == DEVICE, x.is_wait): total for x, total in timeline.totals_until(moments).items()}
    assert until[True, False].tolist() == [0, 4, 8, 4e6 + 4] and until[True, True].tolist() == [0, 0, 1, 2e6]
    assert until[False, False].tolist() == [0, 0, 5, 6e6]
    picture = timeline_html(timeline)
    titles = [title.text.partition(":")[0] for title in ET.fromstring(picture).iter("title")]
    assert titles == ["matmuls", "waiting for all-reduce over data", "all-reduce over data"] and len(picture) < 10_000


@pytest.mark.cpu_only
def test_a_real_step_at_given_rates():
    trainer = jd.distribute(lambda w, x: jnp.tanh(x @ w).mean(), synced(optax.sgd(0.1)), plan_of(data=2))
    state = trainer.init(weight(64, 64), batch=(batch := weight(32, 64)))
    # A device has two matmuls of 16 rows, and in a ring of two it sends the gradient once.
    rates = {"flops": 2 * 2 * 16 * 64 * 64 / 3, "memory_bandwidth": 1e12, "bandwidth": 4 * 64 * 64, "latency": 0}
    report = trainer.report(state, batch, rates=rates)
    assert (report.seconds, report.exposed_seconds, report.utilisation) == pytest.approx((4, 1, 3 / 4), rel=0.01)
    printed = " ".join(str(report).split())
    assert "an estimated 4.00 s, and waits for links in 25% of that. The utilisation is 75%." in printed
    assert "matmuls 3.00 s 75%" in printed and "estimated at the given rates." in printed

    for wrong, message in [({"flop": 1}, "'flop' must be one of 'flops'"), ({"flops": 0}, "flops=0"), (7e14, "rates")]:
        with pytest.raises((ValueError, TypeError), match=message):
            trainer.report(state, batch, rates=wrong)
