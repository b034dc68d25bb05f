"""Runs the checks in every process, and prints a table in Markdown, a row as soon as it is known."""

import collections
import importlib.metadata
import os
import platform
import sys
import threading
from collections.abc import Iterable

import jax

from jaxdist._check.checks import Check
from jaxdist._runtime.exchange import from_each


def run_checks(checks: Iterable[Check], timeout: float) -> bool:
    """Runs the checks, and returns whether all passed. One that takes over `timeout` seconds ends the process."""
    _say(*_heading(), "", "| Part | Check | Result | Details |", "|---|---|---|---|")
    results = []
    for check in checks:
        watchdog = threading.Timer(timeout, _give_up, [check, timeout])
        watchdog.daemon = True
        watchdog.start()
        outcomes = from_each(lambda check=check: _outcome(check))  # type: ignore[misc]
        watchdog.cancel()
        failures = [(process, details) for process, (has_passed, details) in enumerate(outcomes) if not has_passed]
        process, details = failures[0] if failures else (0, outcomes[0][1])
        where = f"in process {process}: " if failures and len(outcomes) > 1 else ""
        _say(_row(check, "FAILED" if failures else "ok", where + details))
        results.append(not failures)
    _say("", f"{sum(results)} of {len(results)} checks passed.")
    return all(results)


def _heading() -> list[str]:
    installed = {x.name: x.version for x in importlib.metadata.distributions()}
    packages = [f"{name} {installed[name]}" for name in ("jaxdist", "jax", "jaxlib", "libtpu") if name in installed]
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    own = jax.local_devices()[0]
    memory = (own.memory_stats() or {}).get("bytes_limit")
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    devices += f" with {memory / 2**30:.0f} GiB each" if memory else ""
    return [
        f"{', '.join(packages)}, Python {platform.python_version()}, {platform.system()} on {platform.machine()}",
        f"Devices: {devices} ({_cell(own.client.platform_version)}). Processes: {jax.process_count()}.",
    ]


def _outcome(check: Check) -> tuple[bool, str]:
    try:
        return True, check.run()
    except Exception as error:  # Whatever goes wrong is a finding.
        return False, f"{type(error).__name__}: {error}"


def _give_up(check: Check, timeout: float) -> None:
    """Reports a check that hangs, and ends the process, since a collective cannot be interrupted."""
    details = f"process {jax.process_index()} has no answer after {timeout:g} s. If it is only slow, raise --timeout."
    print(_row(check, "FAILED", details), file=sys.stderr if jax.process_index() else sys.stdout, flush=True)
    os._exit(1)


def _row(check: Check, result: str, details: str) -> str:
    return f"| {check.part} | {check.name} | {result} | {_cell(details)} |"


def _cell(text: str) -> str:
    return " ".join(text.split())[:300].replace("|", r"\|")


def _say(*lines: str) -> None:
    if jax.process_index() == 0:
        print(*lines, sep="\n", flush=True)
