"""The trainer's settings, and the arguments of a call other than the state, with their checks."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from jaxdist._common.compiler import OptionValue
from jaxdist._common.loss import LossFn
from jaxdist._common.signatures import Signature, Static, is_array
from jaxdist._common.trees import PyTree, named_leaves
from jaxdist._common.uneven import UnevenContext, is_uneven, taken_apart
from jaxdist._passes.optional import FUSE, Skipped
from jaxdist._passes.options import Recompute
from jaxdist._plans.batches import batch_size, checksum, sharding_of_rows
from jaxdist._plans.mesh import axis_of_replicas, shards_of_a_replica
from jaxdist._plans.plan import Plan
from jaxdist._runtime.exchange import exchange
from jaxdist._training.feed import FedBatch


@dataclasses.dataclass(frozen=True)
class TrainerSettings:
    """The arguments of `distribute`."""

    loss_fn: LossFn
    tx: optax.GradientTransformation
    plan: Plan
    eval_fn: LossFn
    accumulate: int
    precision: str | None
    independent_microbatches: bool = False
    fuse: bool = True
    memory_limit: float | None = None
    offload: bool = False
    may_accumulate: bool = False  # whether the user has left `accumulate` to the memory limit
    skip_passes: tuple[str, ...] = ()
    compiler_options: Mapping[str, OptionValue] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def skipped(self) -> Skipped:
        """The optional passes that the user has switched off, each with its reason."""
        skipped = dict.fromkeys(self.skip_passes, "skip_passes names it")
        return skipped if self.fuse else skipped | {FUSE: "fuse=False says so"}


class MemorySettings(NamedTuple):
    """How much gradient accumulation and recomputation a step uses to fit its memory limit."""

    accumulate: int
    recompute: Recompute = Recompute()


UpdateKeywords: TypeAlias = dict[str, Any]  # for `tx.update`
_AMOUNTS = "batch_weight", "compute_time"


class Inputs(NamedTuple):
    """The arguments of a call beside the state. An uneven batch has been taken apart, into rows and context."""

    batch: PyTree
    context: PyTree
    tx_args: UpdateKeywords
    per_replica: UpdateKeywords
    mask: Static | None = None  # which rows of a fed batch are examples. A program is compiled for each mask.

    @property
    def is_real(self) -> tuple[bool, ...]:
        return self.mask.value if self.mask else (True,) * batch_size(self.batch)

    @property
    def is_uneven(self) -> bool:
        return isinstance(self.context, UnevenContext)


class CheckedCall(NamedTuple):
    """The inputs of one call. A program is compiled for their signature, and takes their arrays."""

    inputs: Inputs
    arrays: list[Any]
    signature: Signature

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        return cls(inputs, list(filter(is_array, jax.tree.leaves(inputs))), Signature.of(inputs))

    def shardings(self, mesh: Mesh) -> list[NamedSharding]:
        """The sharding of each array. A batch that does not divide arrives replicated, and is sharded once padded."""

        def of_a_batch(x: Any) -> NamedSharding:
            return sharding_of_rows(mesh, x.shape[0])

        def for_replicas(x: Any) -> NamedSharding:
            return NamedSharding(mesh, jax.P(axis_of_replicas(mesh.shape, x.shape[0])))

        inputs = self.inputs
        shardings = jax.tree.map(lambda x: NamedSharding(mesh, jax.P()) if is_array(x) else None, inputs)._replace(
            batch=jax.tree.map(of_a_batch, inputs.batch),
            per_replica=jax.tree.map(for_replicas, inputs.per_replica),
        )
        if inputs.is_uneven:
            others = jax.tree.map(of_a_batch, inputs.context.others)
            shardings = shardings._replace(context=shardings.context._replace(others=others))
        return jax.tree.leaves(shardings)


def checked_call(
    settings: TrainerSettings,
    batch: PyTree,
    context: PyTree = None,
    tx_args: Mapping[str, Any] | None = None,
    per_replica: Mapping[str, Any] | None = None,
) -> CheckedCall:
    """The inputs of a call, after all the checks that need no trace."""
    plan = settings.plan
    shared, own = _keywords("tx_args", tx_args), _keywords("per_replica", per_replica)
    own = {name: np.asarray(x) if isinstance(x, list | tuple) else x for name, x in own.items()}
    for name, x in named_leaves(own):
        if getattr(x, "shape", ())[:1] != (plan.replicas,):
            raise ValueError(
                f"per_replica[{name!r}] has shape {np.shape(x)}, but needs one entry for each of the "
                f"{plan.replicas} replicas. Pass what all of them share in tx_args."
            )
    if both := shared.keys() & own.keys():
        raise ValueError(f"{sorted(both)} is in both tx_args and per_replica. Give each keyword once.")

    batch, is_real = (batch.arrays, batch.is_real) if isinstance(batch, FedBatch) else (batch, None)
    mask = None if is_real is None else Static(tuple(is_real.tolist()))
    if not (rows := batch_size(batch)):  # With a stand-in for each microbatch and device, none needs padding.
        microbatches = settings.accumulate * (plan.microbatches or 1)
        rows = plan.replicas * shards_of_a_replica(plan.mesh.shape) * microbatches
    if is_uneven(batch):
        batch, context = taken_apart(batch, context, rows)
    call = CheckedCall.of(Inputs(batch, context, shared, own, mask))
    try:
        hash(call.signature)
    except TypeError as error:
        raise TypeError(f"context and tx_args must be pytrees of arrays and hashable constants: {error}.") from None
    return call


class RepeatedCalls:
    """`checked_call` for a training loop, which mostly passes one batch like the last and nothing else.

    Such a call takes the last one's signature, and skips the checks, which would take longer than a small step.
    """

    def __init__(self, settings: TrainerSettings) -> None:
        self._settings = settings
        self._latest: tuple[Hashable, Signature] | None = None

    def __call__(
        self, batch: PyTree, context: PyTree = None, tx_args: Any = None, per_replica: Any = None
    ) -> CheckedCall:
        leaves, structure = jax.tree.flatten(batch)
        types = structure, tuple([x.aval if isinstance(x, jax.Array) else _host_type(x) for x in leaves])
        has_only_a_batch = context is None and tx_args is None and per_replica is None
        if has_only_a_batch and self._latest and self._latest[0] == types:
            return CheckedCall(Inputs(batch, None, {}, {}), leaves, self._latest[1])
        call = checked_call(self._settings, batch, context, tx_args, per_replica)
        is_plain = None not in types[1] and not call.signature.static_contents and not call.inputs.is_uneven
        if has_only_a_batch and is_plain:
            self._latest = types, call.signature
        return call


def _host_type(x: Any) -> Hashable:
    return (x.shape, x.dtype) if isinstance(x, np.ndarray) else None


def _keywords(argument: str, given: Mapping[str, Any] | None) -> UpdateKeywords:
    """A copy of `given`, with `batch_weight` and `compute_time` as floats, since a count may overflow int32."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f'{argument}={given!r} must be a dict of keywords for tx.update, such as {{"value": loss}}.')
    keywords = dict(given or {})
    for name in _AMOUNTS:
        if isinstance(keywords.get(name), int | float | list | tuple | np.ndarray | np.generic):
            keywords[name] = np.asarray(keywords[name], np.float64)
    return keywords


class SameBatchCheck:
    """Compares the processes' batches in calls 1, 2, 4, 8 and so on, so that a long run pays next to nothing.

    The first call alone would not do, as it may be a warm-up on zeros. Nor would each new shape, which only some of the
    processes might see.
    """

    def __init__(self, mesh: Mesh, method: str) -> None:
        self._mesh, self._method, self._calls = mesh, method, 0
        self._is_needed = mesh.is_multi_process

    def __call__(self, batch: PyTree) -> None:
        own = [x for x in jax.tree.leaves(batch) if _is_local_array(x)] if self._is_needed else []
        if not own:
            return
        self._calls += 1
        if self._calls.bit_count() > 1:
            return
        everyone = exchange(self._mesh, [checksum(own)])
        if differing := [process for process, found in everyone.items() if found != everyone[min(everyone)]]:
            self._calls = 0  # If the error is caught, the next call is checked too.
            raise ValueError(
                f"Processes {min(everyone)} and {differing[0]} give trainer.{self._method} different batches, but it "
                "takes the global batch, of which each would use only its own part. To pass each process's own rows, "
                f"write `for batch in trainer.feed(loader): trainer.{self._method}(...)`."
            )


def _is_local_array(x: PyTree) -> bool:
    is_concrete = hasattr(x, "shape") and not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct)
    return is_concrete and getattr(x, "is_fully_addressable", True)
