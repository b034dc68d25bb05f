"""How much of a step waits for a slow link, with and without overlapped rounds: `python benchmarks/overlap.py`.

Four layers of Llama 3 8B are compiled for nodes of 8 H200s that are not there, and the times are estimates. The link
between the nodes is set so that it is busy for 80% of the step's own time. It needs `jax[cuda12]`.
"""

from typing import Any

import optax

import jaxdist as jd
from jaxdist._report.timeline import BETWEEN_NODES

BUSY, EVERY = 0.8, 16
_VERY_SLOW = 1e6  # bytes per second, at which a collective's latency is nothing beside its transfer


def waiting(llama: Any, plan: jd.Plan, *, is_scanned: bool = False, **options: Any) -> float:
    """The share of a step in which the devices wait for any link."""
    tx = optax.chain(optax.adamw(3e-4), jd.average_parameters(jd.averaging.diloco(), every=EVERY, **options))
    trainer, batch = jd.distribute(llama.loss, tx, plan, precision="bfloat16"), llama.batch(plan.mesh.size)
    state = trainer.init(llama.weights(4, 32_768, is_scanned=is_scanned), batch=batch)

    def report_at(bandwidth: float) -> Any:
        return trainer.report(state, batch, rates={"network_bandwidth": bandwidth})

    totals = report_at(_VERY_SLOW).timeline.totals
    busy = sum(seconds for activity, seconds in totals.items() if activity.row == BETWEEN_NODES)
    report = report_at(_VERY_SLOW * busy / (BUSY * report_at(1e15).seconds))
    return report.exposed_seconds / report.seconds


def main() -> None:
    import llama
    from absent_gpu import h200s
    from timing import print_table

    cases = {
        "without overlap": {},
        "listed layers": {"overlap": True},
        "scanned layers": {"overlap": True, "is_scanned": True},
        "listed, top_k(0.01)": {"overlap": True, "compress": jd.compression.top_k(0.01)},
        "listed, int8()": {"overlap": True, "compress": jd.compression.int8()},
    }
    sizes = [(16, 1), (2, 8), (4, 8)]
    plans = [jd.hybrid_parallel(data=data, fsdp=fsdp, devices=h200s(data * fsdp // 8)) for data, fsdp in sizes]
    rows = [[name, *(f"{waiting(llama, plan, **case):.1%}" for plan in plans)] for name, case in cases.items()]
    print_table("The share of a step that waits, by estimate", ["", *map(str, plans)], rows)


if __name__ == "__main__":
    main()
