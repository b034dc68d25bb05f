"""The real cuDNN, for cards that are not there. It chooses an engine and builds its kernels, but nothing runs.

XLA can describe a card to cuDNN in place of asking the driver. cuDNN still hands what NVRTC has compiled to the driver,
so a stand-in for the driver, made here with the C compiler, accepts that.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as wrapper

from benchmarks.absent_gpu import XLA_FLAGS, absent_gpus, description_of
from jaxdist._kernels import attention, cudnn

# For each generation, a card that JAX's plugin describes, and the compute capability to give it. The plugin has no Ada,
# whose limits are those of an RTX A6000.
CARDS = {
    "Ampere": ("NVIDIA A100-SXM4-80GB", (8, 0)),
    "Ada": ("NVIDIA RTX A6000", (8, 9)),
    "Hopper": ("NVIDIA H200", (9, 0)),
    "Blackwell": ('NVIDIA B200"', (10, 0)),
    "RTX Blackwell": ("NVIDIA RTX PRO 6000", (12, 0)),
}
_REFUSALS = cudnn.refusal  # They are remembered without the card, since a process has only one kind.
_LIBRARIES = Path(sysconfig.get_path("purelib"), "nvidia/cudnn/lib")

# The stand-in has no device. It says so to whoever asks for one, and otherwise reports success.
_DRIVER = """
#include <dlfcn.h>
enum { SUCCESS = 0, NO_DEVICE = 100 };
static int no_device() { return NO_DEVICE; }
static int explain(const char **text) { *text = "this driver is a stand-in"; return SUCCESS; }
static int find(const char *name, void **function) {
    void *own = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    *function = own ? own : (void *)no_device;
    return SUCCESS;
}
int cuInit() { return NO_DEVICE; }
int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cuGetErrorName(int code, const char **text) { return explain(text); }
int cuGetErrorString(int code, const char **text) { return explain(text); }
int cuGetProcAddress(const char *name, void **function) { return find(name, function); }
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    if (status) *status = SUCCESS;
    return find(name, function);
}
"""
_GIVES_A_HANDLE = re.compile(r"cu(Module|Library)Load.*|cu(Module|Kernel)GetFunction|cuLibraryGetKernel")


def load_cudnn(*, has_nvrtc=True):
    """Loads the driver's stand-in and cuDNN, which XLA then finds by name. Call it before JAX starts."""
    jax.config.update("jax_platforms", "cpu")
    deviceless = "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
    os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} {deviceless}"
    _load_library("libcuda.so.1", _driver_source())
    if not has_nvrtc:  # An empty library of its name hides the installed one.
        _load_library("libnvrtc.so.12", "")
    ctypes.CDLL(str(_LIBRARIES / "libcudnn.so.9"), ctypes.RTLD_GLOBAL)


def _load_library(name, source):
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", f"{folder}/{name}", "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(f"{folder}/{name}", ctypes.RTLD_GLOBAL)


def _driver_source():
    """C code that defines every function of the driver that cuDNN's core and its attention engines name."""
    names = set()
    for part in "graph", "engines_runtime_compiled":
        contents = (_LIBRARIES / f"libcudnn_{part}.so.9").read_bytes()
        names.update(name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", contents))
    lines = [
        f"int {name}(void **handle) {{ *handle = (void *)8; return SUCCESS; }}"
        if _GIVES_A_HANDLE.fullmatch(name)
        else f"int {name}() {{ return SUCCESS; }}"
        for name in sorted(names)
        if f" {name}(" not in _DRIVER
    ]
    return "\n".join([_DRIVER, *lines])


def _cudnn_version():
    return tuple(map(int, metadata.version("nvidia-cudnn-cu12").split(".")[:3]))


@functools.cache
def _devices(generation):
    card, (major, minor) = CARDS[generation]
    text = re.sub(r'\n *(dnn|driver)_version: "[^"]*"', "", description_of(card))
    capability = f"cuda_compute_capability {{ major: {major} minor: {minor}"
    text = re.sub(r"cuda_compute_capability \{\s*major: \d+(\s*minor: \d+)?", capability, text)
    versions = f'dnn_version: "{".".join(map(str, _cudnn_version()))}" driver_version: "13.0.0"'
    return absent_gpus(text.replace("{", "{ " + versions, 1), 4)


@contextlib.contextmanager
def cards(generation):
    """Gives four absent cards, and has JAX's wrapper and the library take the first for this machine's own."""
    devices, (_, capability), (major, minor, patch) = _devices(generation), CARDS[generation], _cudnn_version()

    def parsed(text):
        return tuple(map(int, text.split(".")))

    answers = {
        "check_cudnn_version": lambda: 10000 * major + 100 * minor + patch,
        "check_compute_capability": lambda least: capability >= parsed(least),
        "is_cuda_compute_capability_equal": lambda other: capability == parsed(other),
    }
    attention.run_attention.clear_cache()
    _REFUSALS.cache_clear()
    with mock.patch.multiple(wrapper, **answers), mock.patch.object(cudnn, "local_device", lambda: devices[0]):
        yield devices
