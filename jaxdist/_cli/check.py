"""Test this machine or job: its devices, the kernels, the collectives, a step under each plan, and its rates."""

import argparse

from jaxdist._check.checks import all_checks
from jaxdist._check.table import run_checks
from jaxdist._cli.demo import offer_host_devices
from jaxdist._common.checks import check_positive
from jaxdist._runtime import initialize

HOST_DEVICES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timeout", type=float, default=300, metavar="S", help="for one check (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    check_positive("--timeout", args.timeout)
    offer_host_devices(HOST_DEVICES)
    initialize()
    return 0 if run_checks(all_checks(), args.timeout) else 1
