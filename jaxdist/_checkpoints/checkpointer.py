"""`Checkpointer`."""

import dataclasses
import os
import warnings
from typing import Any, Self

import jax

from jaxdist._checkpoints import arrays, replicas
from jaxdist._checkpoints.describe import describe, nest, replica_count
from jaxdist._checkpoints.manifest import FORMAT, Manifest, as_json
from jaxdist._checks import check_count
from jaxdist._runtime import require_joined
from jaxdist._training.state import TrainState
from jaxdist._trees import PyTree, cast_like, shapes_of


class Checkpointer:
    """Saves training states in the background, and opens them again under any plan.

    In a job, every process makes the same calls on a directory that all of them see.

    Args:
        directory: Holds one folder per step. It is made at the first save.
        keep: How many of the latest steps stay on disk. None keeps all.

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def save(self, state: TrainState, *, metadata: Any = None) -> None:
        """Starts to write `state` as step `state.step`. Once this returns, the state may be donated.

        Steps must rise, except that saving the latest checkpoint again does nothing.

        Args:
            state: From `trainer.init` or `trainer.step`.
            metadata: Up to 1 MB of JSON data, such as the position in the data set. That of process 0 is stored.
        """
        require_joined()
        count, metadata = replica_count(state), as_json(metadata)
        leaves, stored = arrays.prepare(describe(state, state.per_replica), jax.tree.leaves(state))
        manifest = Manifest(int(state.step), count, leaves, metadata)
        latest = self.latest_step()
        if latest is None or manifest.step > latest:
            self._store.write(manifest.step, manifest.to_json(), stored)
        elif manifest.step < latest or not self._is_saved(manifest):
            raise ValueError(
                f"Step {manifest.step} cannot be saved, because {self._store.directory} already holds "
                f"{'a different' if latest == manifest.step else 'the later'} step {latest}. Resume from it with "
                f"restore(), use another directory, or remove the folders from step {manifest.step} on."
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
            The `metadata` that `save` was given, as JSON gives it back.
        """
        return self._manifest(step).metadata

    def restore(self, like: TrainState, *, step: int | None = None) -> TrainState:
        """The state of `step`, by default the latest, bit for bit.

        If `like` has another number of replicas, what differed between the saved ones is merged, with a warning.

        Args:
            like: A state from `trainer.init` under the plan that is wanted now. Its values are not used.
            step: One of `steps()`.

        Returns:
            The saved state, placed as `like` is.
        """
        count, manifest = replica_count(like), self._manifest(step)
        targets = replicas.targets_for(like, manifest)
        restored = cast_like(replicas.load(self._store, manifest, targets, count), shapes_of(jax.tree.leaves(like)))
        if notice := replicas.notice(manifest, targets, count):
            warnings.warn(notice, stacklevel=2)
        per_replica = frozenset(manifest.leaves[index].name for index, target in targets.items() if target.per_replica)
        return dataclasses.replace(jax.tree.unflatten(jax.tree.structure(like), restored), per_replica=per_replica)

    def restore_params(self, like: PyTree = None, *, step: int | None = None) -> PyTree:
        """The parameters alone, without a trainer. Where replicas differ, their mean, as in `trainer.params`.

        Args:
            like: The model's parameters or their shapes, whose containers and shardings the result gets.
                Without it, the result is dicts and lists of arrays on one device.
            step: One of `steps()`; by default the latest.

        Returns:
            One model's parameters.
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

    def _restore_field(self, field: str, like: PyTree, step: int | None) -> PyTree:
        manifest = self._manifest(step)
        if like is None:
            wanted = {index: None for index, leaf in enumerate(manifest.leaves) if leaf.path[0] == field}
        else:
            wanted = dict(zip(manifest.match(describe({field: like}), field), jax.tree.leaves(like), strict=True))
        targets = {
            index: replicas.Target(arrays.sharding_of(x), per_replica=False, merged=manifest.leaves[index].per_replica)
            for index, x in wanted.items()
        }
        restored = replicas.load(self._store, manifest, targets, 1)
        if like is None:
            return nest([manifest.leaves[index] for index in wanted], restored)
        return jax.tree.unflatten(jax.tree.structure(like), restored)

    def _is_saved(self, manifest: Manifest) -> bool:
        saved = self._manifest(manifest.step)
        return saved.leaves == manifest.leaves and (jax.process_index() != 0 or saved.metadata == manifest.metadata)

    def _manifest(self, step: int | None) -> Manifest:
        steps, directory = self.steps(), self._store.directory
        if not steps:
            raise FileNotFoundError(f"{directory} holds no checkpoint. Restore only if latest_step() is not None.")
        if step is not None and step not in steps:
            raise FileNotFoundError(f"{directory} holds no step {step!r}. Choose from: {steps}.")
        step = steps[-1] if step is None else int(step)
        with self._store.reading(step):
            data = self._store.read_manifest(step)
            if data["format"] <= FORMAT:
                return Manifest.from_json(data, step)
        raise ValueError(
            f"The checkpoint of step {step} in {directory} has format {data['format']}, but this release reads "
            f"formats up to {FORMAT}. Upgrade jaxdist."
        )
