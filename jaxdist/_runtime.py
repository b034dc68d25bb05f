"""Starting JAX: host devices, back ends, and joining the other processes of a job."""

import dataclasses
import importlib.util
import json
import operator
import os
from typing import Any, Protocol

import jax

from jaxdist._host import calm_scheduler

BACKENDS = {"auto": None, "threaded": "cpu", "gloo": "cpu", "mpi": "cpu", "nccl": "gpu", "tpu": "tpu"}
_LAUNCH_VARIABLE = "JAXDIST_LAUNCH"


class Settings(Protocol):
    """The part of a `DistributedTrainingConfig` that concerns the runtime."""

    @property
    def backend(self) -> str: ...
    @property
    def num_workers(self) -> int | None: ...
    def check_rank(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class Job:
    """A process's place in its job, and the keywords with which `jax.distributed.initialize` joins it."""

    rank: int
    size: int
    keywords: dict[str, Any]
    devices_per_process: int | None = None

    def environment(self) -> dict[str, str]:
        return {_LAUNCH_VARIABLE: json.dumps(dataclasses.asdict(self))}


def simulate_devices(n: int) -> None:
    """Makes JAX run on `n` host devices. Call it before any array exists.

    In a job, `n` counts this process's devices, and `jaxdist launch --devices-per-process` overrides it.

    Args:
        n: The number of host (CPU) devices.
    """
    if isinstance(n, bool) or not hasattr(n, "__index__") or n < 1:
        raise ValueError(f"simulate_devices needs a whole number of devices, at least 1, but got {n!r}.")
    job = current_job()
    n = (job and job.devices_per_process) or operator.index(n)
    if not _started():
        jax.config.update("jax_num_cpu_devices", n)
        jax.config.update("jax_platforms", "cpu")
    elif (jax.default_backend(), jax.local_device_count()) != ("cpu", n):
        raise RuntimeError(
            f"simulate_devices({n}) came too late: JAX has already started with {jax.local_device_count()} "
            f"{jax.default_backend()} device(s). Call it right after the imports, before any array is made; "
            "in a notebook, restart the kernel first."
        )


def initialize(config: Settings | None = None) -> None:
    """Joins the job that `jaxdist launch`, SLURM, Open MPI or a TPU pod started. Call it before any array exists.

    In a lone process it contacts no one, and a second call only checks that `config` fits the running job.

    Args:
        config: a `DistributedTrainingConfig`. A back end that it names is started, or reported as not available.
            On host devices, its `num_workers` are made unless their number has been set already.
    """
    backend = "auto" if config is None else config.backend
    job = current_job()
    _require_available(backend, job)
    if config is not None and BACKENDS[backend] == "cpu" and not _started():
        _use_host_devices(config, job.size if job else 1)
    if not jax.distributed.is_initialized():
        if job is not None and _started():
            raise RuntimeError(
                f"This process is one of a job of {job.size}, but JAX has already started without the others. "
                "Call jaxdist.initialize() right after the imports, before any array is made."
            )
        if job is not None:
            calm_scheduler()
            jax.distributed.initialize(**job.keywords)
        elif backend == "tpu" and not _started():
            jax.distributed.initialize()  # Only the metadata server tells a TPU VM about its pod.
    _require_running(backend)
    if config is not None:
        config.check_rank()


def process_rank() -> int:
    """This process's index. Asking JAX before the job is joined would start it alone, and every answer would be 0."""
    if jax.distributed.is_initialized():
        return jax.process_index()
    job = current_job()
    return job.rank if job else 0


def require_joined() -> None:
    """Refuses to go on as one of several unconnected copies, which is what a script without `initialize` is."""
    job = current_job() if _LAUNCH_VARIABLE in os.environ else None
    if job is not None and job.size > 1 and not jax.distributed.is_initialized():
        raise RuntimeError(
            f"This process is one of a job of {job.size}, but has not joined the others, so each would train alone. "
            "Call jaxdist.initialize() right after the imports."
        )


def current_job() -> Job | None:
    """The job that the environment describes. JAX's own detection may query a server, so it runs only on this sign."""
    env = os.environ
    if _LAUNCH_VARIABLE in env:
        return Job(**json.loads(env[_LAUNCH_VARIABLE]))
    if (size := int(env.get("OMPI_COMM_WORLD_SIZE", 1))) > 1:
        return Job(int(env["OMPI_COMM_WORLD_RANK"]), size, {"cluster_detection_method": "ompi"})
    # A batch script has SLURM_NTASKS too, but only a step of `srun` has that many processes.
    if "SLURM_STEP_NODELIST" in env and (size := int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))) > 1:
        return Job(int(env["SLURM_PROCID"]), size, {"cluster_detection_method": "slurm"})
    hosts = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES", "")
    if (size := len(hosts.split(",")) * int(env.get("MEGASCALE_NUM_SLICES", 1))) > 1:
        first_of_slice = int(env.get("MEGASCALE_SLICE_ID", 0)) * len(hosts.split(","))
        return Job(first_of_slice + int(env.get("TPU_WORKER_ID", 0)), size, {})
    return None


def _started() -> bool:
    """Whether JAX has made its devices. It has no public way to ask, but it refuses this change from then on."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _use_host_devices(config: Settings, processes: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "mpi" if config.backend == "mpi" else "gloo")
    if config.num_workers is not None and jax.config.values["jax_num_cpu_devices"] < 0:
        if config.num_workers % processes:
            raise ValueError(
                f"num_workers={config.num_workers} cannot be spread evenly over {processes} processes. "
                f"Make it a multiple of {processes}."
            )
        simulate_devices(config.num_workers // processes)


def _require_available(backend: str, job: Job | None) -> None:
    """Refuses what would otherwise abort the process, wait for a server, or train unconnected copies."""
    if backend == "threaded" and job is not None and job.size > 1:
        raise ValueError(
            f"backend='threaded' runs in one process, but this job has {job.size}. Use backend='gloo' or 'auto'."
        )
    if backend == "mpi" and (_LAUNCH_VARIABLE in os.environ or "MPITRAMPOLINE_LIB" not in os.environ):
        raise ValueError(
            "backend='mpi' is not available: it needs a job started by mpirun or srun, with MPITRAMPOLINE_LIB set "
            "to an MPIwrapper library. Use backend='gloo', which needs neither."
        )
    if backend == "tpu" and "TPU_LIBRARY_PATH" not in os.environ and importlib.util.find_spec("libtpu") is None:
        raise ValueError("backend='tpu' is not available: libtpu is not installed. Install jax[tpu], or use 'auto'.")


def _require_running(backend: str) -> None:
    platform = BACKENDS[backend]
    if platform is not None and jax.default_backend() != platform:
        fix = {
            "cpu": "Call jaxdist.initialize(config) before any array is made",
            "gpu": "Install jax[cuda] and check that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES hide no GPU",
            "tpu": "Run on a TPU VM and check that JAX_PLATFORMS hides no TPU",
        }[platform]
        raise ValueError(
            f"backend={backend!r} is not available: it needs {platform} devices, but JAX started on "
            f"{jax.default_backend()}. {fix}, or use backend='auto'."
        )
    running = jax.config.values["jax_cpu_collectives_implementation"]
    if backend in ("gloo", "mpi") and jax.process_count() > 1 and running != backend:
        raise ValueError(
            f"backend={backend!r} is not available: the job has already started on {running}. "
            "Pass the config to the first call of jaxdist.initialize."
        )
