"""`Checkpointer`, which saves training states and opens them again."""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any, Self, overload

import jax
from jax.sharding import Mesh

from jaxdist._checkpoints import states
from jaxdist._checkpoints.manifest import FORMAT, StateManifest, StepManifest, as_json, from_json
from jaxdist._common.checks import check_count, check_instance, warn
from jaxdist._common.signatures import hide_statics, show_statics
from jaxdist._common.trees import PyTree
from jaxdist._plans.batches import shards_by_process
from jaxdist._runtime import ending
from jaxdist._runtime.exchange import DamagedError, from_each, from_first
from jaxdist._runtime.start import require_coordinator
from jaxdist._runtime.stopping import catch_sigterm_if_unhandled
from jaxdist._training.donation import require_not_donated
from jaxdist._training.state import TrainState


class Checkpointer:
    """Saves training states in the background, and opens them again under any plan.

    In a job, every process makes the same calls on a directory that all of them see. One job at a time may write to
    it: from its first `save` or `resume` to the end of its `with` block, another that tries is refused.

    Args:
        directory: Holds one folder per step. It is made at the first save.
        keep: How many of the latest steps stay on disk. None keeps all. If training has turned NaN, the last
            finite step stays too.

    Example:
        >>> trainer = jd.distribute(lambda w, x: (w * x).mean(), optax.chain(jd.all_reduce(), optax.sgd(1.0)))
        >>> state, _ = trainer.step(trainer.init(jnp.zeros(())), jnp.ones(8))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory, jd.Checkpointer(directory) as checkpointer:
        ...     checkpointer.save(state, metadata={"epoch": 0})
        ...     checkpointer.latest_step(), checkpointer.metadata(), float(checkpointer.restore_params())
        (1, {'epoch': 0}, -1.0)
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int | None = 3) -> None:
        from jaxdist._checkpoints.store import Store  # Orbax takes a second to import.

        if keep is not None:
            check_count("keep", keep)
        self._store = Store(directory, keep)
        self._is_in_a_with_block = False
        catch_sigterm_if_unhandled()
        ending.sigterm.open_checkpointers.add(self)

    def __enter__(self) -> Self:
        self._is_in_a_with_block = True
        ending.sigterm.open_checkpointers.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_in_a_with_block = False
        ending.sigterm.open_checkpointers.discard(self)
        try:
            self.wait()
        finally:
            self._store.release()

    def save(
        self,
        state: TrainState | Mapping[str, TrainState],
        *,
        metadata: Any = None,
        local_metadata: Any = None,
        frozen: bool = True,
        step: int | None = None,
    ) -> None:
        """Starts to write `state` as step `state.step`. Once this returns, the state may be donated.

        Steps must rise, except that saving the latest checkpoint again does nothing.

        Args:
            state: From `trainer.init` or `trainer.step`. A dict of states is saved as one step, whole or not at all.
            metadata: Up to 1 MB of numbers, text, bytes and small arrays in lists, tuples and dicts, such as the
                position in the data set. That of process 0 is stored.
            local_metadata: Likewise, but each process's own is stored, such as the state of its data loader.
            frozen: With False, only checksums of the frozen weights are stored, and `restore` takes them from `like`.
            step: The number to save it under; by default `state.step`, or the largest of a dict's. Each state keeps
                its own count.
        """
        require_coordinator("Saving")
        named, metadata = states.by_name(state), as_json(metadata)
        require_not_donated(state)
        check_instance("frozen", frozen, bool, "False")
        if step is not None:
            check_count("step", step, least=0)
        step = max(int(state.step) for state in named.values()) if step is None else int(step)
        manifests, stored = states.prepare(named, step, frozen=frozen)
        own_data = _gather_local_metadata(local_metadata)
        shards = None if own_data is None else _data_shards(next(iter(named.values())))
        contents = StepManifest(step, manifests, metadata, own_data, shards, all(map(states.is_finite, named.values())))
        from_each(self.wait)
        self._store.claim()
        latest = from_first(self.latest_step)
        if latest is None or step > latest:
            self._store.write(step, contents.to_json(), stored)
            ending.sigterm.saved_step, ending.sigterm.has_unsaved_steps = step, False
            if not (self._is_in_a_with_block or ending.SAVES_OUTLIVE_THE_SCRIPT):
                ending.finish_saves()
        elif step < latest or not from_first(lambda: self._is_saved(contents)):
            several = "" if None in named else " Several states count by their largest step, unless you give step=."
            raise ValueError(
                f"Step {step} cannot be saved, because {self._store.directory} already holds "
                f"{'a different' if latest == step else 'the later'} step {latest}. Resume from it with "
                f"resume(), use another directory, or remove the folders from step {step} on.{several}"
            )

    def wait(self) -> None:
        """Returns when the last save is on disk, or raises `OSError` if it failed. Every other method calls it."""
        self._store.wait()

    def steps(self) -> list[int]:
        """The steps that have been written completely, oldest first."""
        self.wait()
        return self._store.steps()

    def latest_step(self) -> int | None:
        """The last of `steps()`, or None if there is none."""
        return max(self.steps(), default=None)

    def metadata(self, *, step: int | None = None) -> Any:
        """What was saved beside a state.

        Args:
            step: One of `steps()`; by default the latest.

        Returns:
            The `metadata` that `save` was given.
        """
        return from_json(self._manifest(step).metadata)

    def local_metadata(self, *, step: int | None = None) -> Any:
        """What this process saved beside a state.

        Args:
            step: One of `steps()`; by default the latest.

        Returns:
            The `local_metadata` that the process of this index gave to `save`.

        Raises:
            ValueError: If it was saved by another number of processes.
        """
        return from_json(_own_local_metadata(self._manifest(step)))

    @overload
    def restore(self, like: TrainState, *, step: int | None = None) -> TrainState: ...
    @overload
    def restore(self, like: Mapping[str, TrainState], *, step: int | None = None) -> dict[str, TrainState]: ...
    def restore(self, like: Any, *, step: int | None = None) -> Any:
        """The state of `step`, by default the latest, bit for bit.

        If `like` has another number of replicas, what differed between the saved ones is merged, with a warning.

        Args:
            like: A state from `trainer.init` under the plan that is wanted now. Its values are not used, except for
                frozen weights that were left out. If a dict of states was saved, a dict with some or all of its keys.
            step: One of `steps()`.

        Returns:
            The saved state, placed as `like` is.
        """
        return self._restore(self._manifest(step), like)

    @overload
    def resume(self, like: TrainState) -> TrainState: ...
    @overload
    def resume(self, like: Mapping[str, TrainState]) -> dict[str, TrainState]: ...
    def resume(self, like: Any) -> Any:
        """The newest intact checkpoint, or `like` if none was ever saved. Every process of the job must call it.

        A damaged step is renamed to `STEP.damaged`, with a warning, so `metadata()` is that of the returned state.

        Args:
            like: As for `restore`: the state with which a fresh run starts.

        Returns:
            The state from which to go on.

        Raises:
            ValueError: If all steps are damaged. They are then left as they are.
            OSError: If the store fails. That is no damage, so nothing is renamed.
        """
        require_coordinator("Resuming")
        states.by_name(like)
        from_each(self.wait)
        if not any(from_each(self._store.is_there)):
            return like
        self._store.claim()
        steps, lost = from_first(lambda: (self._store.steps(), self._store.lost_steps()))
        damage = {step: f"The checkpoint of step {step} is incomplete." for step in lost}
        for step in reversed(steps):
            try:
                restored = self._restore_with_retry(step, like)
            except DamagedError as error:
                damage[step] = str(error).partition(" Use resume()")[0]
                continue
            # Only now: if reading fails for a passing reason, every step keeps its name.
            moved = {newer: self._store.set_aside(newer) for newer in sorted(damage) if newer > step}
            for newer, path in moved.items():
                warn(f"{damage[newer]} It has been moved to {path}, and the run goes on from step {step}.")
            return restored
        if damage:
            raise DamagedError(
                f"Every checkpoint in {self._store.directory} is damaged (steps {sorted(damage)}). "
                f"{damage[max(damage)]} Bring back a copy of one, or move them away to start afresh."
            )
        return like

    def restore_params(self, like: PyTree = None, *, step: int | None = None) -> PyTree:
        """The parameters alone, without a trainer. Where replicas differ, one model, as in `trainer.params`.

        Args:
            like: The model's parameters or their shapes, whose containers and shardings the result gets.
                Without it, the result is dicts and lists of arrays on one device.
            step: One of `steps()`; by default the latest.

        Returns:
            One model's parameters. If a dict of states was saved, a dict of models; `like` is then a dict with
            some or all of its keys.
        """
        return self._restore_field("params", like, step)

    def restore_variables(self, like: PyTree = None, *, step: int | None = None) -> PyTree:
        """The `variables` alone, such as batch statistics.

        Args:
            like, step: As for `restore_params`.

        Returns:
            One model's variables.
        """
        return self._restore_field("variables", like, step)

    def _restore_with_retry(self, step: int, like: Any) -> Any:
        """Restores a step, and reports damage only if it shows twice. NFS may say once that a file is missing."""

        def restore() -> Any:
            from_each(functools.partial(self._check_manifest, step))
            return self._restore(self._read(step), like)

        with contextlib.suppress(DamagedError):
            return restore()
        return restore()

    def _restore(self, contents: StepManifest, like: Any) -> Any:
        named, restored = states.by_name(like), {}
        for name, manifest in contents.select(named).items():
            restored[name], notice = states.restore(self._store, manifest, named[name])
            if notice:
                warn(notice if name is None else f"{name}: {notice}")
        if len(named) == len(contents.states) and (
            notice := _changed_shards_warning(contents, next(iter(named.values())))
        ):
            warn(notice)
        return restored[None] if None in named else {name: restored[name] for name in like}

    def _restore_field(self, field: str, like: PyTree, step: int | None) -> PyTree:
        def restored(manifest: StateManifest, like: PyTree) -> PyTree:
            return show_statics(states.restore_field(self._store, manifest, field, hide_statics(like)))

        contents = self._manifest(step)
        if contents.states[0].name is None:
            return restored(contents.states[0], like)
        likes = dict.fromkeys(manifest.name for manifest in contents.states) if like is None else like
        manifests = contents.select(likes if isinstance(likes, Mapping) else [None])
        return {name: restored(manifests[name], likes[name]) for name in manifests}

    def _is_saved(self, contents: StepManifest) -> bool:
        """Whether the step on disk has the same arrays and metadata as `contents`."""
        saved = self._manifest(contents.step)
        before, now = ({state.name: state.leaves for state in each.states} for each in (saved, contents))
        return before == now and (saved.metadata, saved.local_metadata) == (contents.metadata, contents.local_metadata)

    def _manifest(self, step: int | None) -> StepManifest:
        steps, directory = self.steps(), self._store.directory
        if not steps:
            raise FileNotFoundError(f"{directory} holds no checkpoint. Use resume() if there may be none.")
        if step is not None and step not in steps:
            raise FileNotFoundError(f"{directory} holds no step {step!r}. Choose from: {steps}.")
        return self._read(steps[-1] if step is None else int(step))

    def _check_manifest(self, step: int) -> None:
        self._read(step)

    def _read(self, step: int) -> StepManifest:
        with self._store.reading(step):
            data = self._store.read_manifest(step)
            if data["format"] <= FORMAT:
                return StepManifest.from_json(data, step)
        raise ValueError(
            f"The checkpoint of step {step} in {self._store.directory} has format {data['format']}, but this release "
            f"reads formats up to {FORMAT}. Upgrade jaxdist."
        )


def _gather_local_metadata(data: Any) -> list[Any] | None:
    """Every process's data, or None if none has any. All must call it, since only some of them may have data."""
    everyones = from_each(lambda: as_json(data, "local_metadata"))
    return None if all(own is None for own in everyones) else everyones


def _own_local_metadata(contents: StepManifest) -> Any:
    """The `local_metadata` that the process of this index saved."""
    if contents.local_metadata is None:
        return None
    saved, running = len(contents.local_metadata), jax.process_count()
    if saved != running:
        raise ValueError(
            f"The local_metadata of step {contents.step} was saved by {saved} process(es), but this job has {running}, "
            f"so none of it is this process's own. Resume with {saved}, or keep what must outlast a change in their "
            "number in `metadata`."
        )
    return contents.local_metadata[jax.process_index()]


def _data_shards(state: TrainState) -> list[int] | None:
    """By process, the index of `plan.data_shard()` under the plan of `state`, if that gives each process one."""
    mesh = getattr(getattr(state.step, "sharding", None), "mesh", None)
    if not isinstance(mesh, Mesh) or not mesh.is_multi_process:
        return None
    try:
        held = shards_by_process(mesh)
    except ValueError:
        return None
    distinct = sorted(set(held.values()))
    return [distinct.index(own) for own in held.values()]


def _changed_shards_warning(contents: StepManifest, like: TrainState) -> str | None:
    """The warning for processes whose saved position is in another data shard than they now read, if any."""
    saved, now = contents.data_shards, _data_shards(like)
    if contents.local_metadata is None or saved is None or now is None or len(saved) != len(now) or saved == now:
        return None
    return (
        f"The local_metadata of step {contents.step} was saved by processes that read the data shards {saved}, but "
        f"they now read {now}. A position in it would skip or repeat examples; use the plan that was used then."
    )
