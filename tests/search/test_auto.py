"""`auto_plan`'s choices where the right one is known by arithmetic. benchmarks/auto_plan.py times them."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdist as jd
from jaxdist._report.rates import rates_for
from jaxdist._report.work import DeviceWork
from jaxdist._search.auto import _limit
from jaxdist._search.costs import Transfer, rough_time
from jaxdist._search.search import describe, every_plan
from tests.blocks import weight
from tests.models import plan_of, synced

TX = synced(optax.adam(0.1))
WIDE, NARROW = [weight(1024, 4096), weight(4096, 1024)], [weight(16, 64), weight(64, 16)]
MIB = 2**20  # the wide model has 32, and Adam twice that


def mlp(params, x):
    return ((jnp.tanh(x @ params[0]) @ params[1]) ** 2).mean()


def choose(params, examples, tx=TX, loss=mlp, **options):
    options = {"devices": jax.devices()[:4], "shortlist": 2, "progress": False} | options
    return jd.auto_plan(loss, tx, params, weight(examples, jax.tree.leaves(params)[0].shape[-2]), **options)


def test_every_factorisation_is_a_candidate():
    assert {describe(plan) for plan in every_plan(jax.devices()[:4], 2, {"model": 1})} == {
        "data=4", "data=2 stage=2", "data=2 fsdp=2", "stage=2 fsdp=2", "fsdp=4",
        "data=2 fsdp=2 shard=optimizer", "stage=2 fsdp=2 shard=optimizer", "fsdp=4 shard=optimizer",
    }  # fmt: skip
    assert len(list(every_plan(jax.devices(), 8, {}))) == 20 + 10


@pytest.mark.exhaustive
def test_whichever_is_smaller_travels():
    assert describe(choose(NARROW, examples=2**14)) == "data=4"
    assert describe(choose(WIDE, examples=8)) == "model=4"


@pytest.mark.exhaustive
def test_a_limit_rules_out_the_fastest_plan():
    slow_tensor_links = {"bandwidth": {"model": 1e3}, "memory_bandwidth": 1e12}  # so that the traffic alone decides
    assert describe(choose(WIDE, 64, **slow_tensor_links)) == "data=4"
    plan = choose(WIDE, 64, memory_limit=95 * MIB, **slow_tensor_links)
    trainer, batch = jd.distribute(mlp, TX, plan), weight(64, 1024)
    assert plan.mesh.shape["fsdp"] == 4
    assert trainer.report(trainer.init(WIDE, batch=batch), batch).memory_bytes <= 95 * MIB


def test_a_large_table_is_sharded_and_only_its_rows_travel(capsys):
    def loss(params, ids):
        return ((params["table"][ids].sum(1) @ params["head"]) ** 2).mean()

    params, ids = {"table": weight(10**6, 32), "head": weight(32, 8)}, jax.ShapeDtypeStruct((256, 8), "int32")
    options = {"devices": jax.devices()[:4], "mesh": {"model": 1}, "shortlist": 1, "progress": False}
    assert describe(jd.auto_plan(loss, TX, params, ids, explain=True, **options)) == "fsdp=4"
    # A quarter of the table, of its gradient and of Adam's two moments is 122 MiB.
    assert re.search(r"fsdp=4 .* 12[234] MiB +chosen", capsys.readouterr().out)


def test_rare_rounds_make_replicas_cheap():
    options = {"bandwidth": 1e5, "shortlist": 2}
    assert describe(choose(WIDE, 64, **options)) == "model=4"
    assert (
        describe(choose(WIDE, 64, optax.chain(optax.adam(0.1), jd.average_parameters(every=1000)), **options))
        == "data=4"
    )


@pytest.mark.exhaustive
def test_a_staged_loss_is_pipelined_over_slow_links():
    # Square layers on the residual stream cannot be split by column and row.
    loss = jd.staged_loss(lambda p, x: x, lambda w, x: x + jnp.tanh(x @ w), lambda p, h, x: h.mean())
    plan = choose({"blocks": weight(4, 1024, 1024)}, 16, loss=loss, bandwidth=1e6, memory_limit=40 * MIB)
    assert describe(plan) == "stage=4"


@pytest.mark.parametrize("limit", [MIB, 25 * MIB], ids=["not even the state", "not its gradients"])
@pytest.mark.exhaustive
def test_when_nothing_fits_it_says_how_much_is_missing(limit):
    with pytest.raises(ValueError, match=r"No plan fits.*Plan\(model=4\)") as caught:
        choose(WIDE, 8, memory_limit=limit)
    missing = float(re.search(r"([\d.]+) MiB is missing", str(caught.value))[1]) * MIB
    trainer, batch = jd.distribute(mlp, TX, plan_of(model=4), memory_limit=limit), weight(8, 1024)
    assert missing == pytest.approx(
        trainer.report(trainer.init(WIDE, batch=batch), batch).memory_bytes - limit, rel=0.01
    )


def test_progress_and_ranking_give_reasons(capsys):
    plan = choose(WIDE, 8, optax.adam(0.1), memory_limit=90 * MIB, shortlist=9, progress=True, explain=True)
    out, err = capsys.readouterr()
    verdicts = {cells[0]: cells[-1] for line in out.splitlines() if len(cells := re.split(r"  +", line)) == 6}
    assert list(verdicts)[1] == describe(plan) == "model=4" and verdicts["model=4"] == "chosen"
    assert verdicts["fsdp=4"] == "fits"
    assert verdicts["data=4"] == "its state alone is 6 MiB too large"
    assert verdicts["data=2 model=2"].startswith("refused: The 2 replicas would drift")
    assert "auto_plan: model=4: " in err and "data=4" not in err


def refuse(monkeypatch, message, if_it_has=""):
    """Has the compiler raise, as a TPU's does, for the programs whose text has `if_it_has`."""
    compile = jax.stages.Lowered.compile

    def compile_or_refuse(lowered, *args, **keywords):
        if if_it_has in lowered.as_text():
            raise jax.errors.JaxRuntimeError(message)
        return compile(lowered, *args, **keywords)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_or_refuse)


OVERFLOWS = [
    "RESOURCE_EXHAUSTED: the total memory required for HLO temporaries (20.00G) exceeds available HBM (16.00G).",
    "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.00G of 16.00G hbm.",
]
KERNEL_OVERFLOW = "RESOURCE_EXHAUSTED: Allocation (size=256) would exceed memory (size=128) :: space=vmem"


@pytest.mark.parametrize(
    ("message", "verdict"),
    [(OVERFLOWS[0], "20 GiB per device, 4 GiB too large"), (KERNEL_OVERFLOW, "too large: RESOURCE_EXHAUSTED")],
)
def test_the_search_goes_on_when_the_compiler_finds_a_plan_too_large(monkeypatch, capsys, message, verdict):
    refuse(monkeypatch, message, if_it_has='"data"=4')
    assert describe(choose(NARROW, 2**14, shortlist=1, progress=True, explain=True)) != "data=4"
    out, err = capsys.readouterr()
    assert f"auto_plan: data=4: {verdict}" in err and "too large" in out and "chosen" in out


@pytest.mark.parametrize(
    ("message", "error", "expected"),
    [
        *((overflow, ValueError, "No plan fits in 16 GiB.*4 GiB is missing") for overflow in OVERFLOWS),
        (KERNEL_OVERFLOW, ValueError, "No plan fits. Under Plan.*would exceed memory"),
        ("INTERNAL: something else", jax.errors.JaxRuntimeError, "something else"),
    ],
)
def test_when_the_compiler_refuses_every_plan(monkeypatch, message, error, expected):
    refuse(monkeypatch, message)
    with pytest.raises(error, match=expected):
        choose(NARROW, 8)


def mlp_after_a_loop(params, x):
    return mlp(params, jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x))


def test_work_that_is_partly_unknown_is_said(capsys):
    choose(NARROW, 8, loss=mlp_after_a_loop, mesh={"model": 4}, progress=True, explain=True)
    out, err = capsys.readouterr()
    assert "fits, partly read" in err and "chosen, partly read" in out and "known only at run time" in out


def test_traffic_that_is_partly_unknown_gets_a_warning():
    # With the batch split over fsdp, the sum in the loop's condition is an all-reduce.
    with pytest.warns(UserWarning, match=r"(?s)could not read all of the traffic.*known only at run time"):
        choose(NARROW, 8, loss=mlp_after_a_loop, mesh={"fsdp": 4}, shortlist=1)


@pytest.mark.devices(8)
def test_fixed_sizes_rules_and_the_other_inputs():
    def loss(params, x, frozen, context):
        return context * mlp([params, frozen], x)

    rules = [("^$", jax.P())]
    options = {"frozen": NARROW[1], "context": 2.0, "accumulate": 2, "precision": "bfloat16", "rules": rules}
    plan = jd.auto_plan(loss, TX, lambda: jnp.zeros((16, 64)), weight(32, 16), mesh={"fsdp": 4, "model": 2}, **options)
    assert plan.mesh.shape["fsdp"] == 4 and list(plan.rules) == rules


@pytest.mark.cpu_only
def test_the_rough_time_of_a_plan_that_is_not_compiled():
    given = {"flops": 10.0, "memory_bandwidth": 200.0, "bandwidth": {"data": 2.0, "model": 8.0}, "latency": 0.5}
    mesh, rates = plan_of(data=2, model=2).mesh, rates_for(jax.devices(), given)
    transfers = [Transfer(("model",), "all-reduce", 4, 16), Transfer(("data", "model"), "all-reduce", 1, 16)]
    assert rough_time(mesh, rates, DeviceWork(30, 200), transfers) == (3 + 2, (2 + 2) + (0.5 + 8))


@pytest.mark.cpu_only
def test_the_limit_is_the_smallest_device_where_that_is_known():
    class Device:
        process_index, platform = 0, "tpu"

        def __init__(self, limit):
            self.memory_stats = lambda: {"bytes_limit": limit}

    assert _limit(None, [Device(80), Device(40)]) == 0.95 * 40
    assert _limit(None, jax.devices()) == float("inf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": "16GB"}, "memory_limit='16GB' must be a positive number of bytes"),
        ({"bandwidth": {"tensor": 1e9}}, "'tensor' must be one of 'data'"),
        ({"bandwidth": 0}, "bandwidth=0 must be"),
        ({"latency": -1}, "latency=-1 must be"),
        ({"shortlist": 0}, "shortlist=0 must be"),
        ({"mesh": {"data": 3}}, r"No plan for 4 devices has mesh=\{'data': 3\}"),
        ({"mesh": {"stage": 2}}, "or a staged_loss. As for this loss, its layers are not alike"),
        ({"mesh": {"data": 4}, "tx": optax.sgd(0.1)}, "No plan can run this step.*all_reduce"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        choose(NARROW, 8, **options)
