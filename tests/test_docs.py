"""The manual's code runs, its links lead somewhere, and the API reference is current."""

import doctest
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdist as jd
from tests.processes.jobs import ENVIRONMENT, TIMEOUT

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES}
ELSEWHERE = "models.md", "pytorch.md"  # They need other libraries, so `tests/zoo` and `tests/pytorch` run them.


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks and name not in ELSEWHERE])
def test_code_in_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in BLOCKS[page]:
        if block.startswith("# A script of its own"):
            subprocess.run([sys.executable, "-c", block], env=ENVIRONMENT, timeout=TIMEOUT, check=True)
        elif not block.startswith("# With the torch extra"):
            exec(compile(block, page, "exec"), namespace)


@pytest.mark.exhaustive
def test_the_guide_runs_under_the_launcher(tmp_path):
    (tmp_path / "train.py").write_text("\n".join(BLOCKS["guide.md"]))
    command = [sys.executable, "-m", "jaxdist", "launch", "-n", "2", "--devices-per-process", "2", "train.py"]
    subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, timeout=TIMEOUT, check=True)
    with jd.Checkpointer(tmp_path / "run") as checkpointer:
        assert checkpointer.latest_step() == 20


@pytest.mark.exhaustive
@pytest.mark.devices(4)
@pytest.mark.parametrize("name, times_less", [("compressed", 7.5), ("in_rounds", 120), ("in_rounds_at_2_bits", 250)])
def test_the_chains_to_copy_save_what_the_manual_says(name, times_less):
    chains = {}
    exec("".join(BLOCKS["choosing.md"]), chains)
    params = {"table": jnp.ones((256, 128)), "blocks": [{"weight": jnp.eye(128), "gain": jnp.ones(128)}]}
    tokens = jnp.arange(8)

    def loss_fn(params, tokens):
        (block,) = params["blocks"]
        return (params["table"][tokens] @ block["weight"] * block["gain"]).var(-1)

    def bytes_per_step(chain):
        trainer = jd.distribute(loss_fn, chain, jd.data_parallel(devices=jax.devices()[:4]))
        return trainer.report(trainer.init(params), tokens).bytes_per_step

    assert bytes_per_step(chains["exact"]) / bytes_per_step(chains[name]) == pytest.approx(times_less, rel=0.03)


@pytest.mark.exhaustive
@pytest.mark.devices(8)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_recipe_for_dp_sgd_clips_as_optax_does_and_adds_its_noise_once(accumulate):
    recipe = {}
    exec(BLOCKS["recipes.md"][0] + next(block for block in BLOCKS["recipes.md"] if "add_noise" in block), recipe)
    model, x = eqx.nn.MLP(4, 4, 64, 2, key=jax.random.key(0)), 5 * recipe["x"]
    by_example = jax.vmap(lambda row: eqx.filter_grad(lambda m: recipe["loss_fn"](m, row[None])[0])(model))(x)
    sums, clipped = optax.per_example_global_norm_clip(jax.tree.leaves(by_example), recipe["CLIP"])

    def beyond_the_clipped_mean(*links):
        tx = optax.chain(jd.all_reduce(), *links, optax.sgd(1.0))
        trainer = jd.distribute(recipe["clipped_loss"], tx, accumulate=accumulate)
        before = jax.tree.leaves(eqx.filter(model, eqx.is_array))
        after = jax.tree.leaves(trainer.step(trainer.init(model), x)[0].params)
        return jnp.concatenate([(a - b - c / len(x)).ravel() for a, b, c in zip(before, after, sums, strict=True)])

    assert clipped > 8 and jnp.abs(beyond_the_clipped_mean()).max() < 1e-6
    assert beyond_the_clipped_mean(recipe["noise"]).std() == pytest.approx(1.1 / 32, rel=0.05)


@pytest.mark.exhaustive
@pytest.mark.devices(8)
def test_examples_in_docstrings():
    left_out = "jaxdist.__main__", "jaxdist._torch."  # The latter need PyTorch, and have no examples.
    names = [m.name for m in pkgutil.walk_packages(jd.__path__, "jaxdist.") if not m.name.startswith(left_out)]
    given = {"jax": jax, "jnp": jnp, "optax": optax, "jd": jd}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=given, verbose=False) for name in names]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_api_reference_is_current():
    build = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["build"]
    assert (ROOT / "docs" / "api.md").read_text() == build(), "Run python docs/build_api.py."
