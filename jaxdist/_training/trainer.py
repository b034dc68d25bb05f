"""`distribute` and the `Trainer` that it returns."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from jaxdist._checks import check_choice, check_count, check_instance
from jaxdist._pipeline.staged import StagedLoss
from jaxdist._plans.batches import batch_size
from jaxdist._plans.plan import Plan, data_parallel
from jaxdist._training.inputs import prepare
from jaxdist._training.programs import Programs, one_model
from jaxdist._training.start import first_state
from jaxdist._training.state import TrainState
from jaxdist._training.step import Metrics, Recipe
from jaxdist._trees import PyTree

if TYPE_CHECKING:
    from jaxdist._inspect.report import Report


@dataclasses.dataclass(frozen=True)
class Trainer(Recipe):
    """A loss, a chain and a plan, as pure functions of a `TrainState`. Make one with `distribute`."""

    def init(
        self,
        params: PyTree | Callable[[], PyTree],
        *,
        key: jax.Array | None = None,
        variables: PyTree = None,
        frozen: PyTree = None,
        batch: PyTree = None,
        tx_args: Mapping[str, Any] | None = None,
    ) -> TrainState:
        """The first state. The caller's arrays stay valid.

        Args:
            params: A pytree, or a function of no arguments that builds one, which is then born sharded. From
                `ShapeDtypeStruct`s comes a state of shapes, which serves `lower` and `report`.
            key: The root of the keys that the loss gets; `jax.random.key(0)` by default.
            variables: What the model updates itself, such as batch statistics. Given like `params`.
            frozen: Weights that are sharded but do not train. Given like `params`.
            batch: An example; shapes will do. Without it, a placement that needs the loss is settled by the first step.
            tx_args: An example of the step's `tx_args`, likewise.
        """
        if batch is not None:
            batch_size(batch)
        call = prepare(self.plan.mesh, batch, tx_args=tx_args)
        return first_state(self._programs.layouts, call, key, params=params, variables=variables, frozen=frozen)

    def step(
        self,
        state: TrainState,
        batch: PyTree,
        *,
        context: Any = None,
        tx_args: Mapping[str, Any] | None = None,
        per_replica: Mapping[str, Any] | None = None,
    ) -> tuple[TrainState, Metrics]:
        """One optimizer step on the global batch. It donates `state`, and returns without waiting for the devices.

        Args:
            context: For the loss, not split. Numbers and arrays in it are traced; anything else is a constant.
            tx_args: Keywords for `tx.update` that all replicas share.
            per_replica: Keywords for `tx.update` with one entry per replica, such as `compute_time`.

        Returns:
            The next state, and the metrics: `"loss"`, `"weight"` and the loss's own. Under loss scaling also
            `"skipped"` and the new `"loss_scale"`.
        """
        batch_size(batch)
        return self._programs.step(state, prepare(self.plan.mesh, batch, context, tx_args, per_replica))

    def evaluate(self, state: TrainState, batch: PyTree, *, context: Any = None) -> Metrics:
        """The metrics of `eval_fn` for the one model that `params` and `variables` give."""
        batch_size(batch)
        return self._programs.evaluate(state, prepare(self.plan.mesh, batch, context))

    def params(self, state: TrainState) -> PyTree:
        """A copy of the parameters, shaped as `init` got them and still sharded. Where replicas differ, their mean."""
        return one_model(state, "params")

    def variables(self, state: TrainState) -> PyTree:
        """A copy of the variables. Where replicas differ, their mean; of integers and keys, the first replica's."""
        return one_model(state, "variables")

    def lower(self, state: TrainState, batch: PyTree, **keywords: Any) -> jax.stages.Lowered:
        """The step, lowered but not run. It takes the keywords of `step`, and shapes will do."""
        return self._programs.lower(state, prepare(self.plan.mesh, batch, **keywords))

    def report(self, state: TrainState, batch: PyTree, **keywords: Any) -> "Report":
        """The step's memory and traffic, read from its compiled program. Its arguments are those of `lower`."""
        from jaxdist._inspect.report import report

        return report(self, state, batch, **keywords)

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self)


def distribute(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    plan: Plan | None = None,
    *,
    eval_fn: Callable[..., Any] | None = None,
    accumulate: int = 1,
    precision: str | None = None,
) -> Trainer:
    """A trainer that runs your one-device loss on all the devices of a plan.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss, one loss per example, or a `Loss`. It also gets
            whichever of `key`, `variables`, `frozen` and `context` it declares by name.
        tx: An optax chain. With several replicas, it must say how they agree, as `all_reduce` does.
        plan: Where the arrays live; `data_parallel()` by default.
        eval_fn: The loss in evaluation mode; `loss_fn` by default.
        accumulate: Cuts each batch into this many microbatches, which run one after another in the step.
        precision: `"bfloat16"` or `"float16"` for matrix products and convolutions. Float16 brings loss scaling.

    Example:
        >>> trainer = jd.distribute(lambda w, x: (w * x).mean(), optax.chain(jd.all_reduce(), optax.sgd(1.0)))
        >>> state, metrics = trainer.step(trainer.init(0.0), jnp.arange(8.0))
        >>> float(trainer.params(state))
        -3.5
    """
    eval_fn = loss_fn if eval_fn is None else eval_fn
    for name, fn in {"loss_fn": loss_fn, "eval_fn": eval_fn}.items():
        if not callable(fn):
            raise TypeError(f"{name}={fn!r} must be a function of (params, batch).")
    tx = tx.gradient_transformation() if isinstance(tx, optax.MultiSteps) else tx
    check_instance("tx", tx, optax.GradientTransformation, "optax.chain(jaxdist.all_reduce(), optax.adamw(1e-3))")
    check_count("accumulate", accumulate)
    if precision in (jnp.bfloat16, jnp.float16):
        precision = jnp.dtype(precision).name
    check_choice("precision", precision, (None, "bfloat16", "float16"))
    plan = data_parallel() if plan is None else plan
    check_instance("plan", plan, Plan, "jaxdist.fully_sharded()")
    if plan.mesh.shape["stage"] > 1 and not isinstance(loss_fn, StagedLoss):
        raise ValueError(
            f"The plan has stage={plan.mesh.shape['stage']}, but loss_fn does not say where its layers are. Write:\n"
            "    loss_fn = jaxdist.staged_loss(\n"
            "        lambda params, batch: ...,               # the embedding: gives the activations\n"
            "        lambda layer_params, activations: ...,   # one of params['blocks']: gives the next ones\n"
            "        lambda params, activations, batch: ...,  # the head: gives the loss\n"
            "    )"
        )
    return Trainer(loss_fn, tx, plan, eval_fn, accumulate, precision)
