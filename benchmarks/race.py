"""jaxdist against PyTorch, each as two gloo processes with one core each: `python benchmarks/race.py`.

The slow link needs Linux, `unshare` and `tc`. It is the loopback interface of a network namespace of its own. The race
`module` runs only if it is named, and needs the `torch` extra.
"""

import argparse
import contextlib
import math
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from jaxdist._runtime.start import malloc_environment

from data import PERIODS
from race_worker import take_turn
from timing import alternate, print_table, ratio, require_agreement, spread

# The first of each race is its reference. Those in EXACT must agree with it on the losses.
RACES = {
    "mlp": ("mlp", ["torch ddp", "torch ddp_plain", "jaxdist data", "jaxdist no_sync"]),
    "gpt": ("gpt", ["torch ddp", "torch ddp_plain", "jaxdist data", "jaxdist no_sync"]),
    "muon": ("gpt", ["torch ddp_muon", "jaxdist muon", "jaxdist muon_without_owners"]),
    "module": ("gpt", ["module ddp", "module data"]),
    "long": ("long", ["torch ddp", "jaxdist data", "jaxdist unfused"]),
    "feed": ("gpt", ["jaxdist data", "jaxdist feed"]),
    "fsdp": ("gpt", ["torch fsdp2", "jaxdist fsdp", "jaxdist no_sync"]),
    "pipeline": ("gpt", ["torch 1f1b", "jaxdist 1f1b", "jaxdist 1f1b_padded"]),
    "recompute": ("gpt", ["torch 1f1b_checkpointed", "jaxdist 1f1b_recomputing"]),
    "experts": ("mixture", ["torch experts", "jaxdist experts"]),
    "even": ("even", ["torch experts", "jaxdist experts"]),
    "skewed": ("skewed", ["torch experts", "jaxdist experts"]),
    "slow": (
        "gpt",
        [
            *("torch ddp", "torch bfloat16", "torch power_sgd", "torch local"),
            *("jaxdist data", "jaxdist bfloat16", "jaxdist int8", "jaxdist power_sgd", "jaxdist top_k"),
            *("jaxdist local", "jaxdist diloco_4_bits", "jaxdist diloco_2_bits", "jaxdist no_sync"),
        ],
    ),
}
EXACT = {"ddp", "ddp_plain", "data", "unfused", "feed", "fsdp2", "fsdp", "experts"}
EXACT |= {"1f1b", "1f1b_padded", "1f1b_recomputing", "1f1b_checkpointed"}
EXACT |= {"muon", "muon_without_owners"}  # PyTorch's Muon iterates in bfloat16, and so has other numbers.
THROTTLE = "tc qdisc add dev lo root tbf rate 100mbit burst 256kb latency 2s"
ON_SLOW_LINK = "unshare", "--net", "--map-root-user", "sh", "-c", f'ip link set lo up && {THROTTLE} && exec "$@"', "sh"


class Contender(contextlib.AbstractContextManager):
    """Two workers, which sleep on their standard input between turns."""

    def __init__(self, name: str, workload: str, python: str, *text_file: str) -> None:
        library, self.kind = name.split()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = [python, str(Path(__file__).with_name(f"race_{library}.py")), workload, self.kind, address]
        options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        if self.kind != "ddp_plain":  # what `jaxdist launch` sets, for both libraries
            environment |= malloc_environment()
        self.workers = [
            subprocess.Popen(
                [*command, str(rank), *text_file],
                env=environment,
                preexec_fn=lambda core=core: os.sched_setaffinity(0, [core]),
                **options,
            )
            for rank, core in enumerate(sorted(os.sched_getaffinity(0))[:2])
        ]

    def __exit__(self, *_: object) -> None:
        for worker in reversed(self.workers):  # the coordinator last, or the other complains
            worker.kill()
            worker.wait()

    def __call__(self, steps: int) -> float:
        period, before = PERIODS.get(self.kind, 1), _bytes_on_loopback()
        self.steps = period * math.ceil(steps / period)  # A turn must hold whole periods.
        answers = take_turn(self.workers, self.steps)
        self.sent = (_bytes_on_loopback() - before) / max(self.steps, 1) / 2
        self.loss, self.memory = answers[-1]["loss"], max(answer["memory"] for answer in answers)
        return max(answer["seconds"] for answer in answers)


def _bytes_on_loopback() -> int:
    return next(int(line.split()[1]) for line in Path("/proc/net/dev").read_text().splitlines() if " lo:" in line)


def race(title: str, torch_python: str, rounds: int) -> None:
    workload, names = RACES[title]
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name in names:
            python = torch_python if name.startswith("torch") else sys.executable
            contenders[name] = stack.enter_context(Contender(name, workload, python))
            contenders[name](4)
        losses = {name: one.loss for name, one in contenders.items()}
        require_agreement({name: loss for name, loss in losses.items() if contenders[name].kind in EXACT})
        times = alternate(
            contenders,
            *(
                (max(5, rounds // 3), 2)
                if title in ("slow", "long")
                else (rounds, 10 if workload in ("mlp", "gpt") else 3)
            ),
        )
    rows = [
        (
            name,
            spread(times[name]),
            ratio(times[name], times[names[0]]),
            f"{one.sent / 1e6:.2f}",
            f"{one.memory / 2**20:.0f}",
            f"{losses[name]:.4f}",
        )
        for name, one in contenders.items()
    ]
    print_table(title, ["", "ms per step", "ratio", "MB sent per step", "peak MiB", "loss after the first turn"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "races", nargs="*", default=[x for x in RACES if x != "module"], help=f"any of {', '.join(RACES)}"
    )
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.races) - RACES.keys():
        parser.error(f"{unknown} is not among {list(RACES)}")
    for title in args.races:
        if title == "slow" and not args.inside:
            options = f"--torch-python={args.torch_python}", f"--rounds={args.rounds}"
            subprocess.run([*ON_SLOW_LINK, sys.executable, __file__, title, "--inside", *options], check=True)
        else:
            race(title, args.torch_python, args.rounds)
