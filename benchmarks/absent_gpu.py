"""GPUs that are not there. Programs can be compiled for them, from shapes, but not run. It needs `jax[cuda12]`."""

import functools
import mmap
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

XLA_FLAGS = "--xla_gpu_mock_custom_calls --xla_gpu_autotune_level=0"


@functools.cache
def h200s(nodes: int = 1) -> Sequence[Any]:
    """Eight in each node. Call it before JAX starts."""
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_FLAGS"] = XLA_FLAGS
    description = description_of("NVIDIA H200")
    _leave_cudnn_opaque()
    _pretend_host_memory()
    return absent_gpus(description, 8, nodes)


def absent_gpus(description: str, count: int, nodes: int = 1) -> Sequence[Any]:
    """`count` GPUs in each node, all as `description` says."""
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"{nodes}x1x{count}"
    ).devices


@functools.cache
def description_of(card: str) -> str:
    """XLA's description of the card whose name begins with `card`. It is a text within JAX's CUDA plugin."""
    plugin = next(Path(sysconfig.get_path("purelib")).glob("jax_plugins/*/xla_cuda_plugin.so"), None)
    if plugin is None:
        raise SystemExit('This needs the compiler in JAX\'s CUDA plugin. Run pip install "jax[cuda12]".')
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        if (name := contents.find(f'device_description_str: "{card}'.encode())) < 0:
            raise ValueError(f"JAX's CUDA plugin describes no card whose name begins with {card!r}.")
        return contents[contents.rfind(b"gpu_device_info {", 0, name) : contents.find(b"\0", name)].decode()


def _pretend_host_memory() -> None:
    """An absent card lists no memories, so JAX would forget that an array is on the host, and then miss it there."""
    from jax._src.interpreters import pxla

    class OnHost(jax.NamedSharding):
        memory_kind = "pinned_host"

        def __eq__(self, other: Any) -> bool:
            return isinstance(other, OnHost) and (self.mesh, self.spec) == (other.mesh, other.spec)

        def __hash__(self) -> int:
            return hash((self.mesh, self.spec, self.memory_kind))

    def unless_on_host(check: Any, executable: Any, shardings: Any, *others: Any) -> Any:
        return shardings if any(isinstance(x, OnHost) for x in shardings) else check(executable, shardings, *others)

    jax.NamedSharding.with_memory_kind = lambda self, kind: OnHost(self.mesh, self.spec)
    for name in "_maybe_get_and_check_in_shardings", "_maybe_get_and_check_out_shardings":
        setattr(pxla, name, functools.partial(unless_on_host, getattr(pxla, name)))


def _leave_cudnn_opaque() -> None:
    """cuDNN builds its kernels only beside a card. Under another name they stay calls, without their workspace."""
    from jax._src.cudnn import fused_attention_stablehlo as wrapper

    from jaxdist._kernels import cudnn

    vars(wrapper).update(
        check_cudnn_version=lambda: 91200,
        check_compute_capability=lambda least: float(least) <= 9,
        is_cuda_compute_capability_equal="9.0".__eq__,
        get_custom_call_name=lambda _bias, _dropout, is_backward, *_, **__: f"opaque_attention_{int(is_backward)}",
    )
    cudnn.compute_capability = lambda: 9
