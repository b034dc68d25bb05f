"""Settings whose effect depends on the GPU: the precision, the compiler's options, and the limits on memory."""

import math
import re
import warnings

import jax
import jax.numpy as jnp
import pytest

import jaxdist as jd
from benchmarks.absent_gpu import absent_gpus, description_of, h200s
from tests.gpu.gpt import ADAMW, weight

GIB = 2**30


def loss_fn(w, x):
    return jnp.tanh(x @ w).astype(jnp.float32).mean()


def one_t4():
    """JAX's plugin describes no T4. Its predecessor, the V100, lacks bfloat16 too."""
    text = re.sub(r"major: 7(\s*minor: \d+)?", "major: 7 minor: 5", description_of("Tesla V100"))
    return jd.data_parallel(devices=absent_gpus(text.replace("V100-SXM2-16GB", "T4"), 1))


def program_of(trainer):
    x = weight(512, 512)
    return trainer.lower(trainer.init(x, batch=x), x).compile().as_text()


def matmul_types(trainer):
    return set(re.findall(r"= \(?(\w+)\[512,512\].*__cublas", program_of(trainer)))


def test_a_t4_runs_bfloat16_in_float32_so_float16_is_advised():
    with pytest.warns(UserWarning, match='a Tesla T4 has none.*Use precision="float16"'):
        trainer = jd.distribute(loss_fn, ADAMW, one_t4(), precision="bfloat16")
    assert matmul_types(trainer) == {"f32"}
    with warnings.catch_warnings(action="error"):
        assert matmul_types(jd.distribute(loss_fn, ADAMW, one_t4(), precision="float16")) == {"f16"}
        jd.distribute(loss_fn, ADAMW, jd.data_parallel(devices=h200s()), precision="bfloat16")


def test_a_models_own_bfloat16_is_warned_of_on_a_t4():
    def in_bfloat16(w, x):
        return jax.jit(loss_fn)(w.astype(jnp.bfloat16), x.astype(jnp.bfloat16))

    with pytest.warns(UserWarning, match="The model has bfloat16 matmuls, but a Tesla T4 has none"):
        program_of(jd.distribute(in_bfloat16, ADAMW, one_t4()))
    with warnings.catch_warnings(action="error"):
        program_of(jd.distribute(loss_fn, ADAMW, one_t4()))
        assert matmul_types(jd.distribute(in_bfloat16, ADAMW, one_t4(), precision="float16")) == {"f16"}


def test_a_step_that_does_not_fit_a_t4_is_advised_float16():
    trainer, x = jd.distribute(loss_fn, ADAMW, one_t4(), memory_limit=2**20), weight(512, 512)
    with pytest.raises(ValueError, match="try precision='float16'"):
        trainer.step(trainer.init(x, batch=x), x)


def test_a_compiler_option_changes_the_program():
    plan = jd.data_parallel(devices=h200s()[:1])
    with_triton, without = (
        program_of(jd.distribute(loss_fn, ADAMW, plan, precision="bfloat16", compiler_options=options))
        for options in (None, {"xla_gpu_enable_triton_gemm": False})
    )
    assert with_triton.count("__cublas") < without.count("__cublas")
    with pytest.raises(ValueError, match=r"'xla_gpu_enable_tritons', which XLA does not know .* on gpu"):
        jd.distribute(loss_fn, ADAMW, plan, compiler_options={"xla_gpu_enable_tritons": False})


def init_with_weights_of(gib, **options):
    """Adam's state is twice as large. Whatever is refused is refused before it is made."""
    trainer = jd.distribute(loss_fn, ADAMW, jd.data_parallel(devices=h200s()[:1]), **options)
    return trainer.init(lambda: jnp.zeros((gib * 2**12, 2**16)))


def give_cards_memory(monkeypatch, capacity):
    monkeypatch.setattr(type(h200s()[0]), "memory_stats", lambda device: {"bytes_limit": capacity})


def test_offloading_beyond_the_pinned_pool_names_its_variable(monkeypatch):
    give_cards_memory(monkeypatch, math.inf)
    with pytest.raises(
        ValueError, match=r"keeps 80.* GiB .* at most 64.* GiB.*XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=16\d "
    ):
        init_with_weights_of(40, offload=True)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "8")
    with pytest.raises(ValueError, match=r"keeps 10.* GiB .* at most 8.* GiB"):
        init_with_weights_of(5, offload=True)


def test_the_advice_to_offload_names_that_variable_where_it_is_needed(monkeypatch):
    give_cards_memory(monkeypatch, 100 * GIB)
    with pytest.raises(ValueError, match=r"fit with offload=True and XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=16\d in the"):
        init_with_weights_of(40)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "200")
    with pytest.raises(ValueError, match="fit with offload=True, or"):
        init_with_weights_of(40)


@pytest.mark.parametrize("variable", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_refusal_says_how_to_give_jax_more_of_the_card(monkeypatch, variable):
    give_cards_memory(monkeypatch, 50 * GIB)
    with pytest.raises(ValueError, match="state alone needs") as whole_card:
        init_with_weights_of(20)
    assert "MEM_FRACTION" not in str(whole_card.value)
    monkeypatch.setenv(variable, "0.5")
    with pytest.raises(ValueError, match=f"only 50% of this GPU's memory. For 90.* GiB, set {variable}=0.9 "):
        init_with_weights_of(20)
