"""Sends blocks of rows between the devices along `expert`: block i of each device goes to device i.

The real rows of a block come first, and padding fills the rest. GPUs send only the real rows. XLA has no ragged
all-to-all for host devices, and it has not been tried on TPUs, so those send whole blocks.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._analysis.kernel_calls import USUAL_ROWS
from jaxdist._kernels.operands import platform
from jaxdist._plans.mesh import EXPERT


def exchange_labels(labels: jax.Array, padding: int, usual_rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The labels of all rows that will arrive, and the real rows of each block that leaves and of each that arrives.

    Args:
        labels: `[devices, rows]`. Those of the rows that are not real equal `padding`.
        usual_rows: How many rows are real under an even router, for the report.
    """
    with jax.named_scope(f"{USUAL_ROWS}{usual_rows}_of_{labels.size}"):
        arrived = lax.all_to_all(labels, EXPERT, 0, 0)
    return arrived.ravel(), (labels != padding).sum(1, jnp.int32), (arrived != padding).sum(1, jnp.int32)


def exchange(blocks: jax.Array, sent: jax.Array, received: jax.Array) -> jax.Array:
    """The blocks that arrive, as `[devices, rows, features]`. Their padding may hold anything, even NaN."""
    return _real_rows(blocks, sent, received) if platform() in ("gpu", "cuda") else lax.all_to_all(blocks, EXPERT, 0, 0)


# JAX's own transpose rule would first exchange the offsets, which here are the same in both directions.
@jax.custom_vjp
def _real_rows(blocks: jax.Array, sent: jax.Array, received: jax.Array) -> jax.Array:
    devices, length, _ = blocks.shape
    zeros = 0 * sent  # Under `vmap`, jax 0.10 needs the offsets to be mapped like the sizes.
    read_at = zeros + length * jnp.arange(devices, dtype=jnp.int32)
    write_at = zeros + length * lax.axis_index(EXPERT)
    rows = lax.collapse(blocks, 0, 2)
    room = lax.empty(rows.shape, rows.dtype)
    return lax.ragged_all_to_all(rows, room, read_at, sent, write_at, received, axis_name=EXPERT).reshape(blocks.shape)


_real_rows.defvjp(
    lambda blocks, sent, received: (_real_rows(blocks, sent, received), (received, sent)),
    lambda way_back, cotangents: (_real_rows(cotangents, *way_back), None, None),
)
