"""`Plan`, and the functions that make one."""

import dataclasses
import html
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxdist._analysis.jaxprs import Jaxpr, trace_for_analysis
from jaxdist._common.checks import check_choice, check_count, check_instance
from jaxdist._common.flax_support import LogicalRules
from jaxdist._common.signatures import hide_statics, only_arrays, show_statics
from jaxdist._common.trees import PyTree, named_leaves, with_leaves
from jaxdist._plans import batches
from jaxdist._plans.batches import to_devices
from jaxdist._plans.layers import stacks_at
from jaxdist._plans.mesh import DATA, EXPERT, FSDP, MODEL, SEQUENCE, STAGE, make_mesh, shards_of_a_replica
from jaxdist._plans.mesh_picture import mesh_html
from jaxdist._plans.schedule import DEFAULT_SCHEDULE, Schedule, check_schedule, schedule_html
from jaxdist._plans.specs import (
    Placement,
    Rules,
    ShardingRules,
    check_rules,
    place,
    place_state,
    warn_of_replicated_leaves,
    warn_of_unused_rules,
)

ZERO_STAGES = {"all": 3, "optimizer": 1, "none": 0}  # by the value of `shard`
Forward = Callable[[PyTree], Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Where the arrays live. Make one with `hybrid_parallel` or one of its shorthands.

    `distribute` needs nothing more from you. The methods are for a `jit` step of your own.

    Attributes:
        mesh: The devices, on the axes `data`, `stage`, `fsdp` and `model`. If they are above 1, `expert` and
            `sequence` come before `model`.
        replicas: The number of replicas, which is at least the size of `data`.
        memory_limit: The limit that `auto_plan` was given. `distribute` uses it unless it gets one of its own.
    """

    mesh: Mesh
    rules: Rules
    logical_rules: LogicalRules
    zero_stage: int
    microbatches: int | None
    schedule: str
    chunks: int
    recompute: bool | None = None
    pad_layers: bool = False
    token_dim: int | None = None
    memory_limit: float | None = dataclasses.field(default=None, compare=False)
    replicas: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicas", self.replicas or self.mesh.shape[DATA])

    def specs(self, params: PyTree, *, forward: Forward | None = None, blocks: str = "blocks") -> PyTree:
        """Where each parameter belongs.

        Args:
            params: The parameters. Their shapes will do.
            forward: A function of the parameters alone, such as `lambda p: loss_fn(p, batch)`, from whose trace the
                plan reads which dims to shard. Without it, layers are known only by their usual names.
            blocks: The path of the layers, as in `staged_loss`.

        Returns:
            A `PartitionSpec` for each leaf of `params`.
        """
        return with_leaves(only_arrays(params), [leaf.spec for leaf in self._place(params, forward, blocks)])

    def shard(self, params: PyTree, *, forward: Forward | None = None, blocks: str = "blocks") -> PyTree:
        """Puts the parameters on the mesh.

        Args:
            params, forward, blocks: As for `specs`.

        Returns:
            `params`, each leaf sharded by its spec.
        """
        sharded = self._to_mesh(only_arrays(params), self.specs(params, forward=forward, blocks=blocks))
        return show_statics(with_leaves(hide_statics(params), jax.tree.leaves(sharded)))

    def state_specs(
        self, opt_state: PyTree, params: PyTree, *, forward: Forward | None = None, blocks: str = "blocks"
    ) -> PyTree:
        """Where each leaf of an optimizer's state belongs: with its parameter, as far as its shape allows.

        Args:
            opt_state: The state for `params`. Its shapes will do.
            params, forward, blocks: As for `specs`.

        Returns:
            A `PartitionSpec` for each leaf of `opt_state`.
        """
        placements = place_state(sharding_rules_of(self), opt_state, self._place(params, forward, blocks))
        return with_leaves(opt_state, [leaf.spec for leaf in placements])

    def shard_state(
        self, opt_state: PyTree, params: PyTree, *, forward: Forward | None = None, blocks: str = "blocks"
    ) -> PyTree:
        """Puts an optimizer's state on the mesh.

        Args:
            opt_state, params, forward, blocks: As for `state_specs`.

        Returns:
            `opt_state`, each leaf sharded by its spec.
        """
        return self._to_mesh(opt_state, self.state_specs(opt_state, params, forward=forward, blocks=blocks))

    def shard_batch(self, batch: PyTree, local: bool = False) -> PyTree:
        """Puts a batch on the mesh.

        Args:
            batch: A pytree of arrays with one row per example.
            local: Whether `batch` holds only the rows of this process's `data_shard`, or else the global batch.

        Returns:
            The global batch, split over `data` and `fsdp`.
        """
        return batches.shard_batch(self.mesh, batch, local)

    def data_shard(self) -> tuple[int, int]:
        """The slice of the data set that this process should read.

        Returns:
            `(index, count)`. Processes whose devices hold the same rows of a batch get the same index.
        """
        return batches.data_shard(self.mesh)

    def __repr__(self) -> str:
        shown = [f"{axis}={size}" for axis, size in self.mesh.shape.items() if size > 1] or ["data=1"]
        if self.replicas > self.mesh.shape[DATA]:
            shown.append(f"replicas={self.replicas}")
        if shards_of_a_replica(self.mesh.shape) > 1 and shard_setting(self) != "all":
            shown.append(f"shard={shard_setting(self)!r}")
        if self.mesh.shape[STAGE] > 1:
            shown.append(f"schedule={self.schedule!r}")
            shown += [f"{name}={n}" for name in ("microbatches", "chunks") if (n := getattr(self, name) or 1) > 1]
            if self.recompute is not None:
                shown.append(f"recompute={self.recompute}")
            if self.pad_layers:
                shown.append("pad_layers=True")
        if SEQUENCE in self.mesh.shape and self.token_dim is not None:
            shown.append(f"token_dim={self.token_dim}")
        if self.rules:
            shown.append(f"rules={list(self.rules)}")
        return f"Plan({', '.join(shown)})"

    def _repr_html_(self) -> str:
        parts = [f"<b>{html.escape(repr(self))}</b>", mesh_html(self.mesh, self.replicas)]
        if self.mesh.shape[STAGE] > 1 and self.microbatches:
            parts.append(schedule_html(Schedule(self.schedule, self.mesh.shape[STAGE], self.microbatches, self.chunks)))
        return f"<div>{''.join(parts)}</div>"

    def _place(self, params: PyTree, forward: Forward | None, blocks: str) -> list[Placement]:
        sharding, params = sharding_rules_of(self), hide_statics(params)

        def trace() -> Jaxpr:
            assert forward is not None
            return trace_for_analysis(
                lambda arrays: forward(show_statics(arrays)), params, self.mesh.abstract_mesh, axis=DATA
            )

        stacks = stacks_at(blocks, {"params": params})
        is_stack = [name in stacks and jnp.ndim(x) > 0 for name, x in named_leaves({"params": params})]
        (placements,) = place(sharding, [params], None if forward is None else trace, is_stack)
        warn_of_unused_rules(sharding, placements)
        warn_of_replicated_leaves(sharding, placements)
        return placements

    def _to_mesh(self, tree: PyTree, specs: PyTree) -> PyTree:
        return jax.tree.map(lambda x, spec: to_devices(x, NamedSharding(self.mesh, spec)), tree, specs)


def sharding_rules_of(plan: Plan) -> ShardingRules:
    return ShardingRules(plan.mesh.shape, plan.rules, plan.logical_rules, plan.zero_stage, plan.chunks)


def shard_setting(plan: Plan) -> str:
    """The value of `shard` that made the plan."""
    return next(shard for shard, zero_stage in ZERO_STAGES.items() if zero_stage == plan.zero_stage)


def hybrid_parallel(
    *,
    data: int | None = None,
    stage: int = 1,
    fsdp: int = 1,
    expert: int = 1,
    sequence: int = 1,
    model: int = 1,
    replicas: int | None = None,
    rules: Rules | None = None,
    logical_rules: LogicalRules | None = None,
    shard: str = "all",
    microbatches: int | None = None,
    schedule: str = DEFAULT_SCHEDULE,
    chunks: int | None = None,
    recompute: bool | None = None,
    pad_layers: bool = False,
    token_dim: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Plan:
    """A plan over any mix of the six axes. One size may be -1, for the rest of the devices.

    Args:
        data: Replicas, which the optax chain keeps in agreement. By default it takes the remaining devices.
        stage: Pipeline stages, into which the model's repeated layers are partitioned.
        fsdp: Splits the batch again within a replica, and shards the parameters and the optimizer's state.
        expert: Shards the experts of a mixture, to which the tokens then travel. For all else it acts like `fsdp`.
        sequence: Shards the tokens of each example, for examples too long for one device (context parallelism).
        model: Shards weight matrices (tensor parallelism).
        replicas: More replicas than `data` has devices, such as federated clients. Each device then runs several, with
            the numbers of as many real devices. A multiple of `data` is fastest.
        rules: `(regex, PartitionSpec)` pairs, searched in each leaf's `/`-joined path. The first match wins.
        logical_rules: `(name, axis)` pairs that map a model's own axis names, as used in Flax's annotations, in
            collectives, in constraints and in `out_sharding=`. For annotations, the default is Flax's context.
        shard: What `fsdp` shards besides the batch: `"all"` (ZeRO-3), `"optimizer"` (ZeRO-1) or `"none"`. Under all
            three, the loss sees a replica's whole batch, as it does under plain `jit`.
        microbatches: Into how many a pipeline splits a replica's batch. By default, up to four per stage.
        schedule: `"1f1b"`, `"gpipe"`, `"interleaved"` or `"zero-bubble"`.
        chunks: Chunks of layers on each stage of an interleaved schedule; two by default.
        recompute: Whether a pipeline runs each layer again in the backward pass, and so keeps only its input. By
            default it does so only if the step would not fit otherwise.
        pad_layers: Whether to pad a stack of layers that the stages do not divide, so that each layer is stored on
            its own stage. Only the state's arrays show the padding: the chain, `trainer.params` and checkpoints do not.
        token_dim: The dim of the batch's arrays that `sequence` shards. By default it is read from the loss.
        devices: By default, all of them.

    Returns:
        The plan, for `distribute` or for a `jit` step of your own.

    Example:
        >>> plan = jd.hybrid_parallel(fsdp=2, model=2, rules=[("kernel", jax.P(None, "model"))])
        >>> plan.mesh.shape["data"], tuple(plan.specs({"kernel": jnp.zeros((16, 8))})["kernel"])
        (2, ('fsdp', 'model'))
    """
    check_choice("shard", shard, tuple(ZERO_STAGES))
    if microbatches is not None:
        check_count("microbatches", microbatches)
    if recompute is not None:
        check_instance("recompute", recompute, bool, "False")
    check_instance("pad_layers", pad_layers, bool, "True")
    if token_dim is not None:
        check_count("token_dim", token_dim)
    chunks, rules = check_schedule(schedule, chunks), check_rules(rules)
    if data is None:
        data = 1 if -1 in (stage, fsdp, expert, sequence, model) else -1
    mesh = make_mesh({DATA: data, STAGE: stage, FSDP: fsdp, EXPERT: expert, SEQUENCE: sequence, MODEL: model}, devices)
    if replicas is not None:
        _check_replicas(replicas, mesh)
    pairs = logical_rules.items() if isinstance(logical_rules, dict) else logical_rules or ()
    logical = tuple((name, axis) for name, axis in pairs)
    pipeline = microbatches, schedule, chunks, recompute, pad_layers
    return Plan(mesh, rules, logical, ZERO_STAGES[shard], *pipeline, token_dim, replicas=int(replicas or 0))


def _check_replicas(replicas: int, mesh: Mesh) -> None:
    check_count("replicas", replicas)
    if replicas < mesh.shape[DATA]:
        raise ValueError(
            f"replicas={replicas}, but each of the {mesh.shape[DATA]} devices on `data` needs at least one. "
            "Pass fewer devices=, or give the others to fsdp."
        )


def data_parallel(
    *, replicas: int | None = None, logical_rules: LogicalRules | None = None, devices: Sequence[Any] | None = None
) -> Plan:
    """Every device is a replica, with the whole model and a part of the batch.

    Args:
        replicas, logical_rules, devices: As for `hybrid_parallel`.

    Returns:
        A plan with all devices on `data`.

    Example:
        >>> jd.data_parallel()
        Plan(data=8)
    """
    return hybrid_parallel(replicas=replicas, logical_rules=logical_rules, devices=devices)


def fully_sharded(
    *,
    shard: str = "all",
    rules: Rules | None = None,
    logical_rules: LogicalRules | None = None,
    devices: Sequence[Any] | None = None,
) -> Plan:
    """Every device has a part of the batch and of the state (ZeRO; Rajbhandari et al., 2020).

    Args:
        shard, rules, logical_rules, devices: As for `hybrid_parallel`.

    Returns:
        A plan with all devices on `fsdp`.

    Example:
        >>> jd.fully_sharded(shard="none")
        Plan(fsdp=8, shard='none')
    """
    return hybrid_parallel(fsdp=-1, shard=shard, rules=rules, logical_rules=logical_rules, devices=devices)


def model_parallel(
    *, rules: Rules | None = None, logical_rules: LogicalRules | None = None, devices: Sequence[Any] | None = None
) -> Plan:
    """Every device has the whole batch and a part of each weight matrix (Shoeybi et al., 2019).

    Args:
        rules, logical_rules, devices: As for `hybrid_parallel`.

    Returns:
        A plan with all devices on `model`.

    Example:
        >>> tuple(jd.model_parallel().specs({"up": {"kernel": jnp.zeros((8, 32))}})["up"]["kernel"])
        (None, 'model')
    """
    return hybrid_parallel(model=-1, rules=rules, logical_rules=logical_rules, devices=devices)


def pipeline_parallel(
    *,
    microbatches: int | None = None,
    schedule: str = DEFAULT_SCHEDULE,
    chunks: int | None = None,
    recompute: bool | None = None,
    pad_layers: bool = False,
    logical_rules: LogicalRules | None = None,
    devices: Sequence[Any] | None = None,
) -> Plan:
    """Every device is a stage, which runs some of the model's layers (Huang et al., 2019).

    Args:
        microbatches, schedule, chunks, recompute, pad_layers, logical_rules, devices: As for `hybrid_parallel`.

    Returns:
        A plan with all devices on `stage`.

    Example:
        >>> jd.pipeline_parallel(microbatches=16)
        Plan(stage=8, schedule='1f1b', microbatches=16)
    """
    return hybrid_parallel(
        stage=-1,
        microbatches=microbatches,
        schedule=schedule,
        chunks=chunks,
        recompute=recompute,
        pad_layers=pad_layers,
        logical_rules=logical_rules,
        devices=devices,
    )
