"""Run a script in several processes that form one JAX job."""

import argparse
import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxdist._cli.workers import Workers
from jaxdist._host import malloc_environment
from jaxdist._runtime import Job

_POLL_SECONDS = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def number(*flags: str, least: int, default: int | None, help: str) -> None:
        help += "" if default is None else f" (default: {default})"
        parser.add_argument(*flags, type=_at_least(least), default=default, metavar="N", help=help)

    number("-n", "--processes", least=1, default=1, help="processes on this machine")
    number("--devices-per-process", least=1, default=None, help="host devices or GPUs for each process (default: 1)")
    number("--nodes", least=1, default=1, help="machines in the job, each with its own launcher")
    number("--node-rank", least=0, default=None, help="which of them this is, counted from 0")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where node 0 listens (default: on loopback)")
    number("--max-restarts", least=0, default=0, help="how often to start all processes again after a failure")
    number("--heartbeat-timeout", least=1, default=30, help="seconds of silence after which a process counts as dead")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    # Unlike a positional followed by REMAINDER, PARSER hands on a `--` that comes right after the script.
    parser.add_argument("script", nargs=argparse.PARSER, help="the script or module, then its own arguments")


def run(args: argparse.Namespace) -> int:
    script = args.script[args.script[0] == "--" :]
    _check(args, script[0])
    # -P keeps this package's folder off the script's import path.
    command = [sys.executable, "-u", "-P", str(Path(__file__).with_name("entry.py")), *["-m"] * args.module, *script]
    with _caught_signals() as caught:
        for restart in range(args.max_restarts + 1):
            if restart:
                _say(f"restart {restart} of {args.max_restarts}")
            with Workers(command, _environments(args, restart)) as workers:
                status = _watch(workers, caught)
            if caught:
                _say(f"stopped by {caught[0].name}")
                return 128 + caught[0]
            if status == 0:
                break
    return status


def _watch(workers: Workers, caught: list[signal.Signals]) -> int:
    """Waits until all workers are done, one has failed, or a signal has come. Returns the job's exit status."""
    while not caught:
        statuses = workers.poll()
        if failed := {rank: status for rank, status in statuses.items() if status}:
            for rank in workers.frozen():
                _say(f"rank {rank} is frozen and sends no heartbeat")
            for rank, status in failed.items():
                cause = f" ({signal.strsignal(-status)}, signal {-status})" if status < 0 else ""
                _say(f"rank {rank} failed with exit status {_as_in_a_shell(status)}{cause}")
            return _as_in_a_shell(next(iter(failed.values())))
        if None not in statuses.values():
            break
        time.sleep(_POLL_SECONDS)
    return 0


def _environments(args: argparse.Namespace, restart: int) -> dict[int, dict[str, str]]:
    """The environment of each process on this machine, by rank."""
    address = args.coordinator or f"127.0.0.1:{_free_port()}"
    host, _, port = address.rpartition(":")
    # Between machines JAX's default, every interface, is kept: a host's own name often resolves to loopback.
    on_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    if args.nodes == 1 and not on_loopback:
        address, on_loopback = f"127.0.0.1:{port}", True
    size, devices = args.nodes * args.processes, args.devices_per_process or 1
    environments = {}
    for local_rank in range(args.processes):
        rank = (args.node_rank or 0) * args.processes + local_rank
        keywords = {
            "coordinator_address": address,
            "coordinator_bind_address": address if on_loopback else None,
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
            "JAXDIST_RESTART": str(restart),
        }
    return environments


def _check(args: argparse.Namespace, script: str) -> None:
    if os.name != "posix":
        raise OSError("The launcher needs POSIX process groups. On Windows, run it under WSL.")
    if not args.module and not os.path.exists(script):
        raise ValueError(f"There is no script {script!r}. Give a Python file, or -m and the name of a module.")
    if args.nodes > 1 and (args.coordinator is None or args.node_rank is None):
        raise ValueError(
            f"--nodes {args.nodes} needs --coordinator HOST:PORT, the same address of node 0 on every node, "
            "and a different --node-rank on each."
        )
    if (args.node_rank or 0) >= args.nodes:
        raise ValueError(f"--node-rank {args.node_rank} must be below --nodes {args.nodes}; it counts from 0.")
    if args.coordinator is not None:
        host, _, port = args.coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"--coordinator {args.coordinator!r} must be HOST:PORT, such as node0:29500.")


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[signal.Signals]]:
    """Notes signals instead of raising, so that a second Ctrl-C cannot cut the clean-up short."""
    caught: list[signal.Signals] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    previous = [signal.signal(number, lambda number, _: caught.append(signal.Signals(number))) for number in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number, at least {least}, but got {text!r}")
        return int(text)

    return parse


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _as_in_a_shell(status: int) -> int:
    return 128 - status if status < 0 else status


def _say(message: str) -> None:
    sys.stderr.write(f"jaxdist launch: {message}\n")  # One write, so that no worker's line lands inside it.
    sys.stderr.flush()
