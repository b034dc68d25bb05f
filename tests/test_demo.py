import codecs
import importlib.metadata
import re

import pytest

from jaxdist._cli.main import main
from jaxdist._demo import text


def held_out(output):
    return tuple(map(float, re.search(r"Held-out loss: ([\d.]+) .*entropy: ([\d.]+)", output).groups()))


@pytest.mark.exhaustive
@pytest.mark.devices(2)
def test_it_learns_and_resumes_under_another_strategy(tmp_path, capsys):
    (tmp_path / "run.toml").write_text("num_workers = 2\n")
    options = ["--config", str(tmp_path / "run.toml"), "--checkpoint", str(tmp_path / "run")]
    assert main(["demo", "--steps", "60", *options]) == 0
    first = capsys.readouterr().out
    assert "data=2 x stage=1" in first and "tokens/s" in first and "Sample:" in first
    loss, entropy = held_out(first)
    assert loss < entropy - 0.3

    assert main(["demo", "--steps", "60", "--strategy", "pipeline", *options]) == 0
    second = capsys.readouterr().out
    assert "data=1 x stage=2" in second and "Resumed from step 60" in second
    assert held_out(second) == pytest.approx((loss, entropy), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--steps", "0"], "--steps=0"), (["--text", "missing.txt"], "missing.txt"), (["--strategy", "dta"], "'data'")],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    assert main(["demo", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_text_must_be_in_utf_8_and_long_enough(tmp_path):
    path, words = tmp_path / "text", "Grüße, 世界! " * 40
    for data in words.encode(), codecs.BOM_UTF8 + words.encode():
        path.write_bytes(data)
        assert b"".join(map(bytes, text.load(path))) == words.encode()
    path.write_text(words, "utf-16")
    with pytest.raises(ValueError, match="not in UTF-8"):
        text.load(path)
    path.write_text("short")
    with pytest.raises(ValueError, match="has 5 bytes"):
        text.load(path)


def test_a_sample_cannot_command_the_terminal():
    assert text.printable(b"a\x1b[2J\xff\n") == "a [2J\ufffd\n"
    assert text.printable("caf\u00e9".encode(), "ascii") == "caf?"


def test_the_package_runs_from_a_source_tree_that_is_not_installed(monkeypatch, capsys):
    def not_installed(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr("importlib.metadata.version", not_installed)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert "not installed" in capsys.readouterr().out
