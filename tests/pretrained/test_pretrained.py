"""Weights that are read shard by shard equal NumPy's conversion, and are written back as they came."""

import collections
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from safetensors.numpy import load_file, save_file

import jaxdist as jd
from jaxdist._pretrained import files, inverse
from tests.models import plan_of, random_like, synced
from tests.processes.jobs import ENVIRONMENT, TIMEOUT

INDEX = "model.safetensors.index.json"
LAYERS, WIDTH, WORDS = 4, 8, 12
SHAPES = {"table": (WORDS, WIDTH), "unused": (3,), "scale": ()}
SHAPES |= {f"{name}.{i}": (rows, WIDTH) for i in range(LAYERS) for name, rows in [("qkv", 24), ("out", 8), ("gate", 8)]}
TENSORS = jax.tree.map(
    lambda x: np.asarray(x, jnp.bfloat16), random_like({name: np.empty(x) for name, x in SHAPES.items()})
)
TENSORS |= {"head": TENSORS["table"].copy(), "positions": np.arange(6), "scale": np.array(0.5, np.float32)}
BATCH = np.random.default_rng(0).integers(10, size=(8, 4))


def convert(t, xp=jnp):
    qkv = xp.stack([t[f"qkv.{i}"].T for i in range(LAYERS)]).reshape(LAYERS, WIDTH, 3, 2, 4)
    joined = xp.stack([xp.concatenate([t[f"out.{i}"], t[f"gate.{i}"][::-1]]) for i in range(LAYERS)])
    blocks = {"q": qkv[:, :, 0].reshape(LAYERS, WIDTH, WIDTH), "kv": xp.split(qkv, [1], 2)[1], "joined": joined}
    tree = {"table": t["table"][:10], "blocks": blocks, "scale": t["scale"]}
    return jax.tree.map(lambda x: x.astype("float32"), tree)


def loss_fn(params, tokens):
    def layer(x, w):
        return x + jnp.tanh(x @ w["q"] + (x @ w["kv"].reshape(WIDTH, -1)) @ w["joined"]), None

    x, _ = jax.lax.scan(layer, params["table"][tokens], params["blocks"])
    return params["scale"] * (x**2).mean()


@pytest.fixture
def source(tmp_path):
    """A model in two files with an index."""
    folder, names = tmp_path / "source", list(TENSORS)
    folder.mkdir()
    shards = {"model-00001-of-00002.safetensors": names[::2], "model-00002-of-00002.safetensors": names[1::2]}
    for file, own in shards.items():
        save_file({name: TENSORS[name] for name in own}, folder / file, metadata={"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"weight_map": {x: file for file in shards for x in shards[file]}}))
    (folder / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    (folder / "pytorch_model.bin").write_bytes(b"stale")
    return folder


def tensors_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("sizes", [{"data": 2}, {"fsdp": 4, "model": 2}, {"stage": 3, "pad_layers": True}], ids=str)
def test_it_is_read_trained_and_saved_under_any_plan(source, tmp_path, sizes):
    pretrained, trainer = (
        jd.Pretrained(source, convert),
        jd.distribute(loss_fn, synced(optax.sgd(0.1)), plan_of(**sizes)),
    )
    state = trainer.init(pretrained, batch=BATCH)
    jax.tree.map(np.testing.assert_array_equal, trainer.params(state, host=True), convert(TENSORS, np))

    trained = trainer.params(trainer.step(state, BATCH)[0])
    pretrained.save(trained, tmp_path / "out", dtype="float32")
    saved = tensors_in(tmp_path / "out")
    jax.tree.map(np.testing.assert_array_equal, convert(saved, np), trained)
    assert (saved["head"] == saved["table"]).all() and (saved["table"][:10] != TENSORS["table"][:10]).any()
    assert (saved["table"][10:] == TENSORS["table"][10:]).all() and (saved["unused"] == TENSORS["unused"]).all()
    assert json.loads((tmp_path / "out/config.json").read_text())["torch_dtype"] == "float32"


def test_what_has_not_changed_is_saved_as_it_came_also_over_an_earlier_save(source, tmp_path):
    pretrained, out = jd.Pretrained(source, convert), tmp_path / "out"
    for params in optax.tree.zeros_like(pretrained.shapes), convert(TENSORS, np):
        pretrained.save(params, out)
    assert {file.name for file in out.iterdir()} == {file.name for file in source.iterdir()} - {"pytorch_model.bin"}
    assert {n: (x.dtype, x.tobytes()) for n, x in tensors_in(out).items()} == {
        n: (x.dtype, x.tobytes()) for n, x in TENSORS.items()
    }


def test_a_file_is_a_dict_that_may_be_frozen_or_a_part_of_the_parameters(tmp_path):
    save_file({"w": TENSORS["table"], "ids": np.arange(3)}, tmp_path / "w.safetensors")
    trainer = jd.distribute(lambda w, x: x.sum(), synced(optax.sgd(1.0)), plan_of(fsdp=2), precision="bfloat16")
    pretrained = jd.Pretrained(tmp_path / "w.safetensors")
    state = trainer.init({"base": pretrained, "head": np.ones(2)}, frozen=pretrained)
    assert (state.params["base"]["w"].dtype, state.frozen["w"].dtype) == (jnp.float32, jnp.bfloat16)
    assert (state.frozen["w"] == TENSORS["table"]).all() and state.frozen["ids"].tolist() == [0, 1, 2]
    pretrained.save(state.frozen, tmp_path / "out")
    assert tensors_in(tmp_path / "out")["ids"].dtype == np.int64


@pytest.mark.parametrize("qtype", ["int8", "nf4"])
def test_quantizing_reads_each_tensor_once(source, monkeypatch, qtype):
    def quantized(t):
        layers = [qwix.quantize(t[f"qkv.{i}"].T, qtype, channelwise_axes=[1], tiled_axes={0: 4}) for i in range(LAYERS)]
        return {"stack": jax.tree.map(lambda *xs: jnp.stack(xs), *layers), "table": 1 + t["scale"] * t["table"]}

    sizes, read = collections.Counter(), files.StoredTensor.read
    monkeypatch.setattr(
        files.StoredTensor, "read", lambda x, box: sizes.update({x.name: read(x, box).size}) or read(x, box)
    )
    trainer = jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(fsdp=8))
    state = trainer.init(0.0, frozen=jd.Pretrained(source, quantized))
    jax.tree.map(np.testing.assert_array_equal, state.frozen, quantized(jax.tree.map(jnp.asarray, TENSORS)))
    del sizes["scale"]
    assert sizes == {name: TENSORS[name].size for name in ["table", *(f"qkv.{i}" for i in range(LAYERS))]}


def test_each_shard_is_read_once_and_alone(source, monkeypatch):
    sizes, read = [], files.StoredTensor.read
    monkeypatch.setattr(
        files.StoredTensor, "read", lambda tensor, box: sizes.append(read(tensor, box).size) or read(tensor, box)
    )
    stack = jd.Pretrained(source, lambda t: jnp.stack([t[f"qkv.{i}"].T for i in range(LAYERS)]))
    jd.distribute(loss_fn, synced(optax.sgd(1.0)), plan_of(data=2, fsdp=4)).init(stack)
    assert sizes == [24 * WIDTH / 4] * LAYERS * 4


def truncate(folder):
    file = next(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-5])


def pointing_to(place):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"table": place}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, r"of-00002.safetensors is truncated.*again"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), r"of-00002.safetensors is missing"),
        (lambda folder: (folder / INDEX).unlink(), "but no model.safetensors.index.json"),
        (
            lambda folder: [file.unlink() for file in folder.glob("model*")],
            r"pytorch_model.bin is a pickle.*safetensors",
        ),
        (pointing_to("../other.safetensors"), r"\.\./other.safetensors, which is outside its folder"),
        (pointing_to("/other.safetensors"), "outside its folder"),
        (pointing_to("model-00001-of-00002.safetensors"), "puts table in .*, which lacks it"),
    ],
)
def test_bad_files_are_named(source, damage, message):
    damage(source)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        jd.Pretrained(source)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda t: t["tabel"], r"asks for 'tabel'.*nearest are \['table'"),
        (lambda t: t["qkv.0"].T.reshape(5, 5), r"qkv.0 is \(24, 8\)"),
        (lambda t: jnp.stack([t["out.0"], t["table"]]), r"head is \(12, 8\)"),
        (lambda t: np.stack([t["out.0"]]), "cannot call NumPy"),
        (lambda t: 1 + t["table"], r"cannot be undone.*add of table, at .*test_pretrained.py"),
        (lambda t: [t["table"], t["table"].T], "uses table twice"),
        (lambda t: {"table": jnp.pad(t["table"], [(0, 2), (0, 0)])}, "table has 16 trained numbers .* no place"),
        (lambda t: {"table": t["table"], "new": jnp.zeros(3)}, "new has 3 trained numbers"),
    ],
)
def test_a_convert_that_does_not_fit_or_cannot_be_undone_names_the_tensor(source, tmp_path, bad, message):
    pretrained = jd.Pretrained(source, bad)
    with pytest.raises((ValueError, TypeError), match=message):
        pretrained.save(random_like(pretrained.shapes), tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def pretrained_of(tmp_path, tensors, convert=None, name="model.safetensors"):
    save_file(tensors, tmp_path / name)
    return jd.Pretrained(tmp_path / name, convert)


def loaded(pretrained):
    trainer = jd.distribute(lambda w, x: x.sum(), synced(optax.sgd(1.0)), plan_of(fsdp=2))
    return trainer.init(np.ones(2), frozen=pretrained).frozen


def test_an_untrained_model_comes_back_to_the_bit_whatever_convert_does(tmp_path):
    def convert(t):
        new = jax.random.normal(jax.random.key(0), (2, WIDTH)).astype(jnp.bfloat16)
        return [t["half"]] * 3, jnp.concatenate([t["half"], new]), t["large"][:1], t["double"]

    tensors = {"half": TENSORS["table"], "large": np.array([2**24 + 1, 2**31 - 1], np.int32), "double": np.array([0.1])}
    pretrained = pretrained_of(tmp_path, tensors, convert)
    params = loaded(pretrained)
    jax.tree.map(np.testing.assert_array_equal, params, convert(jax.tree.map(jnp.asarray, tensors)))
    pretrained.save(params, tmp_path / "out")
    jax.tree.map(np.testing.assert_array_equal, tensors_in(tmp_path / "out"), tensors)


def test_a_save_changes_neither_a_teacher_nor_the_model_beside_an_adapter(source, tmp_path):
    tensors = dict.fromkeys(("student.embed.weight", "teacher.embed.weight"), TENSORS["table"])
    adapter = pretrained_of(tmp_path, tensors, lambda t: t["student.embed.weight"], "adapter.safetensors")
    adapter.save(np.zeros((WORDS, WIDTH)), source)
    saved = load_file(source / "adapter.safetensors")
    assert not saved["student.embed.weight"].any() and (saved["teacher.embed.weight"] == TENSORS["table"]).all()
    assert jd.Pretrained(source).shapes.keys() == TENSORS.keys()


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: jnp.round(t["w"] * 127.5).astype(jnp.int8),
        lambda t: (t["w"] * 1e10).astype(jnp.int32).T,
        lambda t: t["w"].astype(jnp.uint8),
        lambda t: t["double"].astype(jnp.float16),
        lambda t: t["double"].astype(jnp.int32),
    ],
)
def test_casts_in_convert_are_those_of_jax(tmp_path, convert):
    # Each of these doubles gives another number if it is not rounded to float32 first.
    double = np.array([1 + 2**-11 + 2**-40, 3 - 2**-40])
    tensors = {"w": np.float32([[1, -1, 0.5, np.nan], [300, -300, np.inf, -np.inf]]), "double": double}
    found = loaded(pretrained_of(tmp_path, tensors, convert))
    np.testing.assert_array_equal(found, jax.jit(convert)(tensors), strict=True)


MOVES = {
    "whole": lambda x: x,
    "slices": lambda x: [x[:1], x[1:3, ::-1].T],
    "picks": lambda x: x[np.array([3, 0, 3])],
    "copies": lambda x: [x, x[None].repeat(3, 0)],
    "one entry": lambda x: x[1, 1],
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_changed_numbers_are_saved_to_the_bit(tmp_path, move):
    steps = np.arange(8).reshape(4, 2)
    old = {"int32": np.int32(steps + 0x12345680), "uint32": np.uint32(steps), "int64": steps + 2**60}
    new = {"int32": np.int32(0x12345678 - steps), "uint32": np.uint32(2**32 - 1 - steps), "int64": -(2**62) - steps}
    old |= {"float64": steps + 0.1, "float32": np.float32(steps), "bool": steps > 3}
    new |= {"float64": steps + 0.1 + 1e-12, "float32": np.float32(-steps / 7.0), "bool": steps < 6}
    pretrained = pretrained_of(tmp_path, old, lambda t: jax.tree.map(move, t))
    pretrained.save(jax.tree.map(move, new), tmp_path / "out")
    is_read = np.isin(steps, np.concatenate([np.ravel(x) for x in jax.tree.leaves(move(steps))]))
    for name, saved in tensors_in(tmp_path / "out").items():
        np.testing.assert_array_equal(saved, np.where(is_read, new[name], old[name]), strict=True)


def test_copies_that_differ_in_their_last_bit_are_refused(tmp_path):
    pretrained = pretrained_of(tmp_path, {"w": np.ones(2, np.float32)}, lambda t: [t["w"], t["w"]])
    with pytest.raises(ValueError, match="uses w twice"):
        pretrained.save([np.float32([1, 1]), np.float32([1, 1 + 2**-23])], tmp_path / "out")


@pytest.mark.parametrize("value", [0.5, 300.0, np.nan])
def test_a_number_that_a_tensor_of_integers_cannot_hold_is_refused(tmp_path, value):
    pretrained = pretrained_of(tmp_path, {"w": np.int8([1, 2])}, lambda t: t["w"].astype(float))
    with pytest.raises(ValueError, match=f"w now holds {value}, but the files store it as int8"):
        pretrained.save(np.float32([1, value]), tmp_path / "out")


def save_with_ties(tmp_path, groups, read):
    """The tensors in each group start equal. Each that is read gets a change of its own, which is returned by name."""
    rng = np.random.default_rng(0)
    tensors = {}
    for group in groups:
        tensors |= dict.fromkeys(group.split(), np.float32(rng.integers(100, size=(4, 3))))
    pretrained = pretrained_of(tmp_path, tensors, lambda t: [t[name] for name in read.split()])
    pretrained.save([tensors[name] + i + 1 for i, name in enumerate(read.split())], tmp_path / "out")
    changes = {name: np.unique(x - tensors[name]).item() for name, x in tensors_in(tmp_path / "out").items()}
    return {name: change for name, change in changes.items() if change}


@pytest.mark.parametrize(
    ("groups", "read", "followers"),
    [
        (["tok_emb.weight output.weight"], "tok_emb.weight", {"output.weight": 1}),
        (["encoder.embed.w decoder.embed.w shared.w"], "encoder.embed.w", {"decoder.embed.w": 1, "shared.w": 1}),
        (["enc.embed dec.embed", "enc.mlp", "dec.mlp"], "enc.embed enc.mlp dec.mlp", {"dec.embed": 1}),
        (["enc.embed dec.embed", "enc.mlp", "dec.mlp", "dec.cross"], "enc.embed enc.mlp", {"dec.embed": 1}),
        (["embed head ema.embed ema.head", "mlp", "ema.mlp"], "embed mlp", {"head": 1}),
        (["a.embed a.head b.embed b.head", "a.mlp b.mlp"], "a.embed a.mlp", {"a.head": 1}),
        (["a.embed a.head b.embed b.head"], "a.embed b.embed", {"a.head": 1, "b.head": 2}),
        (["embed target.embed", "mlp target.mlp", "target.count"], "embed mlp", {}),
        (["embed.weight embed.weight_ema"], "embed.weight_ema", {}),
        (["layers.0.weight layers.1.weight"], "layers.0.weight", {}),
    ],
)
def test_tied_weights_follow_each_other_and_a_second_model_stays(tmp_path, groups, read, followers):
    changes = save_with_ties(tmp_path, groups, read)
    assert changes == {name: i + 1 for i, name in enumerate(read.split())} | followers


@pytest.mark.parametrize(
    ("groups", "read", "message"),
    [
        (["enc.embed dec.embed shared"], "enc.embed dec.embed", "shared equals both .* cannot follow both"),
        (["a.embed b.embed", "a.mlp", "b.mlp"], "a.embed a.mlp", "b.embed equals a.embed.*Let convert read b.embed"),
    ],
)
def test_a_tie_that_is_in_doubt_is_refused(tmp_path, groups, read, message):
    with pytest.raises(ValueError, match=message):
        save_with_ties(tmp_path, groups, read)


def test_a_number_that_its_type_cannot_hold_is_refused(tmp_path):
    pretrained = pretrained_of(tmp_path, {"w": np.array([1e5], np.float32), "ids": np.array([2**40])})
    with pytest.raises(ValueError, match="ids holds integers that do not fit int32"):
        loaded(pretrained)
    with pytest.raises(ValueError, match="w holds 100000, too much for float16"):
        pretrained.save({"w": np.array([1e5]), "ids": np.array([0])}, tmp_path / "out", dtype="float16")
    with pytest.raises(ValueError, match=r"w in .* is of type F8_E4M3"):
        pretrained_of(tmp_path, {"w": np.ones(2, jnp.float8_e4m3fn)})


def test_a_save_spares_its_source_and_leaves_nothing_if_it_is_interrupted(source, tmp_path, monkeypatch):
    pretrained, params = jd.Pretrained(source, convert), convert(TENSORS, np)
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(ValueError, match="write over the pretrained model"):
        pretrained.save(params, tmp_path / "link")
    with pytest.raises(ValueError, match=r"At table, params has shape \(3,\), but convert gives shape \(10, 8\)"):
        pretrained.save(params | {"table": np.ones(3)}, tmp_path / "out")

    def interrupted(self, position):
        assert not list(tmp_path.glob("out/**/*.safetensors*"))  # as a killed process would leave it
        if position == 9:
            raise KeyboardInterrupt
        return tensor(self, position)

    tensor = inverse.Inverse.tensor
    monkeypatch.setattr(inverse.Inverse, "tensor", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pretrained.save(params, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.exhaustive
@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_two_processes_hold_their_own_shards_and_about_one_tensor_more(tmp_path):
    (tmp_path / "source").mkdir()
    tensors = {f"w{i}": np.full((4096, 4096), i, np.float32) + np.arange(4096, dtype=np.float32) for i in range(8)}
    save_file(tensors, tmp_path / "source/model.safetensors")
    launch = [sys.executable, "-m", "jaxdist", "launch", "-n", "2", "--devices-per-process", "1"]
    done = subprocess.run(
        [*launch, "-m", "tests.pretrained.job", tmp_path],
        env=ENVIRONMENT,
        timeout=TIMEOUT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for rank in 0, 1:
        reading, saving = json.loads((tmp_path / f"{rank}.json").read_text())
        print(f"Beyond its shards, in tensors: {reading / 2**26 - 4:.1f} to read, and {saving / 2**26:.1f} to save.")
        assert reading < (4 + 2) * 2**26 and saving < 3 * 2**26
    assert all(np.array_equal(x, tensors.pop(name)) for name, x in tensors_in(tmp_path / "out").items()) and not tensors
