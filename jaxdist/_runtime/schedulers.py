"""The job that the environment describes, whoever started it, and the GPUs that are meant for this process.

JAX's own detection may query a server, and takes one GPU for each process whatever the process was given. So the
variables are read here, and JAX is asked only for what they do not say.

The GPUs are given as JAX's `local_device_ids`. An empty list means all that are visible. None leaves the choice to the
user's own JAX_LOCAL_DEVICE_IDS.
"""

import dataclasses
import importlib.util
import json
import math
import os
import re
from pathlib import Path
from typing import Any


def gpus_by_rank(local_rank: int | None, local_size: int | None) -> list[int] | None:
    """This process's GPUs under torchrun or MPI. A machine's only process takes all, and several take one each.

    If a process sees fewer GPUs than the machine has processes, it has been shown only its own, and takes them all.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if local_rank is None or local_size == 1:
        return []
    sees_its_own = (_visible_gpus() or math.inf) < max(local_size or 2, local_rank + 1)
    return [] if sees_its_own else [local_rank]


def gpus_of_task(local_rank: int | None, local_size: int | None) -> list[int] | None:
    """This task's GPUs under SLURM: all that it sees if they are bound to it, and otherwise an equal share."""
    visible = _visible_gpus()
    if local_rank is None or local_size is None or not visible or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return gpus_by_rank(local_rank, local_size)
    if visible < local_size or _slurm_binds_gpus(visible, local_size):
        return []
    share = visible // local_size
    return list(range(local_rank * share, (local_rank + 1) * share))


def _visible_gpus() -> int | None:
    listing = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    return len(listing.split(",")) if listing else None


def _slurm_binds_gpus(visible: int, tasks: int) -> bool:
    """Whether SLURM shows each task GPUs of its own, as `--gpus-per-task` and most forms of `--gpu-bind` make it."""
    env = os.environ
    count = re.search(r"(\d+)$", env.get("SLURM_GPUS_PER_TASK", ""))  # It may follow a type, as in `h100:2`.
    bindings = [env.get("SLURM_GPU_BIND", ""), *(x for x in env.get("SLURM_TRES_BIND", "").split("+") if "gpu:" in x)]
    has_binding = any(re.search("per_task|single|map_gpu|mask_gpu", binding) for binding in bindings)
    return (
        has_binding or bool(count and visible == int(count[1])) or _env_number("SLURM_GPUS_ON_NODE") == visible * tasks
    )


LAUNCHER = "jaxdist launch"
IF_ALONE = "If the processes are meant to be separate runs, set JAXDIST_ALONE=1."
_LAUNCH_VARIABLE = "JAXDIST_LAUNCH"


@dataclasses.dataclass(frozen=True)
class Job:
    """A process's place in its job.

    Attributes:
        size: The number of processes, or None if only a server knows it.
        keywords: The arguments with which `jax.distributed.initialize` joins the job.
        obstacle: What keeps the processes from finding each other, and its fix.
    """

    rank: int
    size: int | None
    keywords: dict[str, Any]
    devices_per_process: int | None = None
    started_by: str = LAUNCHER
    obstacle: str | None = None

    def environment(self) -> dict[str, str]:
        return {_LAUNCH_VARIABLE: json.dumps(dataclasses.asdict(self))}

    def __str__(self) -> str:
        return f"a job of {self.size or 'unknown size'}, started by {self.started_by}"


def current_job() -> Job | None:
    """The job that `jaxdist launch` or a scheduler has started this process in, if any."""
    if _LAUNCH_VARIABLE in os.environ:
        return Job(**json.loads(os.environ[_LAUNCH_VARIABLE]))
    return scheduled_job()


def scheduled_job() -> Job | None:
    """The job of several processes that a scheduler has started this one in, if any."""
    if os.environ.get("JAXDIST_ALONE") == "1":
        return None
    # One starter often runs under another, as torchrun does under srun. The innermost counts, so it comes first.
    for read in _torchrun, _open_mpi, _hydra, _slurm, _pmi, _tpu_pod, _rank_variables, _kubernetes:
        if (job := read()) is not None and job.size != 1:
            return job
    return None


def _torchrun() -> Job | None:
    return _rank_variables() if "TORCHELASTIC_RUN_ID" in os.environ else None


def _rank_variables() -> Job | None:
    """PyTorch's convention, which Kubeflow and several cloud services follow too."""
    if (size := _env_number("WORLD_SIZE") or 1) == 1 or (rank := _env_number("RANK")) is None:
        return None
    local_size = _env_number("LOCAL_WORLD_SIZE")
    keywords = _process_keywords(rank, size, gpus_by_rank(_env_number("LOCAL_RANK"), local_size))
    host, port = os.environ.get("MASTER_ADDR"), _env_number("MASTER_PORT")
    obstacle = None
    if host and port and "JAX_COORDINATOR_ADDRESS" not in os.environ:
        is_taken = "TORCHELASTIC_RUN_ID" in os.environ  # torchrun itself listens on MASTER_PORT.
        port = _env_number("JAX_COORDINATOR_PORT") or port + is_taken
        # Kubeflow tells rank 0 that it is `localhost`, and the others its real name.
        one_machine = local_size == size or (local_size is None and host.startswith(("127.", "::1")))
        keywords |= coordinator_keywords(f"[{host}]" if ":" in host else host, port, one_machine=one_machine)
    elif "JAX_COORDINATOR_ADDRESS" not in os.environ:
        obstacle = "nothing says where rank 0 listens. Set MASTER_ADDR and MASTER_PORT, the same for every process"
    return Job(rank, size, keywords, started_by="RANK and WORLD_SIZE", obstacle=obstacle)


def _open_mpi() -> Job | None:
    if (size := _env_number("OMPI_COMM_WORLD_SIZE")) is None:
        return None
    gpus = gpus_by_rank(_env_number("OMPI_COMM_WORLD_LOCAL_RANK"), _env_number("OMPI_COMM_WORLD_LOCAL_SIZE"))
    rank = _env_number("OMPI_COMM_WORLD_RANK") or 0
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # Up to version 4, this holds the address of mpirun's machine.
        return Job(rank, size, _process_keywords(rank, size, gpus, detection="ompi"), started_by="Open MPI")
    return _mpi_without_address("Open MPI", rank, size, gpus)


def _hydra() -> Job | None:
    """The mpiexec of MPICH and Intel MPI. `srun` can set PMI's variables as well, but not this one."""
    return _pmi() if "MPI_LOCALRANKID" in os.environ else None


def _pmi() -> Job | None:
    if (size := _env_number("PMI_SIZE")) is None:
        return None
    gpus = gpus_by_rank(_env_number("MPI_LOCALRANKID"), _env_number("MPI_LOCALNRANKS"))
    return _mpi_without_address("mpiexec", _env_number("PMI_RANK") or 0, size, gpus)


def _mpi_without_address(started_by: str, rank: int, size: int, gpus: list[int] | None) -> Job:
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        return Job(rank, size, _process_keywords(rank, size, gpus), started_by=started_by)
    if importlib.util.find_spec("mpi4py") is not None:
        return Job(rank, size, _process_keywords(rank, size, gpus, detection="mpi4py"), started_by=started_by)
    obstacle = (
        "nothing says where rank 0 listens. Install mpi4py, or give every process JAX_COORDINATOR_ADDRESS=HOST:PORT, "
        "with the machine of rank 0 and a free port"
    )
    return Job(rank, size, _process_keywords(rank, size, gpus), started_by=started_by, obstacle=obstacle)


def _slurm() -> Job | None:
    # A batch script has SLURM_NTASKS too, but only a step of `srun` has that many processes.
    if "SLURM_STEP_NODELIST" not in os.environ:
        return None
    rank, size = (
        _env_number("SLURM_PROCID") or 0,
        _env_number("SLURM_STEP_NUM_TASKS") or _env_number("SLURM_NTASKS") or 1,
    )
    gpus = gpus_of_task(_env_number("SLURM_LOCALID"), _tasks_on_this_node(size))
    return Job(rank, size, _process_keywords(rank, size, gpus, detection="slurm"), started_by="srun")


def _tasks_on_this_node(size: int) -> int | None:
    """The number of tasks on this node, if it is known. SLURM writes the counts of four nodes as `2(x3),1`."""
    listing = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listing)
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    if (node := _env_number("SLURM_NODEID") or 0) < len(counts):
        return counts[node]
    return 1 if _env_number("SLURM_STEP_NUM_NODES") == size else None


def _tpu_pod() -> Job | None:
    env = os.environ
    if path := env.get("TPU_PROCESS_ADDRESSES_PATH"):
        hosts = Path(path).read_text(encoding="utf-8").strip()
        if not hosts:
            raise ValueError(f"TPU_PROCESS_ADDRESSES_PATH names {path}, which is empty. It must list the pod's hosts.")
    else:
        hosts = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES", "")
    per_slice = len(hosts.split(","))
    if (size := per_slice * (_env_number("MEGASCALE_NUM_SLICES") or 1)) == 1:
        return None
    rank = (_env_number("MEGASCALE_SLICE_ID") or 0) * per_slice + (_env_number("TPU_WORKER_ID") or 0)
    return Job(rank, size, {}, started_by="a TPU pod")


def _kubernetes() -> Job | None:
    """A pod of an indexed Job or a JobSet. Any other pod, such as a notebook's, is a lone process."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ or (rank := _env_number("JOB_COMPLETION_INDEX")) is None:
        return None
    if _env_number("WORLD_SIZE") == 1:
        return None
    obstacle = None
    if importlib.util.find_spec("kubernetes") is None:
        obstacle = (
            "it cannot find the other pods. Install jax[k8s], or give each pod RANK, WORLD_SIZE, MASTER_ADDR and "
            "MASTER_PORT"
        )
    return Job(rank, None, {}, started_by="Kubernetes", obstacle=obstacle)


def coordinator_keywords(host: str, port: int, *, one_machine: bool) -> dict[str, str | None]:
    """The coordinator's address and where it listens: on loopback for one machine, and otherwise on every interface.

    It cannot listen under its host's name, which often resolves to loopback.
    """
    on_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    if one_machine and not on_loopback:
        host = "127.0.0.1"
    address = f"{host}:{port}"
    return {"coordinator_address": address, "coordinator_bind_address": address if one_machine else None}


def _process_keywords(rank: int, size: int, gpus: list[int] | None, detection: str = "deactivate") -> dict[str, Any]:
    return {"num_processes": size, "process_id": rank, "local_device_ids": gpus, "cluster_detection_method": detection}


def _env_number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):  # PyTorch's users write -1 for "not distributed".
        return None
    if not text.isdecimal():
        raise ValueError(f"The environment has {name}={text!r}, but it must be a whole number. Correct or unset it.")
    return int(text)
