"""What each scheduler's variables lead to. `jax.distributed.initialize` is a mock, so nothing is contacted."""

import importlib.util
import os
import types

import jax
import numpy as np
import pytest

import jaxdist as jd
from jaxdist._plans import mesh
from jaxdist._runtime import start
from jaxdist._runtime.schedulers import Job

SRUN = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
SRUN |= {"SLURM_NODEID": "1", "SLURM_STEP_TASKS_PER_NODE": "2(x2)"}
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
OPEN_MPI_4 = OPEN_MPI_5 | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}
MPICH = {"PMI_SIZE": "4", "PMI_RANK": "1", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
RANKS = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "node1", "MASTER_PORT": "29500"}
TORCHRUN = RANKS | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "1"}
POD = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}
EIGHT_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


@pytest.fixture
def join(joins, environment, monkeypatch):
    """Calls `initialize` as the first thing in a process, and gives the keywords that reach JAX."""
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # As before JAX has started, no setting is refused.
    monkeypatch.setattr(os, "sched_setscheduler", lambda *_: None, raising=False)

    def join(variables, installed=(), **keywords):
        def is_installed(name):
            return (name in installed or None) if name in ("mpi4py", "kubernetes") else find_spec(name)

        environment(variables)
        monkeypatch.setattr(importlib.util, "find_spec", is_installed)
        jd.initialize(**keywords)
        return joins[0] if joins else None

    return join


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # a batch script, outside srun
        SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
        {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_ML_PLATFORM": "JAX"},
        {"KUBERNETES_SERVICE_HOST": "127.0.0.1"},  # a notebook's pod
        KUBERNETES | {"RANK": "0", "WORLD_SIZE": "1"},
        {"WORLD_SIZE": "4"},
        {"WORLD_SIZE": "-1", "RANK": "-1", "LOCAL_RANK": "-1"},
        {"RANK": "captain", "TPU_WORKER_ID": "unknown"},
        TORCHRUN | {"JAXDIST_ALONE": "1"},
    ],
)
def test_a_lone_process_contacts_no_one(join, variables):
    assert join(variables) is None
    assert jd.DistributedTrainingConfig().rank == 0


@pytest.mark.parametrize(
    ("variables", "rank", "expected"),
    [
        (SRUN, 3, {"cluster_detection_method": "slurm", "num_processes": 4, "process_id": 3}),
        (SRUN | {"PMI_SIZE": "4"}, 3, {"cluster_detection_method": "slurm"}),
        (SRUN | RANKS, 3, {"cluster_detection_method": "slurm"}),  # A batch script exports one RANK to all its tasks.
        (OPEN_MPI_4, 2, {"cluster_detection_method": "ompi", "process_id": 2}),
        (SRUN | OPEN_MPI_4, 2, {"cluster_detection_method": "ompi"}),
        (OPEN_MPI_5, 2, {"cluster_detection_method": "mpi4py", "num_processes": 4}),
        (SRUN | MPICH, 1, {"cluster_detection_method": "mpi4py", "process_id": 1}),
        (MPICH | {"JAX_COORDINATOR_ADDRESS": "node1:1"}, 1, {"cluster_detection_method": "deactivate"}),
        (RANKS | KUBERNETES, 2, {"coordinator_address": "node1:29500", "cluster_detection_method": "deactivate"}),
        (SRUN | TORCHRUN, 2, {"coordinator_address": "node1:29501", "coordinator_bind_address": None}),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, 2, {"coordinator_bind_address": "127.0.0.1:29501"}),
        (KUBERNETES, 1, {}),
        (POD | KUBERNETES | {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1"}, 3, {}),
        (SRUN | Job(1, 2, {"process_id": 1}).environment(), 1, {"process_id": 1}),
    ],
)
def test_every_scheduler_is_joined(join, variables, rank, expected):
    assert join(variables, installed=("mpi4py", "kubernetes")).items() >= expected.items()
    config = jd.DistributedTrainingConfig()
    assert (config.rank, config.is_master) == (rank, False)


def test_a_pod_may_list_its_hosts_in_a_file(join, tmp_path):
    (tmp_path / "hosts").write_text("a:8471,b:8471\n")
    assert join({"TPU_PROCESS_ADDRESSES_PATH": str(tmp_path / "hosts"), "TPU_WORKER_ID": "1"}) == {}


def test_a_tpu_vm_asks_about_its_pod(join, monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    assert join({"TPU_ML_PLATFORM": "JAX"}) is None  # The tests have chosen another platform.
    values = jax.config.values | {"jax_platforms": None}
    monkeypatch.setattr(type(jax.config), "values", property(lambda _: values))
    assert join({"TPU_PROCESS_BOUNDS": "1,1,1"}) is None
    assert join({"TPU_PROCESS_BOUNDS": "2,2,1"}) == {}


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        (OPEN_MPI_5, "Open MPI.*Install mpi4py, or give every process JAX_COORDINATOR_ADDRESS"),
        ({"PMI_SIZE": "2", "PMI_RANK": "1"}, "mpiexec.*Install mpi4py"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "Set MASTER_ADDR and MASTER_PORT"),
        (KUBERNETES, r"Kubernetes.*Install jax\[k8s\]"),
    ],
)
def test_a_job_that_cannot_be_joined_is_refused(join, joins, variables, fix):
    with pytest.raises(RuntimeError, match=f"{fix}.*JAXDIST_ALONE=1"):
        join(variables)
    assert not joins
    assert join(variables, coordinator_address="node1:1")["coordinator_address"] == "node1:1"


def test_a_variable_that_is_no_number_is_named(join):
    with pytest.raises(ValueError, match=r"RANK='\$SLURM_PROCID', but it must be a whole number"):
        join(RANKS | {"RANK": "$SLURM_PROCID"})


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (SRUN | EIGHT_GPUS | {"SLURM_STEP_TASKS_PER_NODE": "3,1", "SLURM_LOCALID": "0"}, list(range(8))),
        (SRUN | EIGHT_GPUS | {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_LOCALID": "5"}, [5]),
        (SRUN | EIGHT_GPUS, [4, 5, 6, 7]),
        (SRUN | {"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0"}, "all"),
        (SRUN | {"SLURM_GPUS_PER_TASK": "h100:2", "CUDA_VISIBLE_DEVICES": "0,1"}, "all"),
        (SRUN | {"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "0,1"}, [1]),  # with --gpu-bind=none
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "1(x4)", "SLURM_LOCALID": "0"}, "all"),
        (SRUN | EIGHT_GPUS | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
        (TORCHRUN | EIGHT_GPUS | {"LOCAL_RANK": "1"}, [1]),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, "all"),
        (RANKS, "all"),
        (OPEN_MPI_4 | {"OMPI_COMM_WORLD_LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "3"}, "all"),
    ],
)
def test_a_process_gets_the_gpus_that_are_meant_for_it(join, monkeypatch, variables, gpus):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert join(variables)["local_device_ids"] == ([] if gpus == "all" else gpus)


@pytest.mark.parametrize("index", ["partition_index", "slice_index"])
@pytest.mark.parametrize("per_process", [1, 2, 4])
def test_model_stays_within_a_node_when_ranks_are_dealt_out_in_turn(index, per_process):
    def gpu(number):
        rank = number // per_process
        return types.SimpleNamespace(platform="gpu", process_index=rank, **{index: rank % 2})

    for shape in (2, 1, 1, 4), (1, 2, 2, 2), (4, 1, 1, 2):
        devices = mesh._arrange(shape, [gpu(number) for number in range(8)])
        nodes = np.vectorize(lambda device: getattr(device, index))(devices)
        assert nodes.ravel().tolist() == [0] * 4 + [1] * 4
        ranks = np.vectorize(lambda device: device.process_index)(devices)
        assert (np.ptp(ranks.reshape(-1, per_process), axis=1) == 0).all()


def test_tls_is_passed_on_or_refused(join):
    if "mtls_ca_file" in start._KEYWORDS_OF_JAX:
        assert join(SRUN, mtls_ca_file="ca.pem")["mtls_ca_file"] == "ca.pem"
        return
    with pytest.raises(TypeError, match="takes no mtls_ca_file="):
        join(SRUN, mtls_ca_file="ca.pem")
    with pytest.raises(RuntimeError, match=r"JAX_MTLS_CA_FILE is set, but jax .* has no TLS"):
        join(SRUN | {"JAX_MTLS_CA_FILE": "ca.pem"})


def test_a_scheduled_script_that_never_joins_is_told(environment):
    environment(TORCHRUN)
    with pytest.warns(UserWarning, match="has not joined the others, so each would train alone"):
        jd.data_parallel()


def test_tpus_that_have_found_each_other_without_a_job_may_not_save(monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for use in jd.Checkpointer(tmp_path).save, jd.Checkpointer(tmp_path).resume:
        with pytest.raises(RuntimeError, match=r"only found each other. Call jaxdist.initialize\(\)"):
            use(None)


@pytest.mark.parametrize(
    "variables",
    [
        SRUN | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPU_BIND": "verbose,per_task:4"},
        SRUN | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_TRES_BIND": "gres/gpu:per_task:4"},
        SRUN | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "8"},
        OPEN_MPI_4 | {"CUDA_VISIBLE_DEVICES": "6,7", "OMPI_COMM_WORLD_LOCAL_RANK": "3"},
        OPEN_MPI_4 | {"CUDA_VISIBLE_DEVICES": "0,1", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"},
    ],
)
def test_a_process_that_is_shown_only_its_own_gpus_takes_them_all(join, variables):
    assert join(variables)["local_device_ids"] == []


def test_rank_0_of_several_machines_listens_beyond_loopback_though_it_is_told_localhost(join):
    assert join(RANKS | {"RANK": "0", "MASTER_ADDR": "localhost"})["coordinator_bind_address"] is None


def test_a_host_of_a_pod_that_jax_has_found_watches_under_its_own_rank(join, monkeypatch):
    ranks = []
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_index", lambda: 3)
    monkeypatch.setattr(start.ending, "watch_peers", lambda rank, _: ranks.append(rank))
    start._join(Job(0, None, {}, started_by="a TPU pod"))
    assert ranks == [3]
