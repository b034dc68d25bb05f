"""The settings that the trainer gives to the passes."""

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxdist._analysis.precision import Precision


class Repeats(enum.IntEnum):
    """What the backward pass does again to save memory. Each level includes those before it."""

    NOTHING = 0
    GATHERS = 1  # the all-gathers of the weights that `fsdp` shards
    CHEAP = 2  # all but the matmuls


class Recompute(NamedTuple):
    """How much to recompute. Of the bytes that repeating matmuls could free, `matmuls` is the share to free."""

    repeats: Repeats = Repeats.NOTHING
    matmuls: float = 0.0


class TensorParallel(NamedTuple):
    """How `model` shards the arguments of a jaxpr.

    Attributes:
        dims: For each weight, the dim that it shards, if any. The weights are the first arguments.
        batch: The positions of the batch's leaves.
    """

    dims: Sequence[int | None]
    batch: Sequence[int]


class PassOptions(NamedTuple):
    """The settings of the passes for one jaxpr.

    Attributes:
        precision: The trainer's mixed precision, if it has one.
        skipped: The names of the optional passes to go without.
        has_blocks: Whether the trace of the whole batch has attention or logits that should run in blocks.
        recompute: What the memory limit asks for. With None, what the backward pass saves is left as it is.
        differentiated: The positions of the results whose gradient will be taken. In evaluation there are none.
        in_loop: Whether the residuals wait in a pipeline's buffer, so that even in float32 few should be saved.
        tensor_parallel: Given if the tokens are to be sharded over `model` too.
        weights: How many of the first arguments are the model's weights, where that is known.
    """

    precision: Precision | None = None
    skipped: Collection[str] = ()
    has_blocks: bool = False
    recompute: Recompute | None = Recompute()
    differentiated: Collection[int] = ()
    in_loop: bool = False
    tensor_parallel: TensorParallel | None = None
    weights: int = 0
