import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest


class Output(NamedTuple):
    text: str

    def numbers(self, label: str) -> list[float]:
        return [float(number) for number in re.findall(rf"{label} (\S+?),?(?:\s|$)", self.text)]


@pytest.fixture(scope="session")
def run() -> Callable[..., Output]:
    """Runs an example as a user would, in a process of its own or in a launched job."""

    def run(script: str, *arguments: object, processes: int = 1, fails: bool = False) -> Output:
        launcher = ["-m", "jaxdist", "launch", "-n", processes] if processes > 1 else []
        command = [sys.executable, *launcher, Path(__file__).with_name(script), *arguments]
        env = os.environ | {"JAX_PLATFORMS": "cpu"}
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=env, timeout=900, check=False)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return Output(done.stderr if fails else done.stdout)

    return run
