"""Workers that train alone and average their parameters now and then: local SGD, FedAvg, DiLoCo."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from jaxdist._collectives.axes import AxisName, as_axes, once_every, refuse_reduced, vary_like, worker_count
from jaxdist._collectives.early import deadline_after, sending_early
from jaxdist._collectives.mean import Compressor
from jaxdist._common.checks import check_count, check_instance, concrete
from jaxdist._common.traits import Traits
from jaxdist._common.trees import is_inexact, row, upcast, weight_dtype
from jaxdist._transforms.fragments import Stripe, divide_into_fragments
from jaxdist._transforms.rounds import FragmentState, Rounds, RoundValues
from jaxdist._transforms.sync import check_compressor
from jaxdist._transforms.unsafe_wrappers import refuse_unsafe_wrapper
from jaxdist._transforms.wrapping import is_initialized_by_trainer, step_context, with_worker_keywords
from jaxdist.averaging import Draw, Strategy, arithmetic

ROUNDS = "jaxdist_rounds"  # the name of the scope around all that the link does
ROUNDS_AS_DRAWN = f"{ROUNDS}_as_drawn"  # its name if the link draws the workers that its state's traits announce


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Timetable:
    """When the rounds take place and who is drawn for them. It holds no array, so checkpoints do not see it."""

    draw: Draw
    every: int
    start: int

    def drawn(self, calls: jax.Array, workers: int) -> jax.Array:
        """The workers that take part in the first round after this many calls."""
        step = calls + 1
        next_round = jnp.where(step <= self.start, step, step + (self.start - step) % self.every)
        return self.draw.members(next_round, workers)


class AverageState(NamedTuple):
    calls: jax.Array
    global_params: ArrayTree  # at least float32, so that small outer steps are not rounded away
    fragments: tuple[FragmentState, ...]
    stripes: FragmentState | None = None  # in place of `fragments` under overlap, stacked on a first dim
    spoiled: ArrayTree = None  # under a robust strategy, the values whose updates since their round were not finite
    timetable: _Timetable | None = None
    variables: ArrayTree = None  # the model's, which the trainer puts here for the length of one `update`

    def distributed_traits(self) -> Traits:
        return Traits(
            replicas_differ=True,
            variables_field="variables",
            overlaps=self.stripes is not None,
            is_robust=self.spoiled is not None,
            drawn=functools.partial(self.timetable.drawn, self.calls) if self.timetable else None,
            drawn_share=self.timetable.draw.fraction if self.timetable else 1.0,
        )


def average_parameters(
    strategy: Strategy = arithmetic(),
    *,
    every: int = 1,
    start: int = 0,
    axis_name: AxisName = "data",
    compress: Compressor | None = None,
    fragments: int = 1,
    overlap: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lets workers train alone, and now and then moves them all to one global model. Put it last in the chain.

    Between rounds, updates pass through and nothing is sent. At a round, the workers' updated parameters are
    averaged, the strategy steps the global model, and each worker gets the update that takes it there. Under the
    trainer, the model's `variables` are averaged too, with the same weights.

    Args:
        strategy: One of `jaxdist.averaging`.
        every: Calls between rounds.
        start: Each of the first `start` calls is a round (post-local SGD; Lin et al., 2020).
        axis_name: The workers' axis, a tuple of axes, or None for a single worker.
        compress: A compressor from `jaxdist.compression`, for the change since the last round.
        fragments: Cuts the model into this many parts, whose rounds are spread over the period, so that each
            sends only its share (Streaming DiLoCo; Douillard et al., 2025).
        overlap: Each call sends one of `every` equal fragments as it stood before this step, and adds the result to
            this step's own update. The link then works while the step computes. It takes no `start` or `fragments`.

    Returns:
        A transformation whose state holds the global model, in float32. Its `update` needs `params`.

    Example:
        >>> tx = optax.chain(optax.sgd(1.0), jd.average_parameters())
        >>> def step(grad, w=jnp.array(1.0)):
        ...     return optax.apply_updates(w, tx.update(grad, tx.init(w), w)[0])
        >>> jax.vmap(step, axis_name="data")(jnp.array([-1.0, -5.0])).tolist()
        [4.0, 4.0]
    """
    rounds = Rounds(strategy, as_axes(axis_name), compress)
    check_instance("strategy", strategy, Strategy, "jaxdist.averaging.diloco()")
    check_count("every", every)
    check_count("start", start, least=0)
    check_count("fragments", fragments)
    check_compressor(compress)
    _check_combination(rounds, every, start, fragments, overlap)
    timetable = _timetable(strategy, every, start)

    def init(params: ArrayTree) -> AverageState:
        if concrete(fragments) is None:
            raise ValueError('fragments shapes the state. Call inject_hyperparams(..., static_args=["fragments"]).')
        # A copy, because donating two leaves that share a buffer crashes.
        model = jax.tree.map(lambda x: jnp.array(upcast(x) if is_inexact(x) else x), params)
        first_state = functools.partial(rounds.first_state, dtype=weight_dtype(model))
        state = AverageState(jnp.zeros((), jnp.int32), model, ())
        if strategy.trim is not None:
            state = state._replace(spoiled=jax.tree.map(lambda x: jnp.zeros(x.shape, bool), model))
        if overlap:
            count = concrete(every)
            return state._replace(
                stripes=jax.vmap(lambda i: first_state(Stripe.of(model, i, count).take(model)))(jnp.arange(count))
            )
        parts = [fragment.take(model) for fragment in divide_into_fragments(model, concrete(fragments))]
        announces_draws = len(parts) == 1 and axis_name == "data" and is_initialized_by_trainer()
        return state._replace(
            fragments=tuple(map(first_state, parts)), timetable=timetable if announces_draws else None
        )

    def update(
        updates: ArrayTree, state: AverageState, params: ArrayTree = None, **extra: Any
    ) -> tuple[ArrayTree, AverageState]:
        if params is None:
            raise ValueError("average_parameters needs params. Call tx.update(updates, state, params).")
        refuse_unsafe_wrapper("average_parameters", rounds.axes, is_weighted=strategy.weight is not arithmetic().weight)
        _check_state(state, strategy, every if overlap else None)
        extra, new = with_worker_keywords(extra), state._replace(calls=state.calls + 1)
        worker_count(rounds.axes)  # It reports an axis that is not bound.
        refuse_reduced(jax.tree.map(lambda p, u: p + u if is_inexact(p) else p, params, updates), rounds.axes)

        # A state may come from another chain, as in a second phase of training.
        with jax.named_scope(ROUNDS_AS_DRAWN if timetable and state.timetable == timetable else ROUNDS):
            if state.stripes is None:
                updates, new = _blocking(rounds, every, start, _with_nan(updates, state.spoiled), new, params, extra)
            else:
                earlier = _with_nan(optax.tree.zeros_like(updates), state.spoiled)
                corrections, new = _overlapped(rounds, earlier, new, params, extra)
                updates = jax.tree.map(lambda u, x: u + x if is_inexact(u) else u, updates, corrections)
            if state.spoiled is not None:
                updates, new = _holding_back_nan(updates, new, params)
        return updates, vary_like(new, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_combination(rounds: Rounds, every: Any, start: Any, fragments: Any, overlap: Any) -> None:
    if rounds.strategy.trim is not None and rounds.compress is not None:
        raise ValueError(
            "A median or a trimmed mean sorts the workers' own values, but a compressor gives only their mean. "
            "Leave compress out, or choose another strategy."
        )
    check_instance("overlap", overlap, bool, "True")
    if overlap and None in map(concrete, (every, start, fragments)):
        raise ValueError(
            "With overlap, the counts shape the state. "
            'Call inject_hyperparams(..., static_args=["every", "start", "fragments"]).'
        )
    if overlap and (start or fragments not in (1, every)):
        given = f"start={start}" if start else f"fragments={fragments}"
        raise ValueError(
            f"overlap=True sends one of every={every} fragments in each step, from the first on, so it cannot have "
            f"{given}. Leave that out."
        )


def _check_state(state: AverageState, strategy: Strategy, stripes: int | None) -> None:
    """Refuses a state that was made for other settings, where it would decide in their place."""

    def settings(is_robust: bool, stripes: int | None) -> str:
        rounds = f"overlap=True with every={stripes}" if stripes else "overlap=False"
        return f"{rounds} and {'a' if is_robust else 'no'} robust strategy"

    made_for = settings(state.spoiled is not None, None if state.stripes is None else len(state.stripes.data))
    if made_for != (own := settings(strategy.trim is not None, stripes)):
        raise ValueError(
            f"average_parameters has {own}, but its state was made for {made_for}. "
            "Make a new state from the model, as in trainer.init(earlier_trainer.params(state))."
        )


def _timetable(strategy: Strategy, every: Any, start: Any) -> _Timetable | None:
    """What the trainer needs to tell ahead which clients a round will leave out, if it leaves out any."""
    if not isinstance(draw := strategy.weight, Draw):
        return None
    are_known = all(isinstance(x, int | float) for x in (draw.fraction, draw.seed, every, start))
    return (
        _Timetable(dataclasses.replace(draw, by_data=None), every, start) if are_known and draw.fraction < 1 else None
    )


def _blocking(
    rounds: Rounds, every: Any, start: Any, updates: ArrayTree, state: AverageState, params: ArrayTree, extra: Any
) -> tuple[ArrayTree, AverageState]:
    """Runs the rounds that are due. The fragments' are spread evenly over the period, and the variables go first."""
    model, variables, states, count = state.global_params, state.variables, [], len(state.fragments)

    def with_round(fragment: Any, before: RoundValues, variables: ArrayTree) -> tuple[RoundValues, ArrayTree]:
        weight = rounds.weight(before.fragment, state.calls, extra)
        return rounds.run(fragment, params, before, weight), rounds.mean_of_variables(variables, weight)

    for index, (fragment, own) in enumerate(zip(divide_into_fragments(model, count), state.fragments, strict=True)):
        is_due = (state.calls <= start) | ((state.calls - start) % every == index * every // count)
        before = RoundValues(updates, model, own.after_a_call(extra)), None if index else variables
        run = functools.partial(with_round, fragment, *before)
        (updates, model, own), averaged = once_every(every, is_due, run, functools.partial(_same, before))
        variables = variables if index else averaged
        states.append(own)
    return updates, state._replace(global_params=model, fragments=tuple(states), variables=variables)


def _same(values: Any) -> Any:
    return values


def _overlapped(
    rounds: Rounds, earlier: ArrayTree, state: AverageState, params: ArrayTree, extra: Any
) -> tuple[ArrayTree, AverageState]:
    """The round of this call's stripe, on `params + earlier`. It reads nothing that this step computes.

    Returns what is to be added to the step's own updates. The variables are averaged once in a period, and do wait.
    """
    assert state.stripes is not None
    count = len(state.stripes.data)
    index = (state.calls - 1) % count
    stripe, own = Stripe.of(state.global_params, index, count), row(state.stripes, index)
    weight = rounds.weight(own, state.calls, extra)
    context = step_context()
    with sending_early(deadline_after(context.given) if context else None):
        corrections, model, own = rounds.run(stripe, params, RoundValues(earlier, state.global_params, own), weight)
    stripes = jax.tree.map(lambda stack, x: stack.at[index].set(x), state.stripes, own).after_a_call(extra)
    variables = state.variables
    if variables is not None:
        averaged = functools.partial(rounds.mean_of_variables, variables, weight)
        variables = once_every(count, state.calls % count == 0, averaged, functools.partial(_same, variables))
    return corrections, state._replace(global_params=model, stripes=stripes, variables=variables)


def _with_nan(updates: ArrayTree, spoiled: ArrayTree) -> ArrayTree:
    if spoiled is None:
        return updates
    return jax.tree.map(lambda u, flag: jnp.where(flag, jnp.nan, u) if is_inexact(u) else u, updates, spoiled)


def _holding_back_nan(updates: ArrayTree, state: AverageState, params: ArrayTree) -> tuple[ArrayTree, AverageState]:
    """Keeps the parameters finite, since no later update could take a NaN back to the global model.

    A value that would not be finite stays as it is, and counts as NaN in its next round.
    """
    spoiled = jax.tree.map(lambda p, u: ~jnp.isfinite((p + u).astype(jnp.result_type(p))), params, updates)
    updates = jax.tree.map(lambda u, flag: jnp.where(flag, jnp.zeros_like(u), u), updates, spoiled)
    return updates, state._replace(spoiled=spoiled)
