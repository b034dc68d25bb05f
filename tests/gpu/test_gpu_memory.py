"""What a memory limit and offloading save in programs that are compiled for H200s."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdist as jd
from benchmarks.absent_gpu import h200s
from jaxdist._report.work import read_work
from tests.gpu.gpt import ADAMW, GPT, weight
from tests.mixture import expert_shapes, gated


def test_listed_layers_under_fsdp_gather_their_weights_again():
    model = GPT(layers=32, width=2048, words=4096, rows=8, length=128, is_scanned=False)
    whole = sum(4 * x.size for x in jax.tree.leaves(model.params))
    report = model.report({"fsdp": 8}, memory_limit=(3 / 8 + 0.25) * whole)
    assert report.fit[1:] == (True, False, 1, 0, 1)
    assert report.memory["temporaries"] <= 0.2 * whole


@pytest.mark.parametrize("sizes", [{"data": 2}, {"fsdp": 2, "model": 2}], ids=str)
def test_offloading_saves_most_of_the_optimizers_state(sizes):
    model = GPT(layers=6, width=1024, words=4096, rows=8, length=128, is_scanned=False)
    plain, offloaded = (model.report(sizes, offload=flag) for flag in (False, True))
    assert offloaded.offloaded == pytest.approx(plain.memory["opt_state"], abs=64)
    # What stays is the state of the two weights that are on their way, and all of the gradient.
    assert plain.memory_bytes - offloaded.memory_bytes >= 0.7 * offloaded.offloaded


@pytest.mark.parametrize("case", ["rounds", "the whole batch", "padded stages", "float16"])
def test_nothing_is_computed_on_the_host_or_left_on_the_device(case):
    def loss_fn(stack, x):
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)
        return jnp.sqrt(x.var()) if case == "the whole batch" else x.mean()

    tx = optax.chain(optax.adam(0.1), jd.average_parameters(every=4)) if case == "rounds" else ADAMW
    sizes = {"stage": 2, "pad_layers": True} if case == "padded stages" else {}
    plan = jd.hybrid_parallel(**sizes, devices=h200s()[:2])
    trainer = jd.distribute(loss_fn, tx, plan, offload=True, precision=case if case == "float16" else None)
    state = trainer.init(weight(3, 512, 512), batch=(batch := weight(16, 512)))
    compiled = trainer.lower(state, batch).compile()
    assert compiled.memory_analysis().host_alias_size_in_bytes == trainer.report(state, batch).offloaded >= 2**22
    assert "HostExecute" not in compiled.as_text() and "host_execute" not in compiled.as_text()


def test_32_experts_take_their_useful_operations_and_only_tokens_travel():
    count, width, hidden, tokens = 32, 1024, 2048, 8 * 4096

    def loss_fn(params, batch):
        gates, choices = jax.lax.top_k(jax.nn.softmax(batch @ params["router"]), 2)
        return (jd.experts(gated, params["experts"], batch * params["scale"], choices, gates) ** 2).mean()

    params = {"experts": expert_shapes(count, width, hidden), "router": weight(width, count), "scale": weight()}
    trainer = jd.distribute(loss_fn, ADAMW, jd.hybrid_parallel(expert=8, devices=h200s()), precision="bfloat16")
    state = trainer.init(params, batch=(batch := weight(tokens, width)))
    report, work = trainer.report(state, batch), read_work(trainer.lower(state, batch).compile().as_text())
    assert 1 <= work.flops / (6 * 3 * width * hidden * 2 * tokens / 8) <= 1.15 and not work.unread
    there_and_back = 2 * 2 * (2 * tokens / 8) * 2 * width * 7 / 8  # in both passes, in bfloat16
    assert 1 <= report.bytes_per_step / there_and_back <= 1.15
    assert report.memory["params"] == pytest.approx(4 * (3 * count * width * hidden + width * count) / 8, abs=8)


def test_the_packing_of_many_leaves_is_compiled_away(monkeypatch):
    model = GPT(layers=4, width=1024, words=4096, rows=8, length=128, is_scanned=False)
    unpacked = model.report({"data": 2})
    monkeypatch.setattr("jaxdist._execution.packing.MANY_ARRAYS", 0)
    packed = model.report({"data": 2})
    assert (packed.memory, packed.bytes_per_step) == (unpacked.memory, unpacked.bytes_per_step)
