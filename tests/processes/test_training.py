"""Jobs of real processes over gloo, against plain JAX on one device."""

import functools
import json
import re

import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from tests import mixture
from tests.models import one_device
from tests.processes import jobs, training
from tests.sequence import long_model


def launcher(task, directory, options):
    return jobs.launcher(*options.split(), "-m", "tests.processes.training", task, directory)


def results_in(directory, ranks):
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(ranks)]


@jax.jit
def plain_step(params, opt_state, x):
    def loss(params):
        return training.last(
            params, functools.reduce(lambda h, w: training.block(w, h), params["blocks"], training.first(params, x)), x
        )

    updates, opt_state = training.OPTIMIZER.update(jax.grad(loss)(params), opt_state)
    return optax.apply_updates(params, updates), opt_state


def reference(workers=1):
    """Local SGD with a round at every second step. With one worker, that is ordinary training."""

    def mean(models):
        return jax.tree.map(lambda *xs: np.mean(xs, 0), *models)

    models, states = [training.parameters()] * workers, [training.OPTIMIZER.init(training.parameters())] * workers
    for step in range(training.STEPS):
        models, states = zip(*map(plain_step, models, states, np.split(training.batch(step), workers)), strict=True)
        models = [mean(models)] * workers if step % 2 else models
    return mean(models)


def assert_close(params, expected):
    for name, x in expected.items():
        np.testing.assert_allclose(params[name], x, atol=1e-5)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    with launcher("strategies", directory, "-n 2 --devices-per-process 2") as process:
        _, err = jobs.finish(process)
    return directory, results_in(directory, 2), err


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("name", ["data", "model", "pipeline", "fsdp", "local"])
def test_two_processes_train_as_one_does(job, name):
    _, results, _ = job
    for result in results:
        assert_close(result[name]["params"], reference(workers=4 if name == "local" else 1))
        assert_close(result[name]["on_host"], reference(workers=4 if name == "local" else 1))
    shares_the_batch = name in ("model", "pipeline")
    assert [result[name]["shard"] for result in results] == ([[0, 1]] * 2 if shares_the_batch else [[0, 2], [1, 2]])


def test_only_rank_0_is_the_master(job):
    assert [result["is_master"] for result in job[1]] == [True, False]


def test_processes_that_seed_differently_are_refused(job):
    assert all("different values for params/blocks, params/embed" in result["seeded"] for result in job[1])


def test_a_checkpoint_of_two_processes_opens_in_one_and_with_fewer_replicas(job):
    directory, results, err = job
    checkpointer = jd.Checkpointer(directory / "local")
    for params in checkpointer.restore_params(), results[1]["alone"], results[0]["merged"], results[1]["merged"]:
        assert_close(params, reference(workers=4))
    assert checkpointer.metadata() == 0
    assert "has 4 replicas with a state of their own, but the plan has 2" in err


def test_each_process_gets_its_own_local_metadata_and_another_job_gets_none(job):
    directory, results, _ = job
    assert [result["position"] for result in results] == training.POSITIONS
    assert [result["frozen"]["local"] for result in results] == [None, 1]
    with pytest.raises(ValueError, match=r"saved by 2 process\(es\), but this job has 1"):
        jd.Checkpointer(directory / "local").local_metadata()
    assert jd.Checkpointer(directory / "last").local_metadata() is None


def test_local_metadata_that_one_process_cannot_store_fails_on_both(job):
    first, second = (result["unstorable"] for result in job[1])
    assert "In process 1: local_metadata is stored as JSON" in first
    assert "cannot hold a set" in second


def test_two_processes_take_frozen_weights_from_like(job):
    for result in job[1]:
        assert_close(result["frozen"]["weights"], training.parameters())


def test_a_program_that_ends_during_a_save_completes_it(job):
    assert jd.Checkpointer(job[0] / "last").latest_step() == training.STEPS


@pytest.mark.exhaustive
def test_two_launchers_act_as_two_nodes(tmp_path):
    options = f"-n 2 --nodes 2 --coordinator 127.0.0.1:{jobs.free_port()} --node-rank"
    with launcher("nodes", tmp_path, f"{options} 1") as second, launcher("nodes", tmp_path, f"{options} 0") as first:
        jobs.finish(first)
        jobs.finish(second)
    results = [result["hybrid"] for result in results_in(tmp_path, 4)]
    assert [result["shard"] for result in results] == [[0, 2], [0, 2], [1, 2], [1, 2]]
    for result in results:
        assert_close(result["params"], reference())


@pytest.mark.exhaustive
def test_a_job_that_is_killed_three_times_ends_bit_for_bit_as_an_unbroken_one(tmp_path):
    with launcher("crash", tmp_path, "-n 2 --max-restarts 3") as process:
        out, err = jobs.finish(process)
    assert re.findall(r"rank (\d) failed with exit status 137", err) == ["1", "0", "1"]
    starts = re.findall(r"\[rank 0\] starts at (\d+) beside (.*)", out)
    # The last kill races with the write, and nearly always wins.
    assert [int(position) for position, _ in starts] in ([0, 3, 6, 9], [0, 3, 6, 12])
    assert "9.orbax-checkpoint-tmp" in starts[2][1]
    results = results_in(tmp_path, 2)
    assert all(result["resumed"] == result["unbroken"] for result in results)
    assert results[0]["resumed"] != results[1]["resumed"]  # Step 15 lies between rounds.
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["12", "15"]


@pytest.mark.exhaustive
def test_a_ring_across_processes(tmp_path):
    with launcher("sequence", tmp_path, "-n 2 --devices-per-process 2") as process:
        jobs.finish(process)
    batch = {"tokens": long_model.batch()["tokens"]}
    expected, _ = one_device(long_model.plain, training.OPTIMIZER, long_model.params(), [batch])
    for result in results_in(tmp_path, 2):
        assert_close(result, {"table": expected["table"]})
        assert result["shard"] == [0, 1]


@pytest.mark.exhaustive
def test_processes_with_experts_take_the_means_that_any_of_them_needs(tmp_path):
    with launcher("fitted", tmp_path, "-n 2 --devices-per-process 1") as process:
        jobs.finish(process)
    expected, _ = one_device(
        mixture.loss_with(mixture.dense, 1.0), training.OPTIMIZER, mixture.params(layers=1), mixture.batches()
    )
    first, second = results_in(tmp_path, 2)
    assert first["fit"] == second["fit"] and "process 1" in first["refusal"] and "The step needs" in second["refusal"]
    for result in first, second:
        assert_close(result, {"up": expected["layers"][0]["experts"]["up"]})
