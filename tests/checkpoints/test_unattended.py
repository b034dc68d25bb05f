"""What nobody is there to mend: damage, other people's files, a second job, and a changed precision."""

import gc
import json
import shutil
import socket
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath

import jaxdist as jd
from jaxdist._checkpoints import arrays, store
from jaxdist._runtime.progress import Heartbeat
from jaxdist._transforms import sync
from tests.checkpoints.states import at_step, bits, files_in, reopen, state_of

ignore_abandoned_reads = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def truncate(step):
    largest = max(filter(Path.is_file, (step / "arrays").rglob("*")), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:9])


def names_in(directory):
    return sorted(path.name for path in directory.iterdir())


def test_resume_starts_afresh_only_if_nothing_was_ever_saved(tmp_path, saved, state):
    assert jd.Checkpointer(tmp_path / "new").resume(state) is state
    assert not (tmp_path / "new").exists()
    assert jd.Checkpointer(tmp_path).resume(state) is state
    assert bits(jd.Checkpointer(saved).resume(state)) == bits(at_step(state, 10))


@ignore_abandoned_reads
@pytest.mark.parametrize("damage", [truncate, lambda step: shutil.rmtree(step / "manifest")], ids=["cut", "removed"])
def test_a_damaged_step_is_set_aside_and_the_run_goes_on_from_the_one_before(saved, state, damage):
    damage(saved / "10")
    damaged = files_in(saved / "10")
    with jd.Checkpointer(saved, keep=1) as checkpointer:
        with pytest.warns(UserWarning, match=r"step 10 .* is damaged.*10\.damaged, and the run goes on from step 9"):
            assert bits(checkpointer.resume(state)) == bits(at_step(state, 9))
        assert checkpointer.metadata() == {"epoch": 9}
        checkpointer.save(at_step(state, 10))
    assert names_in(saved) == ["10", "10.damaged"] and files_in(saved / "10.damaged") == damaged
    gc.collect()


@ignore_abandoned_reads
def test_if_all_steps_are_damaged_or_of_another_model_nothing_is_moved(saved, state):
    with pytest.raises(ValueError, match="different model"), jd.Checkpointer(saved) as checkpointer:
        checkpointer.resume(state_of({"other": jnp.zeros(2)}))
    truncate(saved / "9"), truncate(saved / "10")
    with pytest.raises(ValueError, match=r"Every checkpoint .* \(steps \[9, 10\]\)"), checkpointer:
        checkpointer.resume(state)
    assert names_in(saved) == ["10", "9"]
    gc.collect()


def test_a_step_that_has_lost_its_marker_counts_and_is_kept(saved, state):
    """Orbax before 0.12.3, which release 0.1.0 allowed, wrote no marker at all."""
    for marker in (saved / "10").rglob("commit_success.txt"):
        marker.unlink()
    with jd.Checkpointer(saved, keep=1) as checkpointer:
        with pytest.warns(UserWarning, match=r"10 has no commit_success.txt. It counts"):
            assert checkpointer.resume(state).step == 10
        checkpointer.save(at_step(state, 11))
    assert names_in(saved) == ["10", "11"]


def test_a_step_without_any_record_of_its_end_is_not_taken_for_a_fresh_start(saved, state):
    shutil.rmtree(saved / "9")
    for name in "commit_success.txt", "_CHECKPOINT_METADATA":
        (saved / "10" / name).unlink()
    with pytest.warns(UserWarning, match="does not count"), pytest.raises(ValueError, match="step 10 is incomplete"):
        jd.Checkpointer(saved).resume(state)


def test_pruning_leaves_whole_what_it_did_not_write(saved, state, tmp_path):
    other_run = Path(shutil.copytree(saved / "9", tmp_path / "other" / "9"))
    shutil.rmtree(saved / "9")
    (saved / "9").symlink_to(other_run)
    (saved / "10" / "exported.safetensors").write_text("weights")
    shutil.copytree(other_run, saved / "009")
    shutil.copytree(other_run, saved / "5")  # Its manifest is that of another step.
    for name in (
        "3/default/data",
        "3/commit_success.txt",
        "4.orbax-checkpoint-tmp/default/data",
        "7.orbax-checkpoint-tmp",
    ):
        (saved / name).parent.mkdir(parents=True, exist_ok=True)
        (saved / name).write_text("another program's")
    before = files_in(tmp_path)

    with jd.Checkpointer(saved, keep=1) as checkpointer:
        for step in 11, 12:
            checkpointer.save(at_step(state, step))
    assert files_in(tmp_path).items() >= before.items() and (saved / "9").is_symlink()
    assert checkpointer.steps() == [5, 9, 10, 12]


@pytest.mark.parametrize("name", ["11", "11.orbax-checkpoint-tmp"])
def test_a_foreign_folder_is_not_written_over(saved, state, name):
    (saved / name).mkdir()
    (saved / name / "notes.txt").write_text("mine")
    with pytest.raises(OSError, match=f"{name} is in the way"):
        jd.Checkpointer(saved).save(at_step(state, 11))
    assert files_in(saved / name) == {"notes.txt": b"mine"}


@pytest.fixture
def quick_claims(monkeypatch):
    monkeypatch.setattr(store, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(store, "_PATIENCE_SECONDS", 2.0)


def test_a_second_job_is_refused_but_may_read(saved, state, quick_claims):
    first = Heartbeat(epath.Path(saved, ".writer-1-a.json"), {"host": "node7", "pid": 42}, 0.05, revive=False)
    try:
        for write in jd.Checkpointer(saved).resume, jd.Checkpointer(saved).save:
            with pytest.raises(OSError, match=r"Another job writes to .*: process 42 on node7"):
                write(at_step(state, 11))
        assert jd.Checkpointer(saved).restore(state).step == 10
    finally:
        first.stop()
    assert names_in(saved) == ["10", "9"]


def test_the_claim_of_a_machine_that_died_is_not_in_the_way(saved, state, quick_claims):
    (saved / ".writer-1-a.json").write_text(json.dumps({"host": f"not-{socket.gethostname()}", "pid": 42, "count": 7}))
    with jd.Checkpointer(saved) as checkpointer, jd.Checkpointer(saved) as in_the_same_process:
        checkpointer.save(at_step(state, 11))
        assert in_the_same_process.resume(state).step >= 10
    assert names_in(saved) == ["10", "11", "9"]


def test_a_job_that_was_taken_for_dead_writes_no_more(saved, state, quick_claims):
    checkpointer = jd.Checkpointer(saved)
    checkpointer.resume(state)
    next(saved.glob(".writer-*.json")).unlink()
    successor = Heartbeat(epath.Path(saved, ".writer-1-a.json"), {"host": "node7", "pid": 42}, 0.05, revive=False)
    with pytest.raises(OSError, match="Another job writes"):
        checkpointer.save(at_step(state, 11))
    successor.stop()


@pytest.mark.parametrize("url", ["s3://bucket/run", "az://bucket/run", "file:///run"])
def test_a_store_that_orbax_cannot_write_is_refused_at_once(url):
    with pytest.raises(ValueError, match=f"cannot be kept at {url}"):
        jd.Checkpointer(url)


def test_listings_of_a_bucket_are_not_cached(monkeypatch):
    monkeypatch.setattr(fsspec.config, "conf", {})
    monkeypatch.setattr(type(epath.Path("gs://bucket")), "exists", lambda _: False)  # Nothing is contacted.
    assert jd.Checkpointer("gs://bucket/run").steps() == []
    assert fsspec.config.conf["gcs"] == {"use_listings_cache": False}


@pytest.mark.parametrize("local", [False, True])
def test_momentum_and_step_carry_over_to_float16_and_back(tmp_path, local):
    sgd = optax.sgd(1.0, momentum=0.5)
    tx = optax.chain(sgd, jd.average_parameters(every=100)) if local else optax.chain(jd.all_reduce(), sgd)
    plan, x = jd.data_parallel(devices=jax.devices()[:2]), np.float32([[0.5], [1.5]])
    for precision, like in (
        (None, jnp.zeros(1)),
        ("float16", jax.ShapeDtypeStruct((1,), "float32")),
        (None, jnp.ones(1)),
    ):
        trainer = jd.distribute(lambda w, x: x @ w, tx, plan, precision=precision)
        with jd.Checkpointer(tmp_path) as checkpointer:
            state, _ = trainer.step(checkpointer.resume(trainer.init(like)), x)
            checkpointer.save(state)
    assert (state.step, trainer.params(state)) == (3, -(1 + 1.5 + 1.75))
    assert np.ravel(state.params).tolist() == ([-2.125, -6.375] if local else [-4.25])


@pytest.mark.parametrize("is_of_0_1_0", [False, True])
def test_a_root_that_is_a_hyperparameter_keeps_its_momentum(tmp_path, monkeypatch, is_of_0_1_0):
    def server(root):
        return optax.chain(jd.reduce_to_root(root=root), optax.sgd(1.0, momentum=0.5), jd.broadcast(root=root))

    def trainer_for(data):
        tx = optax.inject_hyperparams(server)(root=1)
        return jd.distribute(lambda w, x: w * x, tx, jd.data_parallel(devices=jax.devices()[:data]))

    first, second, x = trainer_for(4), trainer_for(2), np.ones(4, np.float32)
    with monkeypatch.context() as patch:
        if is_of_0_1_0:
            patch.setattr(sync, "TracedRootState", type("Forgetful", (), {"__new__": lambda *_: sync.RootState(0)}))
        state, _ = first.step(first.init(0.0), x)
    resumed, _ = second.step(reopen(tmp_path, state, second.init(0.0)), x)
    assert second.params(resumed) == -1 - 1.5


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
def test_checksums_need_no_copy_of_the_state(dtype):
    sharded = jax.NamedSharding(jd.data_parallel(devices=jax.devices()[:2]).mesh, jax.P("data"))
    gigabytes = {
        i: jax.ShapeDtypeStruct(shape, dtype, sharding=sharded) for i, shape in enumerate([(2**28,), (2**14,) * 2])
    }
    assert jax.jit(arrays._checksums).lower(gigabytes).compile().memory_analysis().temp_size_in_bytes < 2**20
