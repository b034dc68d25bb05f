"""Reading a config: spellings, files, and what is refused."""

import codecs
import dataclasses
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdist as jd
from jaxdist import DistributedStrategy, GradientStrategy, LearningRateScaling
from jaxdist import DistributedTrainingConfig as Config
from jaxdist._config.values import make

SETTINGS = {
    "strategy": "hybrid",
    "num_workers": 8,
    "sync_interval": 10,
    "mixed_precision": True,
    "lr_scaling": "sqrt",
    "mesh": {"data": 2, "model": -1},
    "averaging": {"name": "momentum", "momentum": 0.5},
    "rules": [["Dense_0/kernel", ["none", "model"]]],
}
FILES = {
    "toml": """# für zwei Inseln
Strategy = "HybridParallel"
numworkers = "8"
SYNC-INTERVAL = 10
mixedPrecision = true
lr_scaling = "Square Root"
rules = [["Dense_0/kernel", ["none", "model"]]]
averaging = {name = "Momentum", momentum = "0.5"}

[mesh]
data = 2
Model = -1
""",
    "yaml": """---
strategy: hybrid-parallel  # für zwei Inseln
num_workers: 8.0
syncinterval: 010
mixed_precision: yes
lr_scaling: SQUARE_ROOT
compression:
mesh: {data: 2, model: "-1"}
averaging:
  name: momentum
  momentum: 5e-1
rules:
  Dense_0/kernel: [null, model]
""",
    "json": json.dumps({**SETTINGS, "rules": [["Dense_0/kernel", [None, "model"]]], "rank": None}, indent=2),
}
SAVED_AS = {
    "unix": str.encode,
    "notepad": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "pasted": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_than_utf_8_is_named(tmp_path, encoding):
    (tmp_path / "run.toml").write_text("# Größe\naccumulate = 2", encoding)
    with pytest.raises(ValueError, match=r"not in UTF-8.*Save it again"):
        Config.from_file(tmp_path / "run.toml")


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("suffix", FILES)
def test_files_load_as_people_type_and_save_them(tmp_path, suffix, saved_as):
    path = tmp_path / f"run.{suffix.upper()}"
    path.write_bytes(SAVED_AS[saved_as](FILES[suffix]))
    config = Config.from_file(path)
    assert config.to_dict() == Config().to_dict() | SETTINGS
    assert config.strategy is DistributedStrategy.HYBRID_PARALLEL
    assert config.rules == (("Dense_0/kernel", P(None, "model")),)


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        *[
            ("strategy", spelling, DistributedStrategy.DATA_PARALLEL)
            for spelling in ("DataParallel", "data-parallel", " Data ", "DistributedStrategy.DATA_PARALLEL", None)
        ],
        ("strategy", "FullySharded", DistributedStrategy.FULLY_SHARDED),
        ("gradient_strategy", "ReduceToRoot", GradientStrategy.REDUCE_TO_ROOT),
        ("lr_scaling", "None", LearningRateScaling.NONE),
        ("lr_scaling", "2.5", 2.5),
        ("num_workers", np.int64(4), 4),
        ("mixed_precision", "FP16", "float16"),
        ("mixed_precision", jnp.bfloat16, "bfloat16"),
        ("mixed_precision", "False", False),
        ("backend", "NCCL", "nccl"),
        ("averaging", "WeightedByData", "weighted_by_data"),
        ("compression", "BF16", "bfloat16"),
    ],
)
def test_values_are_read_in_any_spelling(name, given, read):
    value = getattr(Config(**{name: given}), name)
    assert (value, type(value)) == (read, type(read))


def test_a_config_is_a_frozen_value():
    config = Config(**SETTINGS)
    copies = Config.from_dict(json.loads(json.dumps(config.to_dict()))), pickle.loads(pickle.dumps(config))
    assert {config, *copies, dataclasses.replace(config)} == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.sync_interval = 2
    with pytest.raises(TypeError):
        config.mesh["data"] = 4


def test_a_rank_that_was_looked_up_is_not_written_down():
    config = Config()
    assert (config.rank, config.is_master) == (0, True)
    for same in config, dataclasses.replace(config, sync_interval=2):
        assert not {"rank", "is_master"} & same.to_dict().keys()
    assert Config(rank=3, is_master="no").to_dict().items() >= {("rank", 3), ("is_master", False)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sync_intervall": 2}, "Unknown setting 'sync_intervall'. Did you mean 'sync_interval'"),
        ({"numWorkers": 2, "num_workers": 2}, "'num_workers' is given twice"),
        ({"strategy": "zero"}, "Choose from: data, model, hybrid, pipeline, fsdp, auto"),
        ({"backend": "ncll"}, "Did you mean 'nccl'"),
        ({"num_workers": 0}, "num_workers: Expected a whole number, at least 1, but got 0"),
        ({"num_workers": True}, "but got True"),
        ({"sync_interval": 2.5}, "but got 2.5"),
        ({"sync_interval": "nan"}, "but got 'nan'"),
        ({"lr_scaling": -1}, "Choose from: linear, sqrt, none. A number above 0 works too"),
        ({"mixed_precision": "float4"}, "Choose from: true, false, bfloat16, float16, float8"),
        ({"mesh": {"tensor": 2}}, "Choose from: data, stage, fsdp, expert, sequence, model"),
        ({"rules": [["(", ["model"]]]}, "Expected a regular expression"),
        ({"rules": ["kernel"]}, "Expected a pattern and an axis for each dim"),
        ({"averaging": {"name": "ema", "decai": 0.5}}, "Did you mean 'decay'"),
        ({"averaging": {"name": "ema", "decay": 1.5}}, "decay=1.5 must be at least 0 and below 1"),
        ({"averaging": {"decay": 0.5}}, "Expected a table with a name, one of arithmetic"),
        ({"compression": "top_k"}, "'fraction'.*Give its options in a table"),
        ({"compression": {"name": "quantized", "bits": "3"}}, "bits=3, but it must be 2, 4 or 8"),
        ([1], "A config must be a table of settings"),
    ],
)
def test_a_wrong_setting_is_named_with_the_right_ones(settings, message):
    with pytest.raises(ValueError, match=message):
        Config.from_dict(settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"averaging": "diloco", "num_workers": 1}, "averaging='diloco' acts between replicas"),
        ({"sync_interval": 4, "strategy": "fsdp"}, "sync_interval=4 acts between replicas"),
        ({"compression": "int8", "strategy": "hybrid", "mesh": {"model": 2}, "num_workers": 2}, "only one replica"),
        ({"gradient_strategy": "reduce_to_root", "sync_interval": 2}, "keeps the replicas equal"),
        ({"gradient_strategy": "no_sync", "compression": "int8"}, "has neither"),
        ({"mesh": {"model": 2}}, "Use strategy='hybrid'"),
        ({"strategy": "hybrid"}, "needs the sizes of its axes"),
        ({"strategy": "hybrid", "mesh": {"model": 3}, "num_workers": 8}, "does not fit num_workers=8"),
        ({"strategy": "hybrid", "mesh": {"model": -1, "fsdp": -1}}, "more than one axis"),
        ({"strategy": "auto", "mesh": {"model": 2}}, "strategy='auto' chooses the plan"),
        ({"microbatches": 4}, "microbatches=4 acts on the stage axis"),
        ({"shard": "optimizer"}, "shard='optimizer' acts on the fsdp axis"),
        ({"rank": 1, "is_master": True}, "rank=1 contradicts is_master=True"),
    ],
)
def test_a_contradiction_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        Config(**settings)


# Each list holds the one before it nine times, which makes 9**9 values.
NESTED_ALIASES = "rules:\n- &a0 [x]\n" + "".join(f"- &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.ini", "", "must end in one of .toml, .json, .yaml, .yml"),
        ("run.toml", "#" * 1_000_001, "at most 1 MB"),
        ("run.toml", "strategy = data", "not valid TOML.*line 1"),
        ("run.toml", "", "holds no settings"),
        ("run.yaml", "# nothing", "holds no settings"),
        ("run.json", '{"rank": 0, "rank": 1}', "'rank' is given twice"),
        ("run.json", "[" * 100_000, "nested too deeply"),
        ("run.yaml", "rank: 0\nrank: 1", "'rank' is given twice"),
        ("run.yaml", "rules: " + "[" * 20 + "]" * 20, "nested too deeply"),
        ("run.yaml", "rules: &loop [*loop]", "not valid YAML"),
        ("run.yaml", NESTED_ALIASES, "more than 5,000 values"),
        ("run.yaml", "mesh: [", "not valid YAML"),
        ("run.yaml", "strategy: !!python/name:os.getcwd x", "Unknown DistributedStrategy 'x'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        Config.from_file(tmp_path / name)


def test_strategies_and_compressors_may_be_objects():
    objects = {"averaging": jd.averaging.diloco(), "compression": jd.compression.top_k(0.1)}
    assert Config.from_dict(Config(**objects).to_dict()).to_dict().items() >= objects.items()


def test_a_robust_strategy_takes_another_as_its_weights():
    table = {"name": "trimmed_mean", "fraction": 0.2, "weights": {"name": "federated", "fraction": 0.5}}
    config = jd.DistributedTrainingConfig(averaging=table)
    strategy = make(jd.averaging, config.averaging)
    assert (strategy.trim, strategy.weight.fraction) == (0.2, 0.5) and config.to_dict()["averaging"] == table
