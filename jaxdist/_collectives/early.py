"""Has a GPU's compiler start a mean at the beginning of a step, and wait for it at the end.

Left alone, XLA takes every link to be fast, and overlaps a collective with only as much arithmetic as it should then
need. It also has one collective under way at a time, so a mean must be one message, or one group of all-reduces.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

# The priority puts it before XLA's own collectives that start as early as they can, such as those of `fsdp`.
_HINTS = {"scheduler_hint": "force_delay_async", "scheduler_delay_priority": "100"}

# XLA refuses a group whose members depend on each other, as those of two steps in one program would. So a mean is sent
# early only where the trainer knows that the program is a single step.
is_single_step = jax.make_user_context(False)

_DEADLINE: contextvars.ContextVar[jax.Array | None] = contextvars.ContextVar("deadline", default=None)


def deadline_after(arrays: ArrayTree) -> jax.Array | None:
    """A value that is True, but that the compiler has only once it has `arrays`. None where nothing is sent early."""
    return lax.optimization_barrier((True, arrays))[0] if is_single_step.value else None


def current_deadline() -> jax.Array | None:
    return _DEADLINE.get()


@contextlib.contextmanager
def sending_early(deadline: jax.Array | None) -> Iterator[None]:
    """Surrounds a mean whose operands are ready when the step begins, and that is not needed before the `deadline`."""
    token = _DEADLINE.set(deadline)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def early_sums() -> contextlib.AbstractContextManager[None]:
    """Surrounds the all-reduces that begin a mean. They must not depend on each other."""
    if current_deadline() is None:
        return contextlib.nullcontext()
    return set_xla_metadata(**_HINTS, collective_group_key="jaxdist")


def early_message(send: Callable[[], jax.Array]) -> jax.Array:
    """Calls the one collective that begins a mean. XLA would otherwise decode its result in the middle of the step."""
    if (deadline := current_deadline()) is None:
        return send()
    with set_xla_metadata(**_HINTS):
        received = send()
    return jnp.where(deadline, received, jnp.zeros_like(received))


def sent_after(result: jax.Array, messages: list[jax.Array]) -> list[jax.Array]:
    """`messages`, held back until the small collective that gives `result` is done, so that it cannot cut in later."""
    return messages if current_deadline() is None else lax.optimization_barrier((messages, result))[0]
