"""Run a script in several processes that form one JAX job."""

import argparse
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxdist._cli.attempt import NodeAssignment, attempt
from jaxdist._cli.rendezvous import Limits, Rendezvous
from jaxdist._cli.workers import say
from jaxdist._runtime.schedulers import IF_ALONE, scheduled_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def number(*flags: str, least: int, default: int | None, help: str, metavar: str = "N") -> None:
        help += "" if default is None else f" (default: {default})"
        parser.add_argument(*flags, type=_at_least(least), default=default, metavar=metavar, help=help)

    def seconds(flag: str, *, default: int | None, help: str, least: int = 1) -> None:
        number(flag, least=least, default=default, help=help, metavar="SECONDS")

    number("-n", "--processes", least=1, default=1, help="processes on this machine")
    number("--devices-per-process", least=1, default=None, help="host devices or GPUs for each process (default: 1)")
    parser.add_argument(
        "--nodes", type=_nodes, default="1", metavar="N|MIN:MAX", help="machines, each with its launcher (default: 1)"
    )
    number("--node-rank", least=0, default=None, help="which of them this is, counted from 0")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where node 0 listens (default: on loopback)")
    parser.add_argument("--rendezvous", metavar="DIR", help="a shared folder where an elastic job's launchers meet")
    seconds("--rendezvous-timeout", default=600, help="how long to wait there while there are too few nodes")
    number("--max-restarts", least=0, default=0, help="how often to start all processes again after a failure")
    seconds("--grace", least=0, default=25, help="from SIGTERM to SIGKILL, when the job is asked to stop")
    seconds("--heartbeat-timeout", default=30, help="the silence after which a process counts as dead")
    seconds("--progress-timeout", default=None, help="print the stacks and fail after so long without a step or output")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    # Unlike a positional followed by REMAINDER, PARSER hands on a `--` that comes right after the script.
    parser.add_argument("script", nargs=argparse.PARSER, help="the script or module, then its own arguments")


def run(args: argparse.Namespace) -> int:
    if args.script[0] == "--":
        args.script = args.script[1:]
    _check(args)
    with _caught_signals() as caught:
        status = _run_elastic(args, caught) if args.rendezvous else _run_fixed(args, caught)
    if caught:
        say(f"stopped by {caught[0].name}")
        return 128 + caught[0]
    return status


def _run_fixed(args: argparse.Namespace, caught: list[signal.Signals]) -> int:
    for restart in range(args.max_restarts + 1):
        if restart:
            say(f"restart {restart} of {args.max_restarts}")
        host, port = _address(args)
        place = NodeAssignment(args.nodes[0], args.node_rank or 0, host or "127.0.0.1", port, restart)
        outcome = attempt(args, place, caught)
        if caught or outcome.status == 0:
            break
        if outcome.blames_size:
            say(f"the job cannot use {place.nodes * args.processes} process(es), so a restart would not help")
            break
    return outcome.status


def _run_elastic(args: argparse.Namespace, caught: list[signal.Signals]) -> int:
    fewest, most = args.nodes
    settings = (
        f"-n {args.processes} --devices-per-process {args.devices_per_process or 1} --nodes {fewest}:{most} "
        f"--max-restarts {args.max_restarts} --heartbeat-timeout {args.heartbeat_timeout}"
    )
    # A launcher has little else to do, so it needs less slack than a process that trains.
    patience = args.heartbeat_timeout / 3
    folder = Path(args.rendezvous).expanduser().absolute()
    rendezvous, outcome = Rendezvous(folder, Limits(fewest, most, args.max_restarts), settings, patience), None
    try:
        while not caught:
            place = rendezvous.meet(outcome, *_address(args), args.rendezvous_timeout, give_up=lambda: bool(caught))
            if not isinstance(place, NodeAssignment):
                return place
            outcome = attempt(args, place, caught, rendezvous.stop_reason)
        return 1
    finally:
        rendezvous.leave()


def _address(args: argparse.Namespace) -> tuple[str | None, int]:
    """The host and port of `--coordinator`. Without that flag, None and a free port."""
    if args.coordinator:
        host, _, port = args.coordinator.rpartition(":")
        return host, int(port)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return None, probe.getsockname()[1]


def _check(args: argparse.Namespace) -> None:
    if os.name != "posix":
        raise OSError("The launcher needs POSIX process groups. On Windows, run it under WSL.")
    if not args.module and not os.path.exists(args.script[0]):
        raise ValueError(f"There is no script {args.script[0]!r}. Give a Python file, or -m and the name of a module.")
    if args.coordinator is not None:
        host, _, port = args.coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"--coordinator {args.coordinator!r} must be HOST:PORT, such as node0:29500.")
    if args.rendezvous is None:
        _check_fixed_nodes(args)
    elif not args.rendezvous or "://" in args.rendezvous or os.path.isfile(args.rendezvous):
        raise ValueError(f"--rendezvous {args.rendezvous!r} must be a folder on a file system that all nodes share.")
    elif args.node_rank is not None:
        raise ValueError("With --rendezvous, the launchers number themselves. Leave --node-rank out.")

    job = scheduled_job()
    if args.nodes == (1, 1) and job is not None and job.size is not None:
        raise ValueError(
            f"This launcher is in {job}, but without --nodes each launcher would train alone. Give --nodes {job.size} "
            f"and --rendezvous DIR, or start the script without a launcher. {IF_ALONE}"
        )


def _check_fixed_nodes(args: argparse.Namespace) -> None:
    nodes, most = args.nodes
    if nodes != most:
        raise ValueError(f"--nodes {nodes}:{most} needs --rendezvous DIR, a folder that all the nodes share.")
    if nodes > 1 and (args.coordinator is None or args.node_rank is None):
        raise ValueError(
            f"--nodes {nodes} needs --coordinator HOST:PORT, the same address of node 0 on every node, "
            "and a different --node-rank on each; or else --rendezvous DIR."
        )
    if (args.node_rank or 0) >= nodes:
        raise ValueError(f"--node-rank {args.node_rank} must be below --nodes {nodes}; it counts from 0.")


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


def _nodes(text: str) -> tuple[int, int]:
    fewest, colon, most = text.partition(":")
    least = _at_least(1)(fewest)
    return least, _at_least(least)(most) if colon else least
