"""The one protocol by which a transformation's state tells the trainer, checkpoints and `verify` about itself."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import optax
from jax.tree_util import KeyPath


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What the state of a transformation declares, by returning it from a method `distributed_traits(self)`.

    The state is a `NamedTuple` or a dataclass, and may sit anywhere in a chain. The method only names fields and hands
    out arrays: it is also called on shapes, and on states that have a first dim of replicas.

    Attributes:
        replicas_differ: The replicas' parameters are meant to differ. Without it, the trainer refuses a chain that lets
            them drift apart.
        variables_field: For a transformation that averages parameters, a field that is None between steps. During
            `update` it holds a dict of this replica's new `variables`, if the loss has any. At a round, replace them
            with their mean, weighted as the parameters are.
        overlaps: Its rounds take the parameters as they stood before the step, so the replicas never quite agree.
        is_robust: Some replicas may hold garbage, so their one model is their median, where it is otherwise their mean.
        drawn: Takes the number of replicas, and says for each whether it takes part in the next round. That round
            overwrites the others' parameters, so the trainer may spare their gradients.
        drawn_share: About what share of the replicas is `drawn`.
        weighted_by: When a checkpoint is opened with another number of replicas, floats merge as their mean. This maps
            a field that needs a weighted mean to the field that holds each replica's weight.
        additive: The fields whose sum over the replicas must then stay the same.
        root: From this state to one that declares `ends_root`, the chain's state is valid on this replica alone.
        ends_root: See `root`.
        metrics: Scalars by name, which join the metrics of each step. Where replicas differ, floats give their mean,
            and flags whether any is set.
        cleared: The fields that tell of the latest step alone. The trainer zeroes them before each, since a wrapper
            such as `accumulate` does not call `update` every time.
        loss_scale: The factor by which the trainer multiplies the loss before it differentiates.
        is_lossy: It changes the mean on purpose, as a compressor does, so `verify` does not compare the updates.
        scales_with_workers: Its updates are meant to grow with the number of workers, which `verify` then allows.

    Example:
        >>> from typing import NamedTuple
        >>> class NormState(NamedTuple):
        ...     norm: jax.Array
        ...
        ...     def distributed_traits(self):
        ...         return jd.Traits(metrics={"norm": self.norm})
        >>> measure = optax.GradientTransformation(
        ...     lambda params: NormState(jnp.zeros(())), lambda g, state, params: (g, NormState(optax.tree.norm(g)))
        ... )
        >>> trainer = jd.distribute(lambda w, x: w * x, optax.chain(jd.all_reduce(), measure, optax.sgd(1.0)))
        >>> float(trainer.step(trainer.init(0.0), jnp.arange(8.0))[1]["norm"])
        3.5
    """

    replicas_differ: bool = False
    variables_field: str | None = None
    overlaps: bool = False
    is_robust: bool = False
    drawn: Callable[[int], jax.Array] | None = None
    drawn_share: float = 1.0
    weighted_by: Mapping[str, str] = dataclasses.field(default_factory=dict)
    additive: tuple[str, ...] = ()
    root: int | jax.Array | None = None
    ends_root: bool = False
    metrics: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    cleared: tuple[str, ...] = ()
    loss_scale: jax.Array | None = None
    is_lossy: bool = False
    scales_with_workers: bool = False


def walk(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The leaves of `tree` and the states that declare traits, in order. A state comes before what it holds."""
    if _has_traits(tree):
        yield path, tree
    for inner, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree and _has_traits(node)):
        yield from walk(node, (*path, *inner)) if _has_traits(node) else [((*path, *inner), node)]


def traits_in(opt_state: optax.OptState) -> list[Traits]:
    """What all the states in a chain declare, in order."""
    return [traits for _, node in walk(opt_state) if (traits := traits_of(node))]


def traits_of(node: Any) -> Traits | None:
    """The checked traits of one state, or None if it declares none."""
    if not _has_traits(node):
        return None
    traits, name = node.distributed_traits(), type(node).__name__
    if not isinstance(traits, Traits):
        raise TypeError(f"{name}.distributed_traits() returned {traits!r}, but must return a jaxdist.Traits.")
    named = [
        traits.variables_field,
        *traits.weighted_by,
        *traits.weighted_by.values(),
        *traits.additive,
        *traits.cleared,
    ]
    if missing := [field for field in named if field is not None and not hasattr(node, field)]:
        raise ValueError(f"The traits of {name} name {missing[0]!r}, which is not one of its fields. Name only those.")
    return traits


def replicas_may_differ(opt_state: optax.OptState) -> bool:
    return any(traits.replicas_differ for traits in traits_in(opt_state))


def declared_loss_scale(opt_state: optax.OptState) -> jax.Array | None:
    """The factor by which the chain wants the loss multiplied, if any."""
    scales = [traits.loss_scale for traits in traits_in(opt_state) if traits.loss_scale is not None]
    if len(scales) > 1:
        raise ValueError(
            f"The optimizer state holds {len(scales)} loss scales, but must hold one. "
            "Wrap the whole chain once: jaxdist.loss_scaled(optax.chain(...))."
        )
    return scales[0] if scales else None


def cleared(opt_state: optax.OptState) -> optax.OptState:
    """`opt_state` with zeros in the fields that its traits list as `cleared`."""

    def zeros(state: Any, traits: Traits) -> dict[str, Any]:
        return {field: optax.tree.zeros_like(getattr(state, field)) for field in traits.cleared}

    return _with_fields(opt_state, zeros)


def holds_rounds(opt_state: optax.OptState) -> bool:
    """Whether the chain averages parameters in rounds."""
    return any(traits.variables_field for traits in traits_in(opt_state))


def has_overlapped_rounds(opt_state: optax.OptState) -> bool:
    return any(traits.overlaps for traits in traits_in(opt_state))


def swap_variables(opt_state: optax.OptState, variables: Any) -> tuple[optax.OptState, Any]:
    """Puts `variables` into the first state that has a field for them, and returns what that field held."""
    held: list[Any] = []

    def swap(state: Any, traits: Traits) -> dict[str, Any]:
        if held or traits.variables_field is None:
            return {}
        held.append(getattr(state, traits.variables_field))
        return {traits.variables_field: variables}

    return _with_fields(opt_state, swap), held[0]


def _has_traits(node: Any) -> bool:
    return hasattr(type(node), "distributed_traits")


def _with_fields(tree: Any, new_fields: Callable[[Any, Traits], dict[str, Any]]) -> Any:
    """`tree`, with the fields that `new_fields(state, traits)` gives for each state that declares traits."""
    if (traits := traits_of(tree)) and (fields := new_fields(tree, traits)):
        tree = tree._replace(**fields) if hasattr(tree, "_replace") else dataclasses.replace(tree, **fields)
    return jax.tree.map(
        lambda node: _with_fields(node, new_fields) if _has_traits(node) else node,
        tree,
        is_leaf=lambda node: node is not tree and _has_traits(node),
    )
