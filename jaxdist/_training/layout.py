"""The sharding of every leaf of the training state, and how `trainer.init` builds the state in those shardings."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.extend import core
from jax.sharding import NamedSharding

from jaxdist._analysis.jaxprs import Jaxpr, source_of
from jaxdist._common import flax_support
from jaxdist._common.checks import warn
from jaxdist._common.loss import LossFn, declared_keywords
from jaxdist._common.signatures import Signature, hide_statics
from jaxdist._common.traits import holds_rounds, replicas_may_differ, traits_in
from jaxdist._common.trees import (
    PyTree,
    dtype_of,
    floats,
    is_inexact,
    is_key,
    named_leaves,
    shapes_of,
    upcast,
    with_floats,
    with_leaves,
)
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._pipeline.stages import assign_layers
from jaxdist._plans.batches import to_devices
from jaxdist._plans.layers import Padding
from jaxdist._plans.mesh import DATA, FSDP, HOST_MEMORY, MODEL, STAGE, WEIGHT_AXES, memory_of_a_device
from jaxdist._plans.plan import sharding_rules_of
from jaxdist._plans.specs import (
    Placement,
    place,
    place_state,
    spec_for_replicas,
    warn_of_replicated_leaves,
    warn_of_unused_rules,
)
from jaxdist._pretrained.pretrained import read_to_devices, with_shapes
from jaxdist._report.formatting import in_bytes
from jaxdist._report.memory import state_memory
from jaxdist._training.chain_facts import ChainFacts, analyze_chain
from jaxdist._training.inputs import Inputs, TrainerSettings
from jaxdist._training.memory_limit import DoesNotFitError, Limit, larger_pool_advice, refusal, require_pinned_memory
from jaxdist._training.planning import Planner
from jaxdist._training.state import (
    TrainState,
    copied_to_replicas,
    handed_out,
    replica_shapes,
    stored_like,
    taken_back,
    with_per_replica,
)
from jaxdist._training.wrapped_chain import REPLICA_LOSS, chain_for
from jaxdist._transforms.wrapping import InitContext, in_init_context

# The chain is analysed as if each replica had its own of these, so passing one later cannot reshape the state.
_USUAL_KEYWORDS = {
    "batch_weight": jnp.float32,
    "compute_time": jnp.float32,
    "participating": jnp.bool_,
    REPLICA_LOSS: jnp.float32,
}


class StateLayout(NamedTuple):
    """Where a state lives.

    Attributes:
        shardings: A state with a sharding in place of each array.
        params: For each parameter, its spec and the reason for it.
        frozen: The same for each frozen weight.
        grad_specs: The spec of each gradient, which is that of its parameter's optimizer state.
        chain: What the step needs to know about the chain.
        may_split_further: Whether the weights may be sharded further once the loss can be traced.
    """

    shardings: TrainState
    params: list[Placement]
    frozen: list[Placement]
    grad_specs: list[jax.P]
    chain: ChainFacts
    may_split_further: bool


class StateLayouts:
    """Finds the layouts of one trainer. It caches what needs a trace, and so warns once for each model.

    `init` may lack what a layout needs: a batch, a context, or a keyword of the chain. Its layout is then provisional,
    and the first step moves the state if the final one differs.
    """

    def __init__(self, settings: TrainerSettings, planner: Planner) -> None:
        self._settings, self._planner = settings, planner
        self._rules = sharding_rules_of(settings.plan)._replace(pad_layers=settings.plan.pad_layers)
        self._placements: dict[Signature, list[list[Placement]]] = {}
        self._chains: dict[tuple[Signature, frozenset[str]], ChainFacts] = {}

    def __call__(self, state: TrainState, inputs: Inputs, *, at_init: bool = False) -> StateLayout:
        model = replica_shapes(state)
        params, frozen = self._place(model, inputs, at_init)
        opt_state = place_state(self._rules, model.opt_state, params)
        specs = [  # in the order of the fields of `TrainState`
            jax.P(),
            *(leaf.spec for leaf in params),
            *(leaf.spec for leaf in opt_state),
            *(jax.P() for _ in jax.tree.leaves(model.variables)),
            *(leaf.spec for leaf in frozen),
            jax.P(),
        ]
        chain = ChainFacts(state.per_replica)
        # At `init`, the chain may lack a keyword that only the step has.
        with contextlib.suppress(TypeError, KeyError) if at_init else contextlib.nullcontext():
            chain = self._read_chain(state, model, inputs)
        plan = self._settings.plan
        specs = [
            spec_for_replicas(spec, x.shape, plan.mesh.shape, plan.replicas) if name in chain.per_replica else spec
            for spec, (name, x) in zip(specs, named_leaves(model), strict=True)
        ]
        shardings = with_leaves(model, (NamedSharding(plan.mesh, spec) for spec in specs))
        replicas = plan.replicas if plan.replicas > plan.mesh.shape[DATA] else None
        shardings = dataclasses.replace(shardings, per_replica=chain.per_replica, replicas=replicas)
        shardings = dataclasses.replace(shardings, padding=_padding(params=params, opt_state=opt_state, frozen=frozen))
        shardings = _with_offloaded_opt_state(shardings, model) if self._settings.offload else shardings
        placed_params = zip(params, jax.tree.leaves(model.params), strict=True)
        grad_specs = [placement.state_spec for placement, x in placed_params if is_inexact(x)]
        # Only the loss's trace tells how to shard along the axes other than `fsdp`.
        needs_trace = any(self._rules.sizes.get(axis, 1) > 1 for axis in WEIGHT_AXES if axis != FSDP)
        may_split_further = needs_trace and not self._can_trace(inputs, at_init)
        return StateLayout(shardings, params, frozen, grad_specs, chain, may_split_further)

    def _can_trace(self, inputs: Inputs, at_init: bool) -> bool:
        return not at_init or (inputs.batch is not None and not _needs_context(self._settings.loss_fn))

    def _place(self, model: TrainState, inputs: Inputs, at_init: bool) -> list[list[Placement]]:
        """The placements of the parameters and of the frozen weights."""
        trees = [model.params, model.frozen]
        if (key := Signature.of(trees)) in self._placements:
            return self._placements[key]
        # Flax's context may have ended by the first step, so its rules are kept.
        logical_rules = (
            self._settings.plan.logical_rules or flax_support.ambient_logical_rules() or self._rules.logical_rules
        )
        sharding = self._rules = self._rules._replace(logical_rules=logical_rules)

        can_trace = self._can_trace(inputs, at_init)
        layers, stages = self._planner.layers(model, inputs if can_trace else None), sharding.sizes[STAGE]
        if layers and not layers.is_guess:
            assign_layers(layers.depth, stages, sharding.chunks if stages > 1 else 1)
        names = [name for field in ("params", "frozen") for name, _ in named_leaves({field: getattr(model, field)})]
        is_stack = [layers is not None and name in layers.stacks for name in names]

        def forward() -> Jaxpr:
            return self._planner.trace(model, inputs).jaxpr

        params, frozen = place(sharding, trees, forward if can_trace else None, is_stack)
        if at_init:
            warn_of_unused_rules(sharding, params + frozen)
        if can_trace or sharding.sizes[MODEL] == 1:
            warn_of_replicated_leaves(sharding, params + frozen)
        if can_trace:
            self._placements[key] = [params, frozen]
        return [params, frozen]

    def _read_chain(self, state: TrainState, model: TrainState, inputs: Inputs) -> ChainFacts:
        usual = {name: jax.ShapeDtypeStruct((), dtype) for name, dtype in _USUAL_KEYWORDS.items()}
        own = {name: x for name, x in usual.items() if name not in inputs.tx_args}
        own |= jax.tree.map(lambda x: x.update(shape=x.shape[1:]), shapes_of(inputs.per_replica))

        signature = Signature.of((model, inputs.tx_args, own))
        if (signature, state.per_replica) not in self._chains:
            with jax.sharding.use_abstract_mesh(self._settings.plan.mesh.abstract_mesh):
                tx = chain_for(self._settings.tx, self._settings.precision, model.params)
                facts = analyze_chain(tx, state, self._settings.plan.replicas, inputs.tx_args, own)
            _require_sync_first(self._settings, model.opt_state, facts.before_sync)
            if not self._chains and (message := _warning_for_chain(self._settings, model.opt_state)):
                warn(message)
            self._chains[signature, state.per_replica] = self._chains[signature, facts.per_replica] = facts
        return self._chains[signature, state.per_replica]


def _require_sync_first(settings: TrainerSettings, opt_state: PyTree, before_sync: core.JaxprEqn | None) -> None:
    """Refuses a chain that has a nonlinear operation, `before_sync`, ahead of its all-reduce, unless that is meant."""
    if before_sync is not None and not (settings.independent_microbatches or replicas_may_differ(opt_state)):
        raise ValueError(
            f"The chain changes each replica's own gradient before all_reduce, at {source_of(before_sync)}, so it "
            "would not train the model that one device would. Put the sync first: optax.chain(jaxdist.all_reduce(), "
            "optax.clip_by_global_norm(1.0), optimizer). If you mean it, pass independent_microbatches=True."
        )


def _warning_for_chain(settings: TrainerSettings, opt_state: PyTree) -> str | None:
    saves_traffic = holds_rounds(opt_state) or any(traits.is_lossy for traits in traits_in(opt_state))
    if saves_traffic and settings.plan.replicas == 1 < settings.plan.mesh.size:
        return (
            f"Compression and parameter averaging save traffic between replicas, but {settings.plan} has only one, so "
            "nothing is saved. Give the plan data=2 or more, along the slow link."
        )
    return None


def _with_offloaded_opt_state(shardings: TrainState, model: TrainState) -> TrainState:
    """`shardings` with the chain's arrays on the host. Its scalars stay, as a step may need them before the chain."""

    def moved(sharding: NamedSharding, x: jax.ShapeDtypeStruct) -> NamedSharding:
        return sharding.with_memory_kind(HOST_MEMORY) if x.ndim and is_inexact(x) else sharding

    return dataclasses.replace(shardings, opt_state=jax.tree.map(moved, shardings.opt_state, model.opt_state))


def _padding(**fields: list[Placement]) -> Padding:
    """Which leaves of these fields of the state are stacks of layers that `pad_layers` makes longer."""
    padded = {f"{field}/{leaf.name}".rstrip("/"): leaf for field in fields for leaf in fields[field] if leaf.slots}
    if not padded:
        return Padding()
    stack = next(iter(padded.values()))
    return Padding(frozenset(padded), stack.shape[0], stack.slots or 0)


def _needs_context(fn: LossFn) -> bool:
    """Whether the loss declares `context` without a default, so that `init` cannot trace it."""
    parts = [(fn.first, 2), (fn.block, 2), (fn.last, 3)] if isinstance(fn, StagedLoss) else [(fn, 2)]
    return any(p.name == "context" and p.default is p.empty for part in parts for p in declared_keywords(*part))


def first_state(
    settings: TrainerSettings, layouts: StateLayouts, inputs: Inputs, key: Any, **sources: PyTree | Callable[[], PyTree]
) -> TrainState:
    """The state at step 0, or only its shapes and shardings if the sources are shapes.

    Args:
        sources: `params`, `variables` and `frozen`. Each is a pytree, a function that makes one, or `Pretrained`.
    """
    mesh = settings.plan.mesh
    makers = {name: source for name, source in sources.items() if _is_function(source)}
    given, readers = with_shapes({name: source for name, source in sources.items() if name not in makers})
    given = {name: hide_statics(source) for name, source in given.items()}
    if key is None:  # Made within the state's program, it needs no program of its own.
        makers["key"] = lambda: jax.random.key(0)
    else:
        given["key"] = _as_key(key)
    for name, leaf in named_leaves(given):
        if not isinstance(leaf, int | float | complex) and not hasattr(leaf, "shape"):
            raise TypeError(f"{name} is {leaf!r}, but must be an array. Keep what is not one outside the pytree.")

    @jax.jit  # It is needed first for its shapes and then for its values, and is thus traced only once.
    def build(given: dict[str, PyTree]) -> TrainState:
        with flax_support.deferred_sharding():
            trees = jax.tree.map(_donatable_copy, given | {name: hide_statics(make()) for name, make in makers.items()})
        _check_params(trees["params"])
        if settings.precision:  # In a half type, an update far smaller than its weight would be rounded away.
            trees["params"] = with_floats(trees["params"], map(upcast, floats(trees["params"])))
        context = InitContext(DATA, settings.plan.replicas, inputs.tx_args)
        with in_init_context(context), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            opt_state = chain_for(settings.tx, settings.precision, trees["params"]).init(trees["params"])
        is_robust = any(traits.is_robust for traits in traits_in(opt_state))
        opt_state = jax.tree.map(_donatable_copy, opt_state)
        return TrainState(jnp.zeros((), jnp.int32), opt_state=opt_state, is_robust=is_robust, **trees)

    replicated = jax.NamedSharding(mesh, jax.P())
    given_shapes = jax.tree.map(lambda x: x.update(sharding=replicated), shapes_of(given))
    shapes = shapes_of(jax.eval_shape(build, given_shapes))
    layout = layouts(shapes, inputs, at_init=True)
    shardings = layout.shardings
    stored = jax.tree.map(_with_sharding, stored_like(shapes, shardings), shardings)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) and id(leaf) not in readers for leaf in jax.tree.leaves(given)):
        return stored
    _require_memory(settings, stored, layout)
    if mesh.is_multi_process:
        _require_same_on_all_processes(given, makers)

    # The state is made in the user's shapes, and any padding is added to one leaf after another.
    as_built = jax.tree.map(lambda x: x.sharding, handed_out(stored))
    stored_once = with_per_replica(as_built, frozenset(), lambda s: s.update(spec=jax.P(*s.spec[1:])))

    def on_devices(x: Any, shape: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.Array:
        if id(x) in readers:
            return read_to_devices(readers[id(x)], _with_sharding(shape, sharding))
        return to_devices(x, sharding)

    def build_for_replicas(*leaves: jax.Array) -> TrainState:
        state = dataclasses.replace(build(with_leaves(given, leaves)), replicas=shardings.replicas)
        return copied_to_replicas(state, shardings.per_replica, settings.plan.replicas)

    # Nobody else holds the arrays that were read from files, so they are donated, unless each replica needs a copy.
    can_donate = not any(name.startswith(tuple(given)) for name in shardings.per_replica)
    donated = [i for i, x in enumerate(jax.tree.leaves(given)) if can_donate and id(x) in readers]
    arrays = {
        name: jax.tree.map(on_devices, tree, getattr(shapes, name), getattr(stored_once, name))
        for name, tree in given.items()
    }
    make = jax.jit(build_for_replicas, out_shardings=as_built, donate_argnums=donated)
    return taken_back(make(*jax.tree.leaves(arrays)), stored)


def _require_memory(settings: TrainerSettings, state: TrainState, layout: StateLayout) -> None:
    """Refuses a state that exceeds the memory limit.

    If the first step may shard it further, it need only fit the devices for now, and that step checks the limit.
    """
    require_pinned_memory(settings, state)
    memory = state_memory(state)
    needed, limit = sum(memory.values()), Limit.of(settings).most
    if not layout.may_split_further:
        if needed > limit:
            raise refusal(settings, memory, limit)
    elif needed > (capacity := memory_of_a_device(settings.plan.mesh.devices.flat)):
        raise DoesNotFitError(
            f"The state needs {in_bytes(needed)} on each device, but a device has {in_bytes(capacity)}. Under "
            f"{settings.plan}, it takes a trace of the loss to split the weights. Call trainer.init(params, "
            "batch=batch), and give the loss's context a default if it has one."
            + larger_pool_advice(settings, capacity)
        )


def _with_sharding(x: jax.ShapeDtypeStruct, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _is_function(source: Any) -> bool:
    """Whether `source` is a function that makes a pytree. A module is callable too, but is itself the pytree."""
    return callable(source) and (jax.tree_util.all_leaves([source]) or isinstance(source, jax.tree_util.Partial))


def _as_key(key: Any) -> Any:
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if not (hasattr(key, "dtype") and is_key(key) and key.shape == ()):
        raise TypeError(f"key={key!r} must be one random key, such as jax.random.key(0).")
    return key


def _donatable_copy(x: Any) -> jax.Array:
    """A copy that a step may donate. It has no weak type, so the second step does not compile again."""
    return jnp.copy(x) if is_key(x) else jnp.array(x, jax.dtypes.canonicalize_dtype(dtype_of(x)))


def _check_params(params: PyTree) -> None:
    keys = {name for name, leaf in named_leaves(params) if is_key(leaf)}
    if untrainable := keys | flax_support.held_in("BatchStat", params):
        raise ValueError(
            f"params holds {min(untrainable)}, which cannot be trained. With NNX, split the model as "
            "`graphdef, params, rest = nnx.split(model, nnx.Param, ...)` and pass variables=rest."
        )
    if not floats(params):
        raise ValueError(f"params={shapes_of(params)} has nothing to train. It needs a floating-point array.")


def _require_same_on_all_processes(given: dict[str, PyTree], makers: dict[str, Callable[[], PyTree]]) -> None:
    """Compares checksums of the given arrays, and of the programs that make the others.

    Each process fills its own devices, so processes that seed differently would start from different models.
    """
    sums = {}
    for name, leaf in named_leaves(given):
        if getattr(leaf, "is_fully_addressable", True) and not isinstance(leaf, jax.ShapeDtypeStruct):
            sums[name] = zlib.crc32(np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes())
    with flax_support.deferred_sharding():
        sums |= {
            name: zlib.crc32(jax.jit(lambda make=make: hide_statics(make())).lower().as_text().encode())
            for name, make in makers.items()
        }
    everyone = multihost_utils.process_allgather(np.array(list(sums.values()), np.uint32))
    if differing := [name for name, column in zip(sums, everyone.T, strict=True) if len(set(column)) > 1]:
        raise ValueError(
            f"The processes give trainer.init different values for {', '.join(differing[:3])}, but all replicas must "
            "start alike. Use the same seed in every process; the trainer gives each replica its own dropout keys."
        )
