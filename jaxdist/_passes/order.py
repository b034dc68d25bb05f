"""The passes in their order. Each takes a jaxpr of the forward pass to another that computes the same.

Whatever runs the loss gets its jaxpr from `apply_passes`: a step, an evaluation, a prediction, and each part of a
pipeline. To add a pass, write its function and give it an entry here.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._passes.call_kernels import call_kernels
from jaxdist._passes.float8 import to_float8
from jaxdist._passes.loop_weights import gather_before_loops
from jaxdist._passes.optional import CONSTRAIN, FUSE, RECOMPUTE
from jaxdist._passes.options import PassOptions
from jaxdist._passes.precision import round_matmuls
from jaxdist._passes.recompute_cheap import recompute_cheap_operations
from jaxdist._passes.recompute_to_fit import recompute_to_fit
from jaxdist._passes.retype import for_present_mesh
from jaxdist._passes.sequence_parallel import shard_tokens_between_matmuls
from jaxdist._passes.to_blocks import to_blocks
from jaxdist._passes.unmapped_draws import unmap_draws
from jaxdist._passes.widening import widen_at_use


class Pass(NamedTuple):
    """One entry of `PASSES`.

    Attributes:
        optional_as: The name under which `skip_passes` or a failure switches it off. None if a program needs it.
    """

    run: Callable[[Jaxpr, PassOptions], Jaxpr]
    optional_as: str | None = None


PASSES = [
    Pass(for_present_mesh),
    Pass(gather_before_loops, CONSTRAIN),
    Pass(shard_tokens_between_matmuls, CONSTRAIN),
    Pass(to_blocks, FUSE),
    Pass(call_kernels),
    Pass(unmap_draws),
    # Without this, the matmuls are still rounded after differentiation, but the backward pass saves more.
    Pass(round_matmuls, RECOMPUTE),
    Pass(widen_at_use, RECOMPUTE),
    Pass(recompute_to_fit, RECOMPUTE),
    Pass(recompute_cheap_operations, RECOMPUTE),
    Pass(to_float8),  # It comes last, so that the others see plain matmuls.
]


def apply_passes(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    """Runs the passes that are not skipped. Call it under the mesh and the axes with which the jaxpr will run."""
    for entry in PASSES:
        if entry.optional_as not in options.skipped:
            jaxpr = entry.run(jaxpr, options)
    return jaxpr
