"""What a step is given apart from the state: checked, and split into arrays and constants."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxdist._plans.batches import BATCH, batch_shards, batch_size
from jaxdist._training.step import Inputs
from jaxdist._trees import PyTree, dtype_of, named_leaves


class Call(NamedTuple):
    """Numbers and arrays are traced. Anything else, such as a flag, a string or a function, is a constant."""

    inputs: Inputs
    arrays: list[Any]
    signature: Any  # equal for calls that one program can serve

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        leaves, treedef = jax.tree.flatten(inputs)
        looks = tuple(_look(x) if _is_array(x) else x for x in leaves)
        return cls(inputs, [x for x in leaves if _is_array(x)], (treedef, looks))

    @property
    def has_batch(self) -> bool:
        return self.inputs.batch is not None

    def blank(self) -> Inputs:
        """The inputs with zeros for their arrays, for a trace."""
        return fill(self.signature, [jnp.zeros(look.shape, look.dtype) for look in map(_look, self.arrays)])

    def shardings(self, mesh: Mesh) -> list[NamedSharding]:
        """For each array. A batch that does not divide arrives whole, and is split once it is padded."""
        batch = BATCH if batch_size(self.inputs.batch) % batch_shards(mesh) == 0 else jax.P()
        specs = zip(self.inputs, (batch, jax.P(), jax.P(), jax.P("data")), strict=True)
        return [NamedSharding(mesh, spec) for part, spec in specs for x in jax.tree.leaves(part) if _is_array(x)]


class _Look(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def _look(x: Any) -> _Look:
    return _Look(getattr(x, "shape", ()), jax.dtypes.canonicalize_dtype(dtype_of(x), True))


def _is_array(x: Any) -> bool:
    return (hasattr(x, "shape") and not isinstance(x, type)) or (isinstance(x, numbers.Number) and type(x) is not bool)


def fill(signature: Any, arrays: list[Any]) -> Inputs:
    (treedef, looks), supply = signature, iter(arrays)
    return jax.tree.unflatten(treedef, [next(supply) if isinstance(look, _Look) else look for look in looks])


def prepare(mesh: Mesh, batch: PyTree, context: Any = None, tx_args: Any = None, per_replica: Any = None) -> Call:
    for name, options in {"tx_args": tx_args, "per_replica": per_replica}.items():
        if not isinstance(options, Mapping | None):
            raise TypeError(f'{name}={options!r} must be a dict of keywords for tx.update, such as {{"value": loss}}.')
    shared, replicas = dict(tx_args or {}), mesh.shape["data"]
    each = {name: np.asarray(x) if isinstance(x, list | tuple) else x for name, x in (per_replica or {}).items()}
    for name, x in named_leaves(each):
        if getattr(x, "shape", ())[:1] != (replicas,):
            raise ValueError(
                f"per_replica[{name!r}] has shape {np.shape(x)}, but needs one entry for each of the {replicas} "
                "replicas. Pass what all of them share in tx_args."
            )
    if both := shared.keys() & each.keys():
        raise ValueError(f"{sorted(both)} is in both tx_args and per_replica. Give each keyword once.")
    call = Call.of(Inputs(batch, context, shared, each))
    try:
        hash(call.signature)
    except TypeError as error:
        raise TypeError(f"context and tx_args must be pytrees of arrays and hashable constants: {error}.") from None
    return call
