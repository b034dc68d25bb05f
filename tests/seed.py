"""The seed that picks the cases of every sampled sweep. It follows the commit, unless JAXDIST_SEED sets it."""

import os
import subprocess
from pathlib import Path


def _seed_of_commit() -> int:
    """The first 7 digits of the commit's hash, or 0 in a copy without git."""
    try:
        commit = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True
        )
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(commit[:7], 16)


def _seed() -> int:
    given = os.environ.get("JAXDIST_SEED")
    if not given:
        return _seed_of_commit()
    if not given.isdecimal():
        raise ValueError(f"JAXDIST_SEED={given!r} must be a whole number. Copy the one that pytest printed.")
    return int(given)


SEED = _seed()

# xdist's workers inherit this, so they collect the same cases even if a commit is made while they start.
os.environ["JAXDIST_SEED"] = str(SEED)
