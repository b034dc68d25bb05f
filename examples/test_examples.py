"""Each example, run as a script."""

import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("name", ["linen_pmap", "nnx_shard_map"])
def test_flax_loop_learns_as_on_one_device(run, name, monkeypatch, capsys):
    output = run(f"{name}.py")
    assert output.numbers("test accuracy:")[-1] > 0.95

    monkeypatch.syspath_prepend(Path(__file__).parent)
    importlib.import_module(name).main(steps=50)  # This process simulates no devices.
    alone = output._replace(text=capsys.readouterr().out)
    assert output.numbers("loss")[:1] == pytest.approx(alone.numbers("loss"), abs=1e-4)


def test_fedavg_learns_the_digits_and_the_median_does_so_despite_garbage(run):
    mean, spoiled, median = run("fedavg_digits.py").numbers("test accuracy:")[2::3]
    assert mean > 0.85 and spoiled < 0.2 and median > 0.7


def test_a_mixture_learns_on_four_devices_as_on_one(run, tmp_path):
    arguments = "--steps", 20, "--plot", tmp_path / "loads.png"
    alone, split = (run("mixture.py", "--devices", count, *arguments) for count in (1, 4))
    assert "Plan(expert=4)" in split.text and split.numbers("loss") == pytest.approx(alone.numbers("loss"), abs=2e-3)
    assert split.numbers("loss")[-1] < 3.5 and (tmp_path / "loads.png").read_bytes().startswith(b"\x89PNG")
