"""Rewrites gathers whose indices merely count along a dim, so that the analyses see that the rows are independent."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import Jaxpr, shape_of


def _counting_indices(flat: Flat, gather: Any) -> dict[int, int]:
    """For each dim of the operand whose index counts from its start to its end, the dim of the indices it counts in."""
    numbers = gather.params["dimension_numbers"]
    operand_shape, (*index_shape, columns) = map(shape_of, gather.invars)
    joined = flat.maker(gather.invars[1])
    has_columns = joined and joined.primitive.name == "concatenate" and joined.params["dimension"] == len(index_shape)
    if not joined or not has_columns or len(joined.invars) != columns:
        return {}

    paired: dict[int, int] = {}
    for column, dim in zip(joined.invars, numbers.start_index_map, strict=True):
        values = flat.constant(column) if dim in numbers.collapsed_slice_dims else None
        if values is None:
            continue
        for index_dim, positions in enumerate(np.indices((*index_shape, 1), sparse=True)[:-1]):
            is_free = index_dim not in (*paired.values(), *numbers.start_indices_batching_dims)
            if is_free and index_shape[index_dim] == operand_shape[dim] and (values == positions).all():
                paired[dim] = index_dim
                break
    return paired


def gather_as_broadcast(flat: Flat, gather: Any) -> Jaxpr | None:
    """`mask[arange(rows)[:, None, None], arange(tokens)]`, as Transformers writes it, as the broadcast that it is."""
    operand, result = gather.invars[0].aval, gather.outvars[0].aval
    paired = _counting_indices(flat, gather)
    dims = [paired[dim] for dim in sorted(paired)]
    if not paired or len(paired) < operand.ndim or dims != sorted(dims):
        return None
    return jax.make_jaxpr(lambda x, _: lax.broadcast_in_dim(x, result.shape, dims))(*(x.aval for x in gather.invars))


def gather_by_row(flat: Flat, gather: Any) -> Jaxpr | None:
    """`logits[arange(n), labels]` as the batched gather that it is, in which no index names a row.

    Returns None if none of the indices merely counts along a dim.
    """
    numbers = gather.params["dimension_numbers"]
    paired = dict(list(_counting_indices(flat, gather).items())[: len(numbers.start_index_map) - 1])
    if not paired:  # A gather needs at least one index.
        return None

    batching = sorted(
        [*zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True), *paired.items()]
    )
    batched = numbers._replace(
        collapsed_slice_dims=tuple(dim for dim in numbers.collapsed_slice_dims if dim not in paired),
        start_index_map=tuple(dim for dim in numbers.start_index_map if dim not in paired),
        operand_batching_dims=tuple(dim for dim, _ in batching),
        start_indices_batching_dims=tuple(index_dim for _, index_dim in batching),
    )

    def run(operand: jax.Array, indices: jax.Array) -> jax.Array:
        kept = [indices[..., i : i + 1] for i, dim in enumerate(numbers.start_index_map) if dim not in paired]
        options = {name: gather.params[name] for name in ("slice_sizes", "mode", "fill_value")}
        return lax.gather(operand, jnp.concatenate(kept, -1), batched, **options)

    with source_info_util.user_context(gather.source_info.traceback):
        return jax.make_jaxpr(run)(*(var.aval for var in gather.invars))
