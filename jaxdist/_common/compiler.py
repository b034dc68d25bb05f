"""Options for XLA, and trial compilations, which tell whether XLA takes an option or an operation."""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdist._common.trees import PyTree

OptionValue: TypeAlias = bool | int | float | str
CompilerOptions: TypeAlias = tuple[tuple[str, OptionValue], ...]  # names with their values; a later one wins

# The options of the trainer's program that is being traced. A trial compilation of a part of it must have them too.
options_of_program = jax.make_user_context(())


def compile_error(
    fn: Callable[..., Any], arguments: Sequence[PyTree], device: Any, options: CompilerOptions
) -> str | None:
    """The error from compiling `fn` for one device and for `arguments`, which hold shapes. None if it compiles."""
    mesh = jax.sharding.Mesh([device], "device")
    on_device = jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    jitted = jax.jit(on_device, in_shardings=jax.NamedSharding(mesh, jax.P()), compiler_options=dict(options))
    # The caller may be tracing or lowering another program. A new thread has none of its traces, meshes and axes.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = thread.submit(lambda: jitted.lower(*arguments).compile()).exception()
    return None if error is None else str(error).strip() or repr(error)


def checked_options(options: Any) -> dict[str, OptionValue]:
    """A copy of the user's `compiler_options`, after the checks that need no device."""
    example = '{"xla_gpu_deterministic_ops": True}'
    if not isinstance(options, Mapping | None):
        raise TypeError(f"compiler_options={options!r} must be a dict of XLA's options, such as {example}.")
    checked = {name: x.item() if isinstance(x, np.generic) else x for name, x in (options or {}).items()}
    for name, value in checked.items():
        if not isinstance(name, str) or not isinstance(value, OptionValue):
            raise TypeError(
                f"compiler_options has {name!r}: {value!r}, but each option needs a name, and a truth value, a number "
                f"or a text, as in {example}."
            )
    return checked


def require_known_options(options: Mapping[str, OptionValue], devices: Sequence[Any]) -> None:
    """Raises unless the compiler for these devices takes every option. Only XLA knows, so each is tried."""
    device = next((device for device in devices if device.process_index == jax.process_index()), None)
    for name, value in options.items():
        if device is None or (error := _error_of_option(device, name, value)) is None:
            continue
        if "No such compile option" in error:
            raise ValueError(
                f"compiler_options has {name!r}, which XLA does not know under jax {jax.__version__} on "
                f"{device.platform}. Write an option as in XLA_FLAGS but without the dashes, and give its value "
                'apart, as in {"xla_gpu_deterministic_ops": True}. XLA_FLAGS=--help lists the names.'
            )
        raise ValueError(f"compiler_options has {name!r}: {value!r}, but XLA refuses that value. It says: {error}")


@functools.lru_cache(typed=True)
def _error_of_option(device: Any, name: str, value: OptionValue) -> str | None:
    return compile_error(lambda x: x, [jax.ShapeDtypeStruct((), np.float32)], device, ((name, value),))
