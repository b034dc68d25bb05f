"""`distribute` and the `Trainer` that it returns."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdist._analysis.precision import PRECISIONS
from jaxdist._common.checks import check_choice, check_count, check_instance, check_memory_limit
from jaxdist._common.compiler import checked_options, require_known_options
from jaxdist._common.loss import LossFn, PerExample
from jaxdist._common.signatures import hide_statics, show_statics
from jaxdist._common.trees import PyTree
from jaxdist._execution.runner import Totals, metrics_of_a_pass
from jaxdist._passes.optional import OPTIONAL_PASSES
from jaxdist._plans.batches import spec_of_results
from jaxdist._plans.plan import Plan, data_parallel
from jaxdist._report.rates import rates_for
from jaxdist._report.report import Report
from jaxdist._runtime.progress import note_call
from jaxdist._training.donation import require_not_donated
from jaxdist._training.feed import FedBatch, feed, own_rows_of
from jaxdist._training.fitted import Step
from jaxdist._training.inputs import CheckedCall, RepeatedCalls, SameBatchCheck, TrainerSettings, checked_call
from jaxdist._training.layout import first_state
from jaxdist._training.prediction import Predictions
from jaxdist._training.programs import (
    Programs,
    compile_and_report,
    report_on,
    warn_of_bfloat16,
    warn_of_float8,
    with_sharding,
)
from jaxdist._training.state import TrainState, one_model_on_host
from jaxdist._training.step import Metrics


@dataclasses.dataclass(frozen=True)
class Trainer(TrainerSettings):
    """A loss, an optax chain and a plan, as pure functions of a `TrainState`. Make one with `distribute`."""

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
        """Builds the initial state. The caller's arrays stay valid.

        Args:
            params: A pytree, `Pretrained` weights, or a function of no arguments that builds a pytree, whose arrays
                are then created already sharded. `ShapeDtypeStruct`s give a state of shapes, for `lower` and `report`.
            key: The root of the keys that the loss gets; `jax.random.key(0)` by default.
            variables: What the model updates itself, such as batch statistics. Given like `params`.
            frozen: Weights that are sharded but do not train. Given like `params`.
            batch: An example batch; shapes will do. Without it, any sharding that depends on the loss is decided in
                the first step.
            tx_args: An example of the step's `tx_args`; shapes will do.

        Returns:
            The state at step 0, sharded as the plan says.
        """
        inputs = checked_call(self, batch, tx_args=tx_args).inputs
        inputs = inputs._replace(batch=None) if batch is None else inputs
        return first_state(self, self._programs.layouts, inputs, key, params=params, variables=variables, frozen=frozen)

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
            state: What `init` or the last step returned.
            batch: A pytree of arrays with one row per example, the same in every process, or what `feed` yields. Its
                arrays may differ in length, and it may be None. It may be changed as soon as the call returns.
            context: Passed to the loss, the same for all microbatches. Numbers and arrays in it are traced; anything
                else is a constant.
            tx_args: Keywords for `tx.update` that all replicas share.
            per_replica: Keywords for `tx.update` with one entry per replica, such as `compute_time`.

        Returns:
            The next state, and the metrics: `"loss"`, `"weight"`, the loss's own, and those that the chain offers,
            such as `"skipped"` and the new `"loss_scale"` under loss scaling.
        """
        state, metrics = self._programs.step(state, self._call("step", batch, context, tx_args, per_replica))
        return state, _unwrapped(metrics, batch)

    def evaluate(self, state: TrainState, batch: PyTree, *, context: Any = None) -> Metrics:
        """Runs `eval_fn` on the one model that `params` and `variables` give. The state stays valid.

        Args:
            state, context: As for `step`.
            batch: One batch, as for `step`, or a whole `feed`.

        Returns:
            The metrics of all those examples: `"loss"`, `"weight"` and the loss's own.
        """

        require_not_donated(state)

        def of_one(batch: PyTree) -> tuple[Metrics, Totals]:
            return self._programs.evaluate(state, self._call("evaluate", batch, context))

        is_list_of_fed = isinstance(batch, list) and any(isinstance(item, FedBatch) for item in batch)
        if isinstance(batch, Iterator) or is_list_of_fed:
            return _unwrapped(metrics_of_a_pass(_with_own_rows(of_one(item)[1], item) for item in batch), None)
        return _unwrapped(of_one(batch)[0], batch)

    def predict(
        self,
        fn: Callable[..., PyTree],
        state: TrainState,
        batch: PyTree,
        *,
        context: Any = None,
        plan: Plan | None = None,
    ) -> PyTree:
        """Runs a function of the one model that `params` gives, on the plan's devices, in the trainer's precision.

        Args:
            fn: `fn(params, batch)` returns a pytree with one row per example. It may declare the loss's keywords, and
                what it does to `variables` is dropped. Each new function is compiled. Under stages it is pipelined if
                it passes through the layers once, and otherwise runs as under `fsdp`. Weights that a loop reads in
                every iteration, as in generation, are gathered once before it if they fit the memory limit.
            state, batch, context: As for `step`. The batch may have any size. If it is None or its arrays differ in
                length, `fn` may return any arrays.
            plan: Another plan on the same devices to run under. A copy of the weights moves there for the call.

        Returns:
            What `fn` gives, without padding and in the batch's order. For a batch from `feed`, each process gets the
            rows that it gave, as NumPy arrays. Otherwise they are JAX arrays with all rows, which every process can
            read unless the batch was already sharded over the processes.

        Example:
            >>> trainer = jd.distribute(lambda w, x: w * x, optax.chain(jd.all_reduce(), optax.sgd(1.0)))
            >>> trainer.predict(lambda w, x: w * x, trainer.init(2.0), jnp.arange(3.0)).tolist()
            [0.0, 2.0, 4.0]
        """
        if isinstance(batch, FedBatch) and plan not in (None, self.plan):
            raise ValueError(f"A batch from feed is sharded for {self.plan}, not plan={plan}. Pass the global batch.")
        require_not_donated(state)
        call = self._call("predict", batch, context)
        predictions, state = self._predictions.prepared(fn, state, plan, call)
        results = predictions.run(fn, state, call, _spec_of_results(predictions.plan, batch))
        return own_rows_of(results, batch) if isinstance(batch, FedBatch) else results

    def feed(self, batches: Iterable[PyTree]) -> Iterator[FedBatch]:
        """Joins each process's own batches into global ones, and sends them to the devices.

        Processes may have different numbers of rows and of batches, even none. Short or missing rows are masked, and
        all stop together when the last has run out. If a loader fails, all raise. Nothing is read ahead, so an
        iterator's position is that of the batches yielded.

        Args:
            batches: Any iterable, such as a Grain data set, a PyTorch `DataLoader` or a list. Each process gives the
                part of the data that `plan.data_shard()` names.

        Returns:
            An iterator over one pass. Its batches are for `step`, `evaluate` and `predict`, and the `len` of each is
            its number of examples.

        Example:
            >>> trainer = jd.distribute(lambda w, x: w * x, optax.chain(jd.all_reduce(), optax.sgd(1.0)))
            >>> loader = [jnp.arange(8.0), jnp.arange(8.0, 11.0)]
            >>> float(trainer.evaluate(trainer.init(1.0), trainer.feed(loader))["loss"])
            5.0
        """
        return feed(self.plan, batches)

    def params(self, state: TrainState, *, host: bool = False) -> PyTree:
        """The trained parameters, as one model.

        Args:
            state: What `init` or a step returned.
            host: Gives whole NumPy arrays, on every process. They are gathered leaf by leaf, so no device holds the
                whole model. In a job, every process must make the call.

        Returns:
            A copy that outlives the next step, shaped as `init` got them, and still sharded unless `host` is set.
            Where replicas differ, their mean, or under a robust strategy their median.
        """
        return self._one_model(state, "params", host)

    def variables(self, state: TrainState, *, host: bool = False) -> PyTree:
        """The variables that go with `params`.

        Args:
            state, host: As for `params`. Random keys stay JAX arrays, since NumPy has no type for them.

        Returns:
            A copy. Where replicas differ, their mean or median; of integers and keys, the first replica's.
        """
        return self._one_model(state, "variables", host)

    def lower(
        self,
        state: TrainState,
        batch: PyTree,
        *,
        fn: Callable[..., PyTree] | None = None,
        plan: Plan | None = None,
        **keywords: Any,
    ) -> jax.stages.Lowered:
        """Lowers the step without running it. Under a memory limit, it compiles to find the step that fits.

        Args:
            state, batch, keywords: As for `step`. Shapes will do.
            fn, plan: With these, it is that call of `predict` in place of the step, without any move of the weights.

        Returns:
            JAX's own `Lowered`, with `as_text()` and `compile()`.
        """
        if fn is not None or plan is not None:
            return self._prediction(fn, state, batch, plan, **keywords).lower()
        return self._programs.step_for(state, checked_call(self, batch, **keywords)).lower()

    def report(
        self,
        state: TrainState,
        batch: PyTree,
        *,
        fn: Callable[..., PyTree] | None = None,
        plan: Plan | None = None,
        rates: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> Report:
        """Compiles the step without running it, and reads what it costs.

        Args:
            state, batch, keywords: As for `step`. Shapes will do.
            fn, plan: With these, it is that call of `predict` in place of the step, without any move of the weights.
            rates: The rates at which to estimate the time, as `jaxdist check` prints them: any of `flops`,
                `memory_bandwidth`, `bandwidth`, `network_bandwidth` and `latency`. They mean what they do for
                `auto_plan`. The default is what is usual for the kind of device.

        Returns:
            Each device's memory and traffic, and an estimate of the time. Print it, or show it in a notebook.
        """
        all_rates = rates_for(list(self.plan.mesh.devices.flat), rates)
        if fn is not None or plan is not None:
            return report_on(self._prediction(fn, state, batch, plan, **keywords), plan or self.plan, None, all_rates)
        call = checked_call(self, batch, **keywords)
        _, report = compile_and_report(self._programs, state, call, all_rates)
        return report

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self)

    @functools.cached_property
    def _predictions(self) -> Predictions:
        return Predictions(self._programs)

    def _prediction(self, fn: Any, state: TrainState, batch: PyTree, plan: Plan | None, context: Any = None) -> Step:
        if fn is None:
            raise ValueError(f"plan={plan} is for predict, so it needs fn too. For a step, make a trainer with it.")
        call = checked_call(self, batch, context)
        predictions, shapes = self._predictions.prepared(
            fn, jax.tree.map(with_sharding, hide_statics(state)), plan, call
        )
        return predictions.step_for(fn, shapes, call, _spec_of_results(predictions.plan, batch))

    @functools.cached_property
    def _same_batch_checks(self) -> dict[str, SameBatchCheck]:
        return {method: SameBatchCheck(self.plan.mesh, method) for method in ("step", "evaluate", "predict")}

    def _one_model(self, state: TrainState, field: str, host: bool) -> PyTree:
        require_not_donated({field: getattr(state, field)})
        return show_statics((one_model_on_host if host else self._programs.one_model)(hide_statics(state), field))

    @functools.cached_property
    def _checked_call(self) -> RepeatedCalls:
        return RepeatedCalls(self)

    def _call(self, method: str, batch: PyTree, *others: Any) -> CheckedCall:
        """The checked inputs of `method`. The `others` are the context and the chain's keywords."""
        if isinstance(batch, Iterator):
            raise TypeError(f"trainer.{method} takes one batch, but got an iterator. Loop over it.")
        note_call(self.plan.mesh)
        if not isinstance(batch, FedBatch):
            self._same_batch_checks[method](batch)
        return self._checked_call(batch, *others)


def _spec_of_results(plan: Plan, batch: PyTree) -> jax.P:
    return spec_of_results(plan.mesh, batch.arrays if isinstance(batch, FedBatch) else batch)


def _is_per_example(node: Any) -> bool:
    return isinstance(node, PerExample)


def _with_own_rows(tree: PyTree, batch: PyTree) -> PyTree:
    """`tree`, in which each `PerExample` has only the rows that this process gave, if `batch` is from a feed."""
    if not isinstance(batch, FedBatch):
        return tree
    return jax.tree.map(lambda x: own_rows_of(x, batch) if _is_per_example(x) else x, tree, is_leaf=_is_per_example)


def _unwrapped(metrics: Metrics, batch: PyTree) -> Metrics:
    """The metrics as the user gets them, with bare rows in place of each `PerExample`."""
    if jax.tree_util.all_leaves(metrics.values()):  # as in most steps, for which this is much quicker
        return metrics
    metrics = _with_own_rows(metrics, batch)
    return jax.tree.map(lambda x: x.value if _is_per_example(x) else x, metrics, is_leaf=_is_per_example)


def distribute(
    loss_fn: LossFn,
    tx: optax.GradientTransformation,
    plan: Plan | None = None,
    *,
    eval_fn: LossFn | None = None,
    accumulate: int | None = None,
    precision: str | None = None,
    independent_microbatches: bool = False,
    fuse: bool = True,
    memory_limit: float | None = None,
    offload: bool = False,
    skip_passes: Sequence[str] = (),
    compiler_options: Mapping[str, bool | int | float | str] | None = None,
) -> Trainer:
    """A trainer that runs your one-device loss on all the devices of a plan.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the loss, one loss per example, or a `Loss`. It also gets
            whichever of `key`, `variables`, `frozen` and `context` it declares by name. Under stages, its repeated
            layers are partitioned over them.
        tx: An optax chain. With several replicas, it must say how they agree, as `all_reduce` does.
        plan: How the arrays are sharded over the devices; `data_parallel()` by default.
        eval_fn: The loss in evaluation mode; `loss_fn` by default.
        accumulate: Splits each batch into this many microbatches, which run one after another in the step. By
            default it is split only if the step would not fit `memory_limit`.
        precision: `"bfloat16"` or `"float16"` for matmuls and convolutions. Float16 brings loss scaling, and is
            the one for GPUs before Ampere, such as a T4. `"float8"` is as `"bfloat16"`, but rounds the operands of the
            layers' large matmuls to 8 bits.
        independent_microbatches: Makes each microbatch of each replica a batch of its own to the loss, and averages
            their results by weight, as in ghost batch norm or PyTorch's DDP. The results then depend on the plan.
        fuse: Avoids materializing the model's own attention scores and logits: with the library's fused kernel where
            that is proved to compute the same, and otherwise by computing them in blocks.
        memory_limit: Bytes per device. A step that needs more gathers its weights again, recomputes or accumulates, at
            the least cost that fits. By default 95% of a device's free memory, and no limit on host devices.
        offload: Keeps the optimizer's state in the host's memory, from where each step fetches it.
        skip_passes: Optional rewrites to leave out: `"fuse"`, `"split"`, `"recompute"`, `"constrain"`, `"float8"`
            or `"owners"`. They only save time or memory, so this is for when `verify` or a warning has found one at
            fault.
        compiler_options: Options for XLA, as for `jax.jit`. They apply to the step, to `evaluate` and to `predict`,
            and so to `lower`, `report` and the search under `memory_limit`. An unknown one is refused here.

    Returns:
        A `Trainer`. The loss is not traced or compiled until the trainer is used.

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
    if accumulate is not None:
        check_count("accumulate", accumulate)
    if isinstance(precision, type | jnp.dtype):
        precision = jnp.dtype(precision).name
    check_choice("precision", precision, (None, *PRECISIONS))
    check_instance("independent_microbatches", independent_microbatches, bool, "True")
    check_instance("fuse", fuse, bool, "False")
    plan = data_parallel() if plan is None else plan
    check_instance("plan", plan, Plan, "jaxdist.fully_sharded()")
    check_instance("offload", offload, bool, "True")
    check_memory_limit(memory_limit)
    skip_passes = (skip_passes,) if isinstance(skip_passes, str) else skip_passes
    check_instance("skip_passes", skip_passes, Sequence, '("fuse",)')
    for name in skip_passes:
        check_choice("skip_passes", name, OPTIONAL_PASSES)
    compiler_options = checked_options(compiler_options)
    require_known_options(compiler_options, list(plan.mesh.devices.flat))
    if precision == "bfloat16":
        warn_of_bfloat16(plan.mesh, 'precision="bfloat16" asks for')
    if precision == "float8":
        warn_of_float8(plan.mesh)
    return Trainer(
        loss_fn,
        tx,
        plan,
        eval_fn,
        accumulate or 1,
        precision,
        independent_microbatches,
        fuse,
        memory_limit or plan.memory_limit,
        offload,
        may_accumulate=accumulate is None,
        skip_passes=tuple(skip_passes),
        compiler_options=compiler_options,
    )
