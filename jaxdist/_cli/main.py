"""The `jaxdist` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from jaxdist._cli import check, demo, launch

COMMANDS = {"check": check, "demo": demo, "launch": launch}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxdist", description="Distributed training for JAX.")
    parser.add_argument("--version", action="version", version=f"jaxdist {_version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except (ValueError, OSError) as error:
        print(f"jaxdist {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _version() -> str:
    try:
        return importlib.metadata.version("jaxdist")
    except importlib.metadata.PackageNotFoundError:
        return "from a source tree that is not installed"
