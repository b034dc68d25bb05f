"""Programs written against a release keep working, and its checkpoints open."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from packaging.version import Version

import jaxdist as jd
from tests.release.runs import RUNS, STEPS, advance, contents
from tests.release.surface import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
SAVED = [
    pytest.param(release, name, id=f"{release.name}-{name}")
    for release in RELEASES
    for name, run in RUNS.items()
    if Version(run.since) <= Version(release.name)
]


# These defaults have become None, which leaves the choice to the memory limit and changes no number.
LEFT_TO_MEMORY = {("accumulate", "1"), ("recompute", "True")}


def accepts_the_same_calls(old, new):
    """A parameter may be added after the positional ones, with a default."""
    old = [[*x[:2], "None"] if (x[0], x[2]) in LEFT_TO_MEMORY and x not in new else x for x in old]
    positional = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
    added = [parameter for parameter in new if parameter not in old]
    is_all_kept = new[: len(positional)] == positional and all(parameter in new for parameter in old)
    return is_all_kept and all(default != "required" or kind.startswith("VAR") for _, kind, default in added)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_every_name_parameter_and_flag_is_still_there(release):
    then, now = json.loads((release / "surface.json").read_text()), surface()
    assert [name for name in then if name not in now] == []
    assert [name for name, old in then.items() if old and not accepts_the_same_calls(old, now[name])] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(("release", "name"), SAVED)
def test_a_checkpoint_opens_whole_and_goes_on_as_it_did(release, name):
    expected, (trainer, like) = json.loads((release / f"{name}.json").read_text()), RUNS[name].start()
    state = jd.Checkpointer(release / name).restore(like)
    assert contents(state) == expected["saved"]

    # Float16 products round differently from one processor to the next.
    tolerance = 1e-3 if trainer.precision else 1e-5
    for path, x in contents(jax.device_get(trainer.params(advance(trainer, state, STEPS)))).items():
        np.testing.assert_allclose(x, expected["last"][path], rtol=0, atol=tolerance)
