"""Calls a module with arrays in place of its weights, and explains what keeps it from being traced."""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch
import torchax
from torchax.tensor import OperatorNotFound

from jaxdist._torch import hugging_face, tensors
from jaxdist._torch.environment import Environment


def call_module(
    module: torch.nn.Module, weights: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any], key: Any
) -> Any:
    _check_names(module, weights)
    if key is not None:
        hugging_face.refuse_layer_drop(module)
    env = Environment(key)
    named = env.tensors(dict(weights))
    before = {name: x.jax() for name, x in named.items()}
    try:
        with hugging_face.experts_replaced(module, env), env.running():
            results = env.arrays(torch.func.functional_call(module, named, env.tensors(args), env.tensors(kwargs)))
    except OperatorNotFound as error:
        raise NotImplementedError(
            f"torchax {torchax.__version__} lacks an operator that the module uses at {_line_of(error)}: {error}. "
            "Choose another implementation in the model's settings, or replace that layer by one with plain operators."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError) as error:
        raise NotImplementedError(
            f"The module branches on a tensor's values, or takes a shape from them, at {_line_of(error)}. A compiled "
            "step cannot do that. Choose another implementation in the model's settings, or use torch.where there."
        ) from error
    # `functional_call` writes back what the module has assigned.
    if changed := [name for name, x in named.items() if env.arrays(x) is not before[name]]:
        raise NotImplementedError(
            f"The module changes its own {changed[0]} as it runs, but a pure function cannot keep that. Call .eval() "
            "on the layer that has it."
        )
    return results


def _check_names(module: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    own = tensors.named_once(module)
    if missing := [name for name in own if name not in weights]:
        raise ValueError(
            f"Neither params nor frozen has the module's {missing[0]}. Give trainer.init both model.params and "
            "frozen=model.frozen, declare frozen in the loss, and call model(params, frozen, ...)."
        )
    if unknown := [name for name in weights if name not in own]:
        raise ValueError(f"The module has no tensor {unknown[0]!r}. Give it dicts like model.params and model.frozen.")


def _line_of(error: BaseException) -> str:
    """The innermost line of the module's own code."""
    libraries = tuple(str(path) + "/" for package in (torch, torchax, jax) for path in package.__path__)
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(libraries)]
    frame = next((x for x in reversed(frames) if "jaxdist/_torch" not in x.filename), frames[-1])
    return f"{frame.filename}:{frame.lineno}"
