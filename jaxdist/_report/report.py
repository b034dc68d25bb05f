"""`trainer.report`: a step's memory, traffic and estimated time, read from its compiled program without running it."""

from collections.abc import Mapping, Sequence

import jax
from jax.stages import Compiled

from jaxdist._analysis.float8 import Matmul
from jaxdist._analysis.kernel_calls import CHAIN
from jaxdist._analysis.matmuls import Fusion, UnfusedAttention
from jaxdist._analysis.token_dims import Tokens
from jaxdist._common.trees import PyTree, named_leaves
from jaxdist._kernels.attention import kernels_named_in
from jaxdist._pipeline.choices import PartitionSummary
from jaxdist._plans.plan import Plan
from jaxdist._plans.schedule import Schedule
from jaxdist._report import display
from jaxdist._report.figures import Figures, Fit, Leaf
from jaxdist._report.memory import offloaded_bytes, shard_bytes
from jaxdist._report.rates import Rates, rates_for
from jaxdist._report.timeline import read_timeline
from jaxdist._report.traffic import read_traffic
from jaxdist._report.work import read_flops_within


class Report(Figures):
    """The figures of a step. It prints as tables, and shows with pictures in a notebook."""

    def to_html(self) -> str:
        """The tables and pictures as HTML that needs no other file."""
        return display.as_html(self)

    _repr_html_ = to_html

    def __repr__(self) -> str:
        return display.as_text(self)


def read_report(
    compiled: Compiled,
    plan: Plan,
    *,
    schedule: Schedule | None,
    cut: PartitionSummary | None,
    state: PyTree,
    memory: Mapping[str, int],
    reasons: Mapping[str, str],
    model_flops: int,
    unfused_attention: Sequence[UnfusedAttention],
    tokens: Tokens,
    way: str,
    fusions: Sequence[Fusion],
    matmuls: Sequence[Matmul],
    fit: Fit | None,
    skipped: Mapping[str, str],
    rates: Rates | None = None,
) -> Report:
    """The report on a compiled step.

    Args:
        state: The shapes of the state, with their shardings.
        reasons: For the weights in the state, by path, why each is sharded as it is.
        model_flops, unfused_attention, tokens, way, fusions, matmuls: What the loss's trace has shown.
        rates: The rates at which the time is estimated, if not the usual ones of the plan's devices.
    """
    text = compiled.as_text() or ""
    leaves = {name: _leaf(x, reasons.get(name, "")) for name, x in named_leaves(state)}
    traffic = read_traffic(text, plan.mesh.shape, list(plan.mesh.devices.flat))
    attention = kernels_named_in(text)
    rates = rates or rates_for(list(plan.mesh.devices.flat))
    timeline, untimed = read_timeline(text, plan.mesh, rates)
    return Report(
        plan,
        schedule,
        memory,
        leaves,
        traffic.collectives,
        traffic.unread,
        model_flops,
        attention,
        tuple(unfused_attention),
        rates,
        timeline,
        untimed,
        cut,
        tokens.length,
        tokens.gathers,
        way,
        tuple(fusions),
        fit,
        offloaded_bytes(state),
        dict(skipped),
        tuple(matmuls),
        read_flops_within(text, CHAIN),
    )


def _leaf(x: jax.ShapeDtypeStruct, reason: str) -> Leaf:
    shard = x.sharding.shard_shape(x.shape)
    return Leaf(x.shape, x.dtype.name, x.sharding.spec, shard, shard_bytes(x), reason)
