"""Float8, the owners of Muon's matrices and quantized weights, in parts of Llama 3 8B that are compiled for H200s."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import qwix

import jaxdist as jd
from benchmarks import llama
from benchmarks.absent_gpu import h200s
from tests.gpu.test_gpu_llama import RATES

VOCABULARY, GIB = 32_768, 2**30


def report_of(mesh, loss_fn, tx, params, batch, frozen=None, **options):
    plan = jd.hybrid_parallel(**{"data": 1} | mesh, devices=h200s())
    trainer = jd.distribute(loss_fn, tx, plan, **{"precision": "bfloat16"} | options)
    state = trainer.init(params, frozen=frozen, batch=batch)
    return trainer.report(state, batch, rates=RATES), lambda: trainer.lower(state, batch).compile().as_text()


def test_float8_reaches_cublas_and_saves_time_memory_and_traffic():
    arguments = {"fsdp": 8}, llama.loss, llama.TX, llama.weights(8, VOCABULARY), llama.batch(8)
    (report, text), (in_bfloat16, _) = report_of(*arguments, precision="float8"), report_of(*arguments)
    assert "__cublas$lt$matmul$f8" in text()
    assert [x.reason for x in report.matmuls if x.dtype != "float8"] == ["attention", "attention", "the head"]
    assert report.seconds <= 0.85 * in_bfloat16.seconds and report.memory_bytes < in_bfloat16.memory_bytes
    in_layers = [
        x for x in report.collectives if x.kind == "all-gather" and x.trips and x.trips > 1 and x.bytes > 2**20
    ]
    assert in_layers and all("float8" in x.dtype and "bfloat16" not in x.dtype for x in in_layers)


def muon_report(mesh, layers, **options):
    params = llama.weights(layers, VOCABULARY, is_scanned=False)
    labels = jax.tree.map(lambda x: "muon" if x.ndim == 2 and max(x.shape) < VOCABULARY else "adamw", params)
    optimizer = optax.partition({"muon": optax.contrib.muon(1e-3), "adamw": optax.adamw(3e-4)}, labels)
    tx = optax.chain(jd.all_reduce(), optax.clip_by_global_norm(1.0), optimizer)
    return report_of(mesh, llama.loss, tx, params, llama.batch(8), **options)[0]


@pytest.mark.parametrize(
    ("mesh", "layers", "gigabytes"),
    [({"fsdp": 8}, 8, 9.6), ({"data": 2, "fsdp": 4}, 6, None)],
    ids=str,
)
def test_each_device_does_an_even_share_of_muon(mesh, layers, gigabytes):
    report = muon_report(mesh, layers)
    sides = [sorted(x.shape) for x in jax.tree.leaves(llama.weights(layers, is_scanned=False)["layers"]) if x.ndim == 2]
    even_share = sum(5 * 2 * (2 * m * m * n + m**3) for m, n in sides) / 8
    assert even_share <= report.optimizer_flops <= 1.15 * even_share
    assert gigabytes is None or report.bytes_per_step <= gigabytes * 1e9


class Adapted:
    """A frozen matrix with a low-rank adapter, for the right side of `@`."""

    def __init__(self, weight, adapter):
        self.weight, self.adapter = weight, adapter

    def __rmatmul__(self, x):
        weight = qwix.dequantize(self.weight) if isinstance(self.weight, qwix.QArray) else self.weight
        return x @ weight + x @ self.adapter[0] @ self.adapter[1]


def with_adapters(params, tokens, frozen):
    pairs = zip(frozen["layers"], params, strict=True)
    layers = [base | {name: Adapted(base[name], adapter) for name, adapter in own.items()} for base, own in pairs]
    return llama.loss(frozen | {"layers": layers, "embedding": frozen["embedding"].astype("float32")}, tokens)


@functools.cache
def lora_report(base, axis, layers=1):
    def stored(path, x):
        is_quantized = base != "bfloat16" and x.ndim == 2 and path[0].key == "layers"
        return (
            qwix.quantize(x, base, channelwise_axes=[1], tiled_axes={0: 64}) if is_quantized else x.astype("bfloat16")
        )

    def adapter(x):
        return [x.update(shape=(x.shape[0], 16)), x.update(shape=(16, x.shape[1]))]

    weights = llama.weights(layers, VOCABULARY, is_scanned=False)
    params = [{name: adapter(x) for name, x in layer.items() if x.ndim == 2} for layer in weights["layers"]]
    frozen = jax.eval_shape(functools.partial(jax.tree.map_with_path, stored), weights)
    return report_of({axis: 8}, with_adapters, llama.TX, params, jax.ShapeDtypeStruct((8, 2049), jnp.int32), frozen)[0]


def test_an_nf4_base_is_split_as_floats_are():
    report = lora_report("nf4", "model", layers=2)
    assert report.memory_bytes <= 3.4 * GIB and report.bytes_per_step <= 3.1 * GIB
    assert report.memory["frozen"] < 0.13 * GIB


def test_an_nf4_base_is_gathered_in_four_bits_and_widened_one_layer_at_a_time():
    def of_two_more_layers(base):
        small, large = lora_report(base, "fsdp"), lora_report(base, "fsdp", layers=3)
        return large.bytes_per_step - small.bytes_per_step, large.memory_bytes - small.memory_bytes

    (sent, held), (sent_in_bfloat16, held_in_bfloat16) = map(of_two_more_layers, ("nf4", "bfloat16"))
    assert sent < 0.3 * sent_in_bfloat16
    assert held < held_in_bfloat16 - 0.5 * GIB  # Two layers take 0.81 GiB in bfloat16, and 0.23 in NF4.
