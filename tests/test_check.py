"""CI also runs the whole of `jaxdist check` from clean installs, alone and as a job."""

import ast
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._check import checks, table
from jaxdist._cli import check
from jaxdist._cli.main import main
from tests.models import plan_of


def run(monkeypatch, capsys, *names):
    chosen = [x for x in checks.all_checks() if x.name in names]
    monkeypatch.setattr(check, "all_checks", lambda: chosen)
    return main(["check"]), [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line[:2] == "| "][1:]


@pytest.mark.devices(8)
def test_what_works_is_a_row_with_its_figure(monkeypatch, capsys):
    status, rows = run(monkeypatch, capsys, "a matmul on each", "float32, a soft cap", "expert=2", *checks._COLLECTIVES)
    assert status == 0 and [row[2] for row in rows] == ["ok"] * 8
    assert "GFLOP/s" in rows[0][3] and "in blocks" in rows[1][3] and "GB/s" in rows[3][3]


@pytest.mark.devices(2)
@pytest.mark.exhaustive
def test_the_measured_rates_can_be_pasted_into_a_report(monkeypatch, capsys):
    two = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda: two)
    status, (row,) = run(monkeypatch, capsys, "for trainer.report")
    rates = ast.literal_eval(row[3].split("`")[1].removeprefix("rates="))
    assert status == 0 and rates.keys() == {"flops", "memory_bandwidth", "bandwidth", "latency"}
    trainer, x = jd.distribute(lambda w, x: (x @ w).mean(), optax.sgd(0.1), plan_of(data=1)), np.ones((2, 2), "float32")
    assert trainer.report(trainer.init(x), x, rates=rates).rates.flops == rates["flops"]


def test_a_wrong_kernel_or_an_error_fails_and_the_rest_still_run(monkeypatch, capsys):
    def refused(*_, **__):
        raise RuntimeError("no kernel |\nimage")

    monkeypatch.setattr(jd, "attention", lambda *x, **_: jax.nn.dot_product_attention(*x))
    monkeypatch.setattr(jd, "cross_entropy", refused)
    status, (wrong, error) = run(monkeypatch, capsys, "bfloat16, causal", "float32")
    assert status == 1 and wrong[2] == "FAILED" and "off by" in wrong[3]
    assert error[2:] == ["FAILED", r"RuntimeError: no kernel \| image |"]


@pytest.mark.parametrize(("devices", "plans"), [(1, 1), (2, 5), (9, 5), (11, 2)])
def test_only_plans_that_fit_are_tried(devices, plans):
    meshes = checks._meshes(devices)
    assert len(meshes) == plans and all(jax.tree.reduce(int.__mul__, sizes) == devices for sizes in meshes)


def test_a_check_that_hangs_ends_the_process():
    code = (
        f"import time; from {table.__name__} import Check, run_checks; "
        "run_checks([Check('collective', 'stuck', lambda: time.sleep(60))], 0.1)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=50)
    assert done.returncode == 1 and "| collective | stuck | FAILED | process 0 has no answer" in done.stdout
