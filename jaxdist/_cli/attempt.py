"""One run of the script on this machine, from its start until it finishes, fails or is stopped."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from jaxdist._cli.workers import POLL_SECONDS, Workers, say
from jaxdist._runtime.ending import GRACE_VARIABLE
from jaxdist._runtime.schedulers import Job, coordinator_keywords
from jaxdist._runtime.start import malloc_environment

_TIMED_OUT = 124  # as for the `timeout` command
_STACK_SECONDS = 1.0


class NodeAssignment(NamedTuple):
    """This machine's part in an attempt."""

    nodes: int
    node_rank: int
    host: str  # of node 0
    port: int
    restart: int


class AttemptResult(NamedTuple):
    """How an attempt has ended on one machine.

    Attributes:
        ending: "stopped" on request, with a chance to save; "abandoned" because another machine's part has ended.
        has_trained: Whether a step was taken.
        startup_error: The script's error before its first step, if it is of a kind that a wrong size can cause.
        blames_size: Whether the error is known to be about the size.
    """

    ending: Literal["finished", "stopped", "failed", "abandoned"]
    status: int = 0
    has_trained: bool = False
    startup_error: str | None = None
    blames_size: bool = False


class StopReason(NamedTuple):
    """A reason, from the other machines, to end the attempt."""

    text: str
    can_save: bool  # False once a process is gone, since a save needs them all


def attempt(
    args: argparse.Namespace,
    place: NodeAssignment,
    caught: list[signal.Signals],
    stop_reason: Callable[[], StopReason | None] = lambda: None,
) -> AttemptResult:
    """Runs the script's processes on this machine until they end.

    Args:
        caught: The signals that have reached the launcher. The list grows while the attempt runs.
        stop_reason: Asks whether the other machines give a reason to end the attempt.
    """
    # -P keeps this package's folder off the script's import path.
    entry = [sys.executable, "-u", "-P", str(Path(__file__).with_name("entry.py"))]
    with Workers([*entry, *["-m"] * args.module, *args.script], _environments(args, place)) as workers:
        outcome = _watch(workers, args, caught, stop_reason)
        if workers.notes("stopped") and outcome.ending in ("finished", "failed"):
            say("a process of the job has got SIGTERM, and all have stopped")
            outcome = outcome._replace(ending="stopped")
        if workers.notes("trained"):
            return outcome._replace(has_trained=True)
        about_size, others = list(workers.notes("bad_size").values()), list(workers.notes("bad_value").values())
        return outcome._replace(startup_error=next(iter(about_size + others), None), blames_size=bool(about_size))


def _watch(
    workers: Workers,
    args: argparse.Namespace,
    caught: list[signal.Signals],
    stop_reason: Callable[[], StopReason | None],
) -> AttemptResult:
    while not caught:
        statuses = workers.poll()
        if failed := {rank: status for rank, status in statuses.items() if status}:
            _name_failures(workers, failed)
            return AttemptResult("failed", _shell_status(next(iter(failed.values()))))
        if None not in statuses.values():
            return AttemptResult("finished")
        if args.progress_timeout and workers.quiet_seconds() > args.progress_timeout:
            say(f"no progress for {args.progress_timeout} seconds; the Python stack of each rank follows")
            _name_failures(workers, {})
            workers.send(signal.SIGQUIT)
            workers.wait(_STACK_SECONDS)
            return AttemptResult("failed", _TIMED_OUT)
        if (reason := stop_reason()) is not None:
            say(reason.text)
            if not reason.can_save:
                return AttemptResult("abandoned")
            break
        time.sleep(POLL_SECONDS)
    _stop(workers, args.grace, caught)
    return AttemptResult("stopped")


def _stop(workers: Workers, grace: int, caught: list[signal.Signals]) -> None:
    workers.send(signal.SIGTERM)
    hint = "; press Ctrl-C again to end them now" if signal.SIGINT in caught else ""
    say(f"the processes have {grace} seconds to save and stop{hint}")
    workers.wait(grace, give_up=lambda: caught.count(signal.SIGINT) > 1)
    if late := workers.running():
        say(
            f"killing rank {', '.join(map(str, late))}, which did not stop in time. To lose no step, "
            "save when jaxdist.stop_requested says so, and give a --grace that is long enough."
        )
        workers.send(signal.SIGKILL)


def _name_failures(workers: Workers, failed: dict[int, int]) -> None:
    for rank in workers.frozen():
        say(f"rank {rank} is frozen and sends no heartbeat")
    for rank, status in failed.items():
        cause = f" ({signal.strsignal(-status)}, signal {-status})" if status < 0 else ""
        say(f"rank {rank} failed with exit status {_shell_status(status)}{cause}")


def _environments(args: argparse.Namespace, place: NodeAssignment) -> dict[int, dict[str, str]]:
    """The environment of each process on this machine, by rank."""
    size, devices = place.nodes * args.processes, args.devices_per_process or 1
    environments = {}
    for local_rank in range(args.processes):
        rank = place.node_rank * args.processes + local_rank
        keywords = {
            **coordinator_keywords(place.host, place.port, one_machine=place.nodes == 1),
            "num_processes": size,
            "process_id": rank,
            "local_device_ids": list(range(local_rank * devices, (local_rank + 1) * devices)),
            "heartbeat_timeout_seconds": args.heartbeat_timeout,
            "cluster_detection_method": "deactivate",
        }
        environments[rank] = {
            **os.environ,
            **malloc_environment(),
            **Job(rank, size, keywords, args.devices_per_process).environment(),
            **({"JAX_NUM_CPU_DEVICES": str(devices)} if args.devices_per_process else {}),
            "JAXDIST_RANK": str(rank),
            "JAXDIST_RESTART": str(place.restart),
            GRACE_VARIABLE: str(args.grace),
        }
    return environments


def _shell_status(status: int) -> int:
    """An exit status as a shell gives it: 128 plus the signal for a process that was killed."""
    return 128 - status if status < 0 else status
