"""What is on disk: which steps count, failed writes, damage, and the format."""

import gc
import json
import shutil
import threading
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxdist as jd
from jaxdist._checkpoints.manifest import FORMAT
from jaxdist._runtime import ending
from tests.checkpoints.states import W, at_step, bits, reopen, state_of


def test_every_kind_of_leaf_comes_back(tmp_path):
    params = {
        "nnx": nnx.state(nnx.List([nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))])),
        "boxed": nn.Partitioned(jnp.ones((2, 2)), ("model", None)),
        "empty": [np.zeros((0, 3), np.float32), None, np.zeros(0, np.int32)],
        "odd/name.": (np.array([1.5, np.nan, -0.0], jnp.bfloat16), np.array([1j], np.complex64), np.array(True)),
        "keys": {3: jax.random.split(jax.random.key(5, impl="rbg")), 10: jax.random.PRNGKey(6)},
    }
    state = state_of(params, data=2)
    restored = reopen(tmp_path, state, state)
    assert bits(restored) == bits(state)
    assert jax.tree.structure(restored) == jax.tree.structure(state)

    checkpointer = jd.Checkpointer(tmp_path)
    plain, boxed = checkpointer.restore_params(), checkpointer.restore_params(jax.eval_shape(lambda: params))
    assert bits(plain) == bits(boxed) == bits(params)
    assert jax.tree.structure(boxed) == jax.tree.structure(params)
    assert plain["nnx"][0]["kernel"].shape == (2, 3) and plain["empty"][1] is None
    assert {device for x in jax.tree.leaves((plain, boxed)) for device in x.devices()} == {jax.devices()[0]}
    assert checkpointer.restore_variables() is None


def test_an_empty_directory_has_no_step_and_is_not_made(tmp_path, state):
    checkpointer = jd.Checkpointer(tmp_path / "new")
    assert checkpointer.latest_step() is None
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        checkpointer.restore(state)
    assert not (tmp_path / "new").exists()


def test_any_kept_step_opens(saved, state):
    checkpointer = jd.Checkpointer(saved)
    assert (checkpointer.metadata(), checkpointer.metadata(step=9)) == ({"epoch": 10}, {"epoch": 9})
    assert checkpointer.restore(state, step=9).step == 9
    with pytest.raises(FileNotFoundError, match=r"no step 8. Choose from: \[9, 10\]"):
        checkpointer.restore(state, step=8)
    with pytest.raises(ValueError, match="like does not say on which devices"):
        checkpointer.restore(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state))


def test_the_callers_mesh_does_not_matter(saved, state):
    later = at_step(state, 11)
    with jax.set_mesh(jd.data_parallel().mesh), jd.Checkpointer(saved) as checkpointer:
        checkpointer.save(later)
        params = checkpointer.restore_params()
    assert bits(params) == bits(state.params)


def test_half_written_steps_are_ignored_and_old_ones_removed(saved, state):
    for name in "20", "20.orbax-checkpoint-tmp", "17.orbax-checkpoint-tmp":
        shutil.copytree(saved / "10", saved / name, ignore=shutil.ignore_patterns("commit_success.txt", "d"))
    (saved / "3").mkdir()
    (saved / "3" / "notes.txt").write_text("not a checkpoint")
    with jd.Checkpointer(saved, keep=2) as checkpointer:
        with pytest.warns(UserWarning, match="20 has no commit_success.txt. It does not count"):
            assert checkpointer.latest_step() == 10
        checkpointer.save(at_step(state, 15))
        with pytest.warns(UserWarning, match=r"incomplete step 20 was in the way"):
            checkpointer.save(at_step(state, 20))
    assert sorted(path.name for path in saved.iterdir()) == ["15", "20", "20.damaged", "3"]
    assert bits(checkpointer.restore(state)) == bits(at_step(state, 20))


def test_no_step_is_written_over(saved, state):
    checkpointer = jd.Checkpointer(saved)
    checkpointer.save(at_step(state, 10), metadata={"epoch": 10})
    with pytest.raises(ValueError, match=r"Step 5 cannot be saved.*the later step 10"):
        checkpointer.save(at_step(state, 5))
    for other, epoch in (state_of({"w": -W}), 10), (state, 11):
        with pytest.raises(ValueError, match="already holds a different step 10"):
            checkpointer.save(at_step(other, 10), metadata={"epoch": epoch})
    assert checkpointer.steps() == [9, 10]


def test_save_returns_before_the_write_and_the_state_may_then_be_donated(tmp_path, monkeypatch):
    release, finalize = threading.Event(), ocp.CompositeCheckpointHandler.finalize
    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", lambda *args: release.wait(60) and finalize(*args))
    state, metadata = state_of(jnp.arange(2.0**22), data=2), {"seen": [1]}
    overwrite = jax.jit(jnp.negative, donate_argnums=0).lower(state.params).compile()
    with jd.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(state, metadata=metadata)
        overwrite(state.params).block_until_ready()
        metadata["seen"].append(2)
        assert jd.Checkpointer(tmp_path).latest_step() is None
        release.set()
    np.testing.assert_array_equal(checkpointer.restore_params(), np.arange(2**22))
    assert checkpointer.metadata() == {"seen": [1]}


def test_where_python_cannot_finish_a_save_at_exit_it_is_finished_at_once(tmp_path, state, monkeypatch):
    monkeypatch.setattr(ending, "SAVES_OUTLIVE_THE_SCRIPT", False)
    jd.Checkpointer(tmp_path).save(at_step(state, 3))
    assert (tmp_path / "3").exists()


def test_a_failed_write_is_raised_and_spares_the_older_steps(saved, state, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    checkpointer = jd.Checkpointer(saved, keep=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"Saving step 11 .* No space left"), checkpointer:
        patch.setattr(ocp.CompositeCheckpointHandler, "finalize", full)
        checkpointer.save(at_step(state, 11))
    assert checkpointer.steps() == [9, 10]
    assert bits(checkpointer.restore(state)) == bits(at_step(state, 10))
    checkpointer.save(at_step(state, 11))
    assert checkpointer.steps() == [11]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:9])])
@pytest.mark.parametrize("folder", ["arrays", "manifest"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_damage_names_the_step_and_the_way_out(saved, state, folder, damage):
    damage(max(filter(Path.is_file, (saved / "10" / folder).rglob("*")), key=lambda path: path.stat().st_size))
    with pytest.raises(ValueError, match=r"step 10 .* is damaged: .*resume from step 9"):
        jd.Checkpointer(saved).restore(state)
    gc.collect()  # Orbax abandons its other reads, which complain when they are collected.


def test_a_newer_format_is_refused(saved, state):
    (saved / "10" / "manifest" / "metadata").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(ValueError, match=rf"step 10 .* has format {FORMAT + 1}.*Upgrade jaxdist"):
        jd.Checkpointer(saved).restore(state)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": W[:16]}, r"params/w is saved as float32\[32, 32\] but wanted as float32\[16, 32\]"),
        ({"w": W.astype(jnp.bfloat16)}, "but wanted as bfloat16"),
        ({"v": W}, "params/w is saved but not wanted; params/v is wanted but not saved"),
    ],
)
def test_a_different_model_is_named_by_its_leaf(original, params, message):
    with pytest.raises(ValueError, match=f"step 10 is of a different model.*{message}"):
        jd.Checkpointer(original).restore(state_of(params))
    with pytest.raises(ValueError, match=message):
        jd.Checkpointer(original).restore_params(params)


def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, state):
    checkpointer, donated = jd.Checkpointer(tmp_path), state_of({"w": W})
    donated.params["w"].delete()
    with pytest.raises(ValueError, match="params/w has been donated"):
        checkpointer.save(donated)
    with pytest.raises(TypeError, match=r"state from trainer.init or trainer.step, but got a dict"):
        checkpointer.save({"w": W})
    with pytest.raises(TypeError, match="cannot hold a set"):
        checkpointer.save(state, metadata={1})
    for unlike_json in np.datetime64(1, "ns"), jax.random.key(0), optax.EmptyState():
        with pytest.raises(TypeError, match=r"cannot hold a (value of type (datetime|key)|EmptyState)"):
            checkpointer.save(state, metadata=unlike_json)
    with pytest.raises(ValueError, match="at most 1 MB"):
        checkpointer.save(state, metadata="x" * 10**6)
    with pytest.raises(ValueError, match="2 leaves have the path 'params/a/b'"):
        checkpointer.save(state_of({"a/b": W, "a": {"b": W}}))
    with pytest.raises(ValueError, match="keep=0 must be an integer of at least 1"):
        jd.Checkpointer(tmp_path, keep=0)
    with pytest.raises(NotADirectoryError, match="is a file"):
        jd.Checkpointer(__file__)
    assert not list(tmp_path.iterdir())
