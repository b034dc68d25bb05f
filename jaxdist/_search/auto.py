"""`auto_plan`: the cheapest plan that fits, found without running a step."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from jaxdist._common.checks import check_choice, check_count, check_instance, check_memory_limit, warn
from jaxdist._common.loss import LossFn
from jaxdist._common.trees import PyTree, shapes_of
from jaxdist._plans.mesh import AXES, EXPERT, SEQUENCE, STAGE
from jaxdist._plans.plan import Plan, data_parallel
from jaxdist._plans.specs import Rules
from jaxdist._report.display import MOST_UNREAD
from jaxdist._report.formatting import in_bytes, in_seconds
from jaxdist._report.rates import rates_for
from jaxdist._report.report import Report
from jaxdist._search.costs import estimate, measure, rough_time
from jaxdist._search.search import Candidate, describe, every_plan, known_limit, ranked, ranking, search
from jaxdist._training.feed import FedBatch
from jaxdist._training.inputs import checked_call
from jaxdist._training.memory_limit import Limit
from jaxdist._training.programs import compile_and_report
from jaxdist._training.trainer import distribute


def auto_plan(
    loss_fn: LossFn,
    tx: optax.GradientTransformation,
    params: PyTree,
    batch: PyTree,
    *,
    memory_limit: float | None = None,
    devices: Sequence[Any] | None = None,
    mesh: Mapping[str, int] | None = None,
    rules: Rules | None = None,
    token_dim: int | None = None,
    accumulate: int | None = None,
    precision: str | None = None,
    offload: bool = False,
    variables: PyTree = None,
    frozen: PyTree = None,
    context: Any = None,
    tx_args: Mapping[str, Any] | None = None,
    per_replica: Mapping[str, Any] | None = None,
    flops: float | None = None,
    memory_bandwidth: float | None = None,
    bandwidth: float | Mapping[str, float] | None = None,
    network_bandwidth: float | None = None,
    latency: float | None = None,
    shortlist: int = 5,
    progress: bool = True,
    explain: bool = False,
) -> Plan:
    """The plan with the shortest estimated step, of those that fit. It allocates and runs nothing.

    Every way to factor the devices is estimated by arithmetic. The best are compiled, and ranked by `report.seconds`.
    It warns if a program has traffic that it cannot count. A `sequence` axis is tried if nothing fits without one.

    Args:
        loss_fn, tx, accumulate, precision, offload: As for `distribute`. Stages are tried if the loss has layers.
        params, variables, frozen: As for `trainer.init`. Shapes will do.
        batch, context, tx_args, per_replica: As for `trainer.step`. Shapes will do for the batch.
        memory_limit: As for `distribute`. Each plan is ranked with the accumulation and recomputation that it needs
            to fit, and the returned plan carries the limit.
        devices, rules, token_dim: As for `hybrid_parallel`.
        mesh: Sizes to hold fixed, such as `{"data": 2}`.
        flops, memory_bandwidth: The FLOPs that one device computes, and the bytes that it reads and writes, per second.
            These and the next three default to what is usual for the kind of device. `jaxdist check` measures them.
        bandwidth: Bytes per second that one device can send: one number, or a dict by axis.
        network_bandwidth: Bytes per second that it can send to other nodes. If only `bandwidth` is given, that is used.
        latency: Seconds for a collective to start.
        shortlist: How many plans that fit are compiled and compared.
        progress: Whether to print a line to standard error for each compiled plan.
        explain: Whether to print all the candidates, ranked, with reasons.

    Returns:
        The plan, for `distribute`.

    Raises:
        ValueError: If nothing fits. It says how much memory is missing.

    Example:
        >>> tx = optax.chain(jd.all_reduce(), optax.adam(1e-3))
        >>> w, x = jnp.zeros((16, 16)), jnp.zeros((4096, 16))
        >>> jd.auto_plan(lambda w, x: jnp.tanh(x @ w).mean(), tx, w, x, shortlist=2, progress=False)
        Plan(data=8)
    """
    devices = list(data_parallel(devices=devices).mesh.devices.flat) if devices is not None else jax.devices()
    limit, fixed = _limit(memory_limit, devices), _fixed(mesh)
    link_rates = {"bandwidth": bandwidth, "network_bandwidth": network_bandwidth, "latency": latency}
    rates = rates_for(devices, {"flops": flops, "memory_bandwidth": memory_bandwidth, **link_rates})
    check_count("shortlist", shortlist)
    if token_dim is not None:
        check_count("token_dim", token_dim)
    one_device = distribute(
        loss_fn, tx, data_parallel(devices=devices[:1]), accumulate=accumulate, precision=precision, offload=offload
    )
    key = jax.eval_shape(jax.random.key, 0)  # a shape, so that `init` allocates nothing
    batch = batch.arrays if isinstance(batch, FedBatch) else batch
    model = one_device.init(params, key=key, variables=variables, frozen=frozen, batch=batch, tx_args=tx_args)
    sizes, batch = measure(one_device, shapes_of(model), batch, context, token_dim), shapes_of(batch)

    def candidates_for(fixed: Mapping[str, int]) -> Iterator[Candidate]:
        for plan in every_plan(devices, sizes.layers, fixed, sizes.experts, rules=rules, token_dim=token_dim):
            guess = estimate(sizes._replace(opt_state=0) if offload else sizes, plan, one_device.accumulate)
            yield Candidate(plan, guess, rough_time(plan.mesh, rates, guess.work, guess.transfers), guess.memory)

    candidates = list(candidates_for(fixed))
    if not candidates:
        reason = sizes.why_no_stages or f"it has {sizes.layers}"
        raise ValueError(
            f"No plan for {len(devices)} devices has mesh={fixed}. The sizes must divide the devices, and stages "
            "need a loss with at least as many like layers, or a staged_loss."
            + f" As for this loss, {reason}." * (fixed.get(STAGE, 1) > 1)
            + f" The expert axis must divide the experts, of which it has {sizes.experts}." * (fixed.get(EXPERT, 1) > 1)
        )

    def compile_plan(plan: Plan) -> Report:
        trainer = dataclasses.replace(one_device, plan=plan, memory_limit=limit if math.isfinite(limit) else None)
        trainer._programs.tells_progress = False
        state = trainer.init(model.params, variables=model.variables, frozen=model.frozen, batch=batch, tx_args=tx_args)
        call = checked_call(trainer, batch, context, tx_args, per_replica)
        return compile_and_report(trainer._programs, state, call, rates)[1]

    is_first_process = jax.process_index() == 0

    def compile_the_best(among: list[Candidate], limit: float) -> float:
        """Compiles the most promising candidates. Returns the limit, which an out-of-memory error may have lowered."""
        for tried in search(among, compile_plan, limit, shortlist):
            limit = known_limit(among, limit)
            if progress and is_first_process:
                print(f"auto_plan: {_progress(tried, limit)}", file=sys.stderr, flush=True)
        return limit

    limit = compile_the_best(candidates, limit)
    if SEQUENCE not in fixed and not any(candidate.fits(limit) for candidate in candidates):
        sequence_sizes = [n for n in range(2, min(sizes.tokens, len(devices)) + 1) if len(devices) % n == 0]
        with_sequence = [candidate for n in sequence_sizes for candidate in candidates_for(fixed | {SEQUENCE: n})]
        # Sharding the tokens does not shrink the state.
        with_sequence = [candidate for candidate in with_sequence if candidate.estimate.state <= limit]
        limit, candidates = compile_the_best(with_sequence, limit), candidates + with_sequence
    candidates = ranked(candidates, limit)
    if explain and is_first_process:
        print(ranking(candidates, limit).text())
    if (progress or explain) and is_first_process and (notes := _unread(candidates)):
        print(f"auto_plan: what was only partly read:\n{notes}", file=sys.stdout if explain else sys.stderr)
    # The estimate stands in for FLOPs that cannot be read. Nothing stands in for unread traffic, hence the warning.
    if doubtful := [candidate for candidate in candidates if candidate.fits(limit) and candidate.has_unread_traffic]:
        warn(
            "auto_plan could not read all of the traffic, so it may have ranked the plans wrongly:\n"
            f"{_unread(doubtful)}\nTime the best few plans, which explain=True lists."
        )
    return dataclasses.replace(_best(candidates, limit), memory_limit=memory_limit)


def _progress(tried: Candidate, limit: float) -> str:
    parts = []
    if tried.is_compiled:
        parts.append(f"{in_seconds(tried.cost.seconds)} per step")
    if tried.is_measured:
        parts.append(f"{in_bytes(tried.memory)} per device")
    parts.append(tried.verdict(limit))
    if tried.unread:
        parts.append("partly read")
    return f"{describe(tried.plan)}: {', '.join(parts)}"


def _unread(candidates: list[Candidate]) -> str:
    """A line for each part of the candidates' programs that their costs leave out or guess."""
    notes = list(dict.fromkeys(note for candidate in candidates for note in candidate.unread))
    shown = notes[:MOST_UNREAD] + [f"and {len(notes) - MOST_UNREAD} more"] * (len(notes) > MOST_UNREAD)
    return "\n".join(f"  {note}" for note in shown)


def _best(candidates: list[Candidate], limit: float) -> Plan:
    """The plan of the first of the ranked candidates, or an error that says why none fits."""
    if candidates[0].fits(limit):
        return candidates[0].plan
    remedy = "Use more devices, offload=True, a half precision or a smaller batch."
    if measured := [candidate for candidate in candidates if candidate.is_measured]:
        least = min(measured, key=lambda candidate: candidate.memory)
        raise ValueError(
            f"No plan fits in {in_bytes(limit)} per device. The smallest of the {len(measured)} compiled, "
            f"{least.plan}, needs {in_bytes(least.memory)}: {in_bytes(least.memory - limit)} is missing. {remedy}"
        )
    for candidate in candidates:
        if candidate.overflow:
            raise ValueError(
                f"No plan fits. Under {candidate.plan}, the compiler said: {candidate.overflow.message}\n"
                f"{remedy} If it is a kernel that does not fit, give it smaller blocks."
            )
    refused = next(candidate for candidate in candidates if candidate.refusal)
    raise ValueError(f"No plan can run this step. Under {refused.plan}: {refused.refusal}") from refused.refusal


def _limit(memory_limit: float | None, devices: Sequence[Any]) -> float:
    check_memory_limit(memory_limit)
    if memory_limit is not None:
        return memory_limit
    limit = Limit.by_default(devices).aim
    is_shared = jax.process_count() > 1 and len({device.process_index for device in devices}) > 1
    if is_shared:  # all must choose the same plan
        limit = float(multihost_utils.process_allgather(np.float32(limit)).min())
    return limit


def _fixed(mesh: Mapping[str, int] | None) -> dict[str, int]:
    if mesh is not None:
        check_instance("mesh", mesh, Mapping, '{"data": 2}')
    for axis, size in (mesh or {}).items():
        check_choice("mesh's axis", axis, AXES)
        check_count(axis, size)
    return dict(mesh or {})
