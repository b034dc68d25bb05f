"""The suite's time goes into compiling tiny programs, so most tests do without XLA's optimisations.

Those marked `optimized` are compiled as a user's programs are. They cover every axis, strategy and precision, and all
claims about memory.

The suite runs on 8 host devices, unless JAX_PLATFORMS names an accelerator. `--devices 1` rehearses that on the host.
"""

import collections
import gc
import math
import os
import random

import jax
import pytest

from tests.seed import SEED

# These folders need programs or libraries of their own. .ci/run has them.
collect_ignore = ["clusters", "cudnn", "gpu", "pytorch", "tpu", "zoo"]

FULL_SET = 8
PLATFORMS = (os.environ.setdefault("JAX_PLATFORMS", "cpu") or "cpu").split(",")
ON_HOST = PLATFORMS[0] == "cpu"

jax.config.update("jax_disable_most_optimizations", True)
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, which the collector would search again and again.


def pytest_addoption(parser):
    parser.addoption("--devices", type=int, default=FULL_SET, help="how many host devices to run on")


def pytest_configure(config):
    # Many tests give stages a list, or an odd number of layers, on purpose. Those of this warning ask for it.
    config.addinivalue_line("filterwarnings", "ignore:The layers' weights move")
    jax.config.update("jax_num_cpu_devices", config.getoption("devices"))
    if ON_HOST:
        jax.config.update("jax_platforms", "cpu")
    else:
        _configure_accelerator()

    # The older code generator of jax 0.10 compiles in half the time. It can be chosen only for a whole process, so on
    # that version `pytest -m optimized` is what runs with nothing but the defaults.
    if jax.__version_info__ < (0, 11) and not config.getoption("markexpr").startswith("optimized"):
        _add_xla_flag("--xla_cpu_use_fusion_emitters=false")

    # Asking about the devices starts JAX, so it comes after every setting.
    if not ON_HOST and jax.default_backend() == "cpu":
        raise pytest.UsageError(f"JAX_PLATFORMS names {PLATFORMS[0]}, but JAX found no such device.")
    if jax.device_count() < FULL_SET:
        config.pluginmanager.import_plugin("tests.devices")


def _configure_accelerator():
    if "cpu" not in PLATFORMS:  # Callbacks need a host device beside the accelerator.
        jax.config.update("jax_platforms", ",".join([*PLATFORMS, "cpu"]))
    # Otherwise the first of xdist's workers takes three quarters of the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Some tests compare two runs bit for bit, and a GPU's scatters otherwise add in any order.
    _add_xla_flag("--xla_gpu_deterministic_ops=true")
    # A GPU rounds the operands of float32 matmuls. Asking JAX for the highest precision would stop that, but would also
    # switch off the trainer's mixed precision. NVIDIA's libraries have a switch of their own, so they get all matmuls.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    _add_xla_flag("--xla_gpu_enable_triton_gemm=false")


def _add_xla_flag(flag):
    os.environ["XLA_FLAGS"] = f"{flag} {os.environ.get('XLA_FLAGS', '')}"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sweep(every=n)`, one case in n runs by default, and the others are `wider`."""
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    for name, cases in sweeps.items():
        every = cases[0].get_closest_marker("sweep").kwargs["every"]
        # Each test has its own generator, so a seed picks the same cases whichever other tests are collected.
        random.Random(f"{SEED} {name}").shuffle(cases)
        for case in cases[math.ceil(len(cases) / every) :]:
            case.add_marker("wider")


@pytest.hookimpl(trylast=True)  # after pytest's own header
def pytest_sessionstart(session):
    # `-q` would hide a line from `pytest_report_header`.
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        reporter.write_line(f"sweeps are sampled with JAXDIST_SEED={SEED}")


def pytest_sessionfinish():
    # At exit the collector would search every cached program, for longer than xdist waits for a worker.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") and not ON_HOST:
        pytest.skip("describes host devices")


@pytest.fixture(autouse=True)
def optimizations(request):
    jax.config.update("jax_disable_most_optimizations", request.node.get_closest_marker("optimized") is None)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
