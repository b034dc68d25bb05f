"""The code around the fused kernels. Splash attention runs in Pallas's interpreter, and cuDNN has a stand-in."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdist as jd
from jaxdist._kernels import attention, cudnn, splash
from tests.kernels.cases import assert_like_unfused, operands, random_mask, segments
from tests.models import plan_of, random_like


@pytest.fixture
def use(monkeypatch):
    """Makes `jd.attention` take a back end on this platform, and returns the list of that back end's calls."""

    def use(module, attend):
        calls = []
        kernel = types.SimpleNamespace(
            NAME=module.NAME, lacks=module.lacks, attend=lambda x, options: calls.append(x) or attend(x, options)
        )
        monkeypatch.setitem(attention._FUSED, jax.default_backend(), kernel)
        return calls

    attention.run_attention.clear_cache()
    # On a GPU the suite asks for the highest precision, which the kernels do not offer.
    with jax.set_mesh(plan_of().mesh), jax.default_matmul_precision(None):
        yield use
    attention.run_attention.clear_cache()


@pytest.fixture
def cudnn_calls(use, monkeypatch):
    """On a GPU the real kernel runs. Elsewhere JAX's unfused attention does, if the call keeps to cuDNN's rules."""

    def stand_in(query, key, value, mask=None, local_window_size=None, is_causal=False, **keywords):
        assert query.dtype == jnp.bfloat16 and (local_window_size is None or (is_causal and mask is None))
        assert query.shape[1] % 2 == key.shape[1] % 2 == 0
        poison = 0
        if mask is not None:
            assert mask.shape == (len(query), query.shape[2], query.shape[1], key.shape[1])
            poison = jnp.where(mask.any(-1).all(), 0, jnp.nan)
        keywords |= {"mask": mask, "local_window_size": local_window_size, "is_causal": is_causal}
        wide = (x.astype(float) for x in (query + poison, key, value))
        return jax.nn.dot_product_attention(*wide, **keywords).astype(query.dtype)

    if jax.default_backend() != "gpu":
        monkeypatch.setattr(cudnn, "_fused", stand_in)
        monkeypatch.setattr(cudnn, "compute_capability", lambda: 9)
    return use(cudnn, cudnn.attend)


def halves(arrays):
    return [jnp.asarray(x, jnp.bfloat16) for x in arrays]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("lengths", "keywords"),
    [
        ((33, 20), {"scale": 0.2}),
        ((33, 33), {}),
        ((33, 33), {"is_causal": True}),
        ((33, 33), {"local_window_size": (5, 0)}),
        ((33, 33), {"local_window_size": (5, 2)}),
        ((33, 33), {"is_causal": True, "segment_ids": segments(33)}),
        ((33, 17), {"is_causal": True}),
        ((32, 32), {"is_causal": True, "mask": random_mask(2, 1, 32, 32)}),
    ],
)
def test_what_cudnn_is_given(cudnn_calls, lengths, keywords):
    assert_like_unfused(jd.attention, halves(operands(*lengths)), keywords, tolerance=2**-4)
    assert cudnn_calls


@pytest.mark.parametrize(
    ("arrays", "keywords", "reason"),
    [
        (operands(32), {}, "float32 operands"),
        (halves(operands(32, features=12)), {}, "heads of size 12"),
        (halves(operands(1, 32)), {}, "fewer than 16 tokens"),
        (halves(operands(32)), {"bias": random_like(np.empty((32, 32)))}, "a bias"),
        (halves(operands(32)), {"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)}, "dropout"),
        (operands(32), {"precision": "highest"}, "a precision of its own"),
        (halves(operands(2**14)), {"local_window_size": 3}, "a mask, segments or a window of this size"),
    ],
)
def test_what_cudnn_lacks_runs_in_blocks_and_says_why(cudnn_calls, arrays, keywords, reason):
    with jax.default_matmul_precision(None):
        program = jax.jit(functools.partial(jd.attention, **keywords)).lower(*arrays).as_text(debug_info=True)
    assert attention.kernels_named_in(program) == (f"in blocks, as cuDNN is not for {reason}",)
    assert not cudnn_calls


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("lengths", "keywords"),
    [
        ((200, 200), {"is_causal": True, "scale": 0.2}),
        ((200, 200), {"local_window_size": (20, 3), "segment_ids": segments(200)}),
        ((130, 140), {}),
    ],
)
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="A GPU rounds float32 products at the default precision.")
def test_splash_attention_gives_the_same(use, lengths, keywords):
    calls = use(splash, functools.partial(splash.attend, interpret=jax.default_backend() != "tpu"))
    assert_like_unfused(jd.attention, operands(*lengths), keywords)
    assert calls
