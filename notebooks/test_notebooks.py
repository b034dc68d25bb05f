"""Executes each notebook, and then checks in its kernel what its text says of the results."""

from pathlib import Path

import matplotlib.font_manager  # noqa: F401 (builds the font cache now, or a notebook would, with a notice on stderr)
import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
CLAIMS = {
    "1_quick_start": """
assert np.mean(after[-20:]) < np.mean(before[-20:]) < 0.2
assert after[0] < 2 * np.mean(before[-20:])
""",
    "2_parallelism": """
assert alone[-1] < alone[0] / 4
assert all(abs(curve - alone).max() < 1e-5 for curve in curves.values())
held = {name: report.memory["params"] / reports["data"].memory["params"] for name, report in reports.items()}
assert all(0.24 < share < 0.26 for name, share in held.items() if name != "data"), held
assert temporaries[4] < temporaries[1] / 2
assert abs(mixtures["expert"][0] - mixtures["fsdp"][0]) < 1e-6 and mixtures["expert"][1] < mixtures["fsdp"][1] / 4
assert metrics["load"].sum() == 1024 and metrics["load"].max() > 128
""",
    "3_averaging_and_compression": """
_, full, best = curves["all-reduce"][:, -1]
savings = {"bfloat16": 2, "int8": 4, "PowerSGD, rank 2": 13, "local SGD": 16}
for name, saving in (savings | {"local SGD, 4 bits": 120, "local SGD, 2 bits": 220}).items():
    _, sent, loss = curves[name][:, -1]
    assert abs(full / sent / saving - 1) < 0.05 and loss < 1.05 * best, (name, sent, loss)
assert curves["DiLoCo"][2, 1] < curves["all-reduce"][2, 1] and curves["DiLoCo"][2, -1] > 1.5 * best
""",
    "4_learning_rate_scaling": """
assert curves["none"][-1][-1] > 2 * curves["sqrt"][-1][-1] > 4 * curves["linear"][-1][-1]
assert all(curve[-1] < 1.25 * alone[-1] for curve in curves["linear"])
""",
}


def check_outputs(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_is_stored_with_plots_and_without_warnings(path):
    check_outputs(nbformat.read(path, as_version=4))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_and_shows_what_it_says(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Most of the time goes into compiling.
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    check_outputs(nbclient.execute(notebook, cwd=tmp_path, timeout=180))
