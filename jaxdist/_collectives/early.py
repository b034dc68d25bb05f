"""Has a GPU's compiler start some collectives at the beginning of a step, and wait for them at its end.

Left alone, XLA takes every link to be fast, and overlaps a collective with only as much arithmetic as it should then
need. It also has one collective under way at a time, so these are made one group. Other compilers ignore the hints.
"""

import contextlib
from collections.abc import Iterator

import jax
from jax.experimental.xla_metadata import set_xla_metadata

# The priority puts it before XLA's own collectives that start as early as they can, such as those of `fsdp`.
_HINTS = {"scheduler_hint": "force_delay_async", "scheduler_delay_priority": "100", "collective_group_key": "jaxdist"}

# XLA refuses a group whose members depend on each other, as those of two steps in one program would. So the hints are
# given only where the trainer knows that the program is a single step.
is_single_step = jax.make_user_context(False)
# Entered around code whose operands are ready when a step begins.
sending_early = jax.make_user_context(False)


@contextlib.contextmanager
def last_transfer() -> Iterator[None]:
    """Surrounds the collective that ends a mean, on which no other of that mean depends."""
    with set_xla_metadata(**_HINTS) if sending_early.value and is_single_step.value else contextlib.nullcontext():
        yield
