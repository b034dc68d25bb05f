"""`trainer.report`: a step's memory and traffic, read from its compiled program without running it."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.stages import Compiled

from jaxdist._analysis.products import Fusion, UnfusedAttention
from jaxdist._analysis.token_dims import Tokens
from jaxdist._common.trees import PyTree, named_leaves
from jaxdist._kernels.attention import kernels_named_in
from jaxdist._pipeline.choices import CutSummary
from jaxdist._pipeline.schedule import Schedule
from jaxdist._plans.plan import Plan
from jaxdist._report import display
from jaxdist._report.display import Figures, Leaf
from jaxdist._report.traffic import read_traffic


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
    cut: CutSummary | None,
    state: PyTree,
    inputs: list[jax.ShapeDtypeStruct],
    reasons: Mapping[str, str],
    model_flops: int,
    unfused_attention: Sequence[UnfusedAttention],
    tokens: Tokens,
    way: str,
    fusions: Sequence[Fusion],
    constants: int,
) -> Report:
    """The report on a compiled step.

    Args:
        state, inputs: The shapes of its arguments, with their shardings.
        reasons: For the weights in the state, by path, why each is split as it is.
        model_flops, unfused_attention, tokens, way, fusions, constants: What the loss's trace has shown.
    """
    text, stats = compiled.as_text(), compiled.memory_analysis()
    if text is None or stats is None:
        raise NotImplementedError(f"The {jax.default_backend()} back end does not describe its compiled programs.")

    leaves = {name: _leaf(x, reasons.get(name, "")) for name, x in named_leaves(state)}
    memory = dict.fromkeys(("params", "opt_state", "variables", "frozen", "inputs"), 0)
    for name, leaf in leaves.items():
        field = name.partition("/")[0]
        memory[field if field in memory else "inputs"] += leaf.bytes
    memory["inputs"] += sum(_leaf(x, "").bytes for x in inputs)
    memory["constants"] = constants
    memory["padding"] = max(stats.argument_size_in_bytes - sum(memory.values()), 0)
    # The new state takes the place of the donated one, so only the other outputs need room.
    memory["temporaries"] = stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    traffic = read_traffic(text, plan.mesh.shape, list(plan.mesh.devices.flat))
    attention = kernels_named_in(text)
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
        cut,
        tokens.length,
        tokens.gathers,
        way,
        tuple(fusions),
    )


def _leaf(x: jax.ShapeDtypeStruct, reason: str) -> Leaf:
    shard = x.sharding.shard_shape(x.shape)
    return Leaf(x.shape, x.dtype.name, x.sharding.spec, shard, math.prod(shard) * x.dtype.itemsize, reason)
