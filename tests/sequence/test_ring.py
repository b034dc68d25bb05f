"""`jd.attention` between tokens that `sequence` splits, against JAX's unfused attention on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdist as jd
from jaxdist._kernels import attention, residuals, ring, splash, tiles
from jaxdist._kernels.sequence import Method
from tests.kernels.cases import assert_like_unfused, operands, random_mask, segments, unfused, with_gradients
from tests.kernels.real_wrapper import cudnn_here
from tests.kernels.test_back_ends import use_splash
from tests.models import assert_close, plan_of, random_like

CAUSAL = {"is_causal": True}
pytestmark = pytest.mark.filterwarnings("ignore:The sequence is gathered")


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def on(**sizes):
    return jax.set_mesh(plan_of(**sizes).mesh)


def methods_of(arrays, keywords):
    program = jax.jit(functools.partial(jd.attention, **keywords)).lower(*arrays).as_text(debug_info=True)
    return attention.kernels_named_in(program)


@pytest.fixture
def fresh_traces():
    """For a test that replaces a part of the kernel, whose traces must not be shared with others."""
    attention.run_attention.clear_cache()
    with jax.default_matmul_precision(None):  # On a GPU the suite asks for a precision that the kernels do not offer.
        yield
    attention.run_attention.clear_cache()


@pytest.mark.parametrize(
    ("devices", "lengths", "keywords", "method"),
    [
        (3, (31, 31), CAUSAL | {"segment_ids": segments(31)}, Method.ZIGZAG),
        (4, (30, 21), {"scale": 0.2}, Method.RING),
        (3, (23, 23), {"local_window_size": (11, 3)}, Method.WINDOW),
        (2, (15, 15), CAUSAL | {"segment_ids": segments(15)}, Method.HEADS),
        exhaustive(4, (18, 18), CAUSAL | {"mask": random_mask(2, 1, 18, 18)}, Method.GATHER),
        exhaustive(8, (32, 32), CAUSAL | {"local_window_size": 40}, Method.ZIGZAG),
        exhaustive(3, (790, 790), CAUSAL, Method.ZIGZAG),
        exhaustive(2, (600, 600), CAUSAL | {"local_window_size": 140}, Method.WINDOW),
        exhaustive(3, (23, 23), {"local_window_size": (0, 9), "segment_ids": segments(23) > 0}, Method.WINDOW),
        exhaustive(3, (20, 14), CAUSAL, Method.HEADS),
        exhaustive(3, (20, 20), {"mask": np.arange(20) < np.array([7, 0])[:, None, None, None]}, Method.HEADS),
    ],
)
def test_it_gives_the_results_and_gradients_of_one_device(devices, lengths, keywords, method):
    with on(sequence=devices):
        assert method.value in methods_of(operands(*lengths), keywords)
        assert_like_unfused(jd.attention, operands(*lengths), keywords)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(1, 4, 13, 13), (2, 4, 1, 13)])
def test_a_bias_gets_its_gradient(shape):
    with on(sequence=3, model=2):
        assert_like_unfused(jd.attention, [*operands(13), random_like(np.empty(shape))], {})


@pytest.mark.exhaustive
@pytest.mark.parametrize("mask", [random_mask(2, 1, 13, 13), random_mask(2, 4, 13, 13)], ids=["shared", "by head"])
def test_dropout_drops_the_weights_that_it_drops_on_one_device(mask):
    keywords = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0), "broadcast_dropout": False, "mask": mask}
    expected = with_gradients(functools.partial(jd.attention, **keywords), operands(13))
    with on(sequence=3):
        assert_close(with_gradients(functools.partial(jd.attention, **keywords), operands(13)), expected)


def test_a_mask_for_each_query_gets_a_warning():
    with on(sequence=2), pytest.warns(UserWarning, match=r"gathered.*mask of shape \(1, 1, 8, 8\).*is_causal"):
        jax.eval_shape(functools.partial(jd.attention, mask=np.tri(8)), *operands(8))


@pytest.mark.parametrize(
    ("keywords", "scores"),
    [
        (CAUSAL, [8 * 8 + 3 * 2 * 4 * 4] * 4),
        exhaustive(CAUSAL | {"local_window_size": 3}, [8 * 8, *[8 * 8 + 3 * 3] * 3]),
        ({"segment_ids": np.arange(32)[None].repeat(2, 0) // 16}, [2 * 8 * 8] * 4),
    ],
)
def test_the_work_is_balanced_and_what_is_wholly_masked_is_skipped(fresh_traces, monkeypatch, keywords, scores):
    """The `vmap` stands for the trainer's over its replicas, which must not turn a branch into a select."""
    computed, attend = np.zeros(4, int), tiles.attend_partly

    def counted(x, options):
        size = x.query.shape[1] * x.key.shape[1]
        jax.debug.callback(lambda device: np.add.at(computed, int(device), size), jax.lax.axis_index("sequence"))
        return attend(x, options)

    monkeypatch.setattr(tiles, "attend_partly", counted)
    arrays = {name: x for name, x in keywords.items() if name == "segment_ids"}
    with on(sequence=4):
        mapped = jax.vmap(lambda given, arrays: jd.attention(*given, **keywords | arrays))
        jax.block_until_ready(jax.jit(mapped)(operands(32), arrays))
        jax.effects_barrier()
    assert computed.tolist() == scores


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "keywords", [CAUSAL | {"segment_ids": segments(96)}, exhaustive({"local_window_size": (20, 0)})]
)
def test_the_ring_around_cudnn(fresh_traces, monkeypatch, keywords):
    monkeypatch.setattr(ring, "platform", lambda: "gpu")
    halves = [jnp.asarray(x, jnp.bfloat16) for x in operands(96)]
    with cudnn_here(), on(sequence=3):
        assert methods_of(halves, keywords)[1:] == ("with cuDNN",)
        assert_like_unfused(jd.attention, halves, keywords, tolerance=2**-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("keywords", [CAUSAL | {"segment_ids": segments(530, 1)}, {"local_window_size": (150, 0)}])
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="A GPU rounds float32 products at the default precision.")
def test_the_ring_around_splash_attention(fresh_traces, monkeypatch, keywords):
    use_splash(monkeypatch)
    arrays = operands(530, heads=2, key_heads=1, examples=1)
    with on(sequence=2):
        assert methods_of(arrays, keywords)[1:] == ("with splash attention",)
        assert_like_unfused(jd.attention, arrays, keywords)


@pytest.mark.cpu_only
def test_it_lowers_for_a_tpu_without_a_forward_kernel_in_the_backward_pass(fresh_traces, monkeypatch):
    monkeypatch.setitem(attention._FUSED, "cpu", splash)
    halves = [jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in operands(512, key_heads=1, features=64)]
    with on(sequence=2):
        gradient = jax.jit(jax.grad(lambda *x: jd.attention(*x, is_causal=True).sum(), (0, 1, 2)))
        program = gradient.trace(*halves).lower(lowering_platforms=("tpu",)).as_text()
    # Each pass has a kernel for the device's own keys, and one for those that come by.
    assert [program.count(f'kernel_name = "splash_mha_{name}') for name in ("fwd", "dq", "dkv")] == [2, 2, 2]


def test_a_kernel_that_saves_something_else_is_refused():
    with pytest.raises(NotImplementedError, match="cannot tell its result and its logsumexp"):
        jax.eval_shape(lambda *x: residuals.forward(unfused, x), *operands(8))


@pytest.mark.exhaustive
def test_a_gradient_of_a_gradient_survives_the_packed_messages(fresh_traces, monkeypatch):
    def penalty(attend, query, key, value):
        return (jax.grad(lambda key: jnp.sin(attend(query, key, value)).sum())(key) ** 2).sum()

    monkeypatch.setattr(ring, "platform", lambda: "gpu")
    arrays = operands(8, key_heads=1)
    expected = jax.jit(jax.grad(functools.partial(penalty, unfused), (0, 1, 2)))(*arrays)
    with on(sequence=2):
        assert_close(jax.jit(jax.grad(functools.partial(penalty, jd.attention), (0, 1, 2)))(*arrays), expected, 1e-4)
