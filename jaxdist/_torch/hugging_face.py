"""What is particular to Transformers and PEFT: the names in their files, their adapters and their experts.

Neither library is imported unless a module is theirs.
"""

import contextlib
import copy
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxdist._passes.experts import experts
from jaxdist._torch.environment import Environment


def by_modules_names(module: torch.nn.Module, stored: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """The `stored` tensors as the module has them. Transformers renames some as it loads them, and stacks experts."""
    models = ((path, x) for path, x in module.named_modules() if hasattr(type(x), "base_model_prefix"))
    path, model = next(models, ("", None))
    if model is None:
        return dict(stored)
    # PEFT moves each layer that it adapts one level down.
    own = {_without_wrappers(name): name for name in model.state_dict(keep_vars=True)}
    converted = _converted(model, stored, own)
    return {**stored, **{f"{path}.{own[name]}".lstrip("."): x for name, x in converted.items() if name in own}}


def _without_wrappers(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)", "", name)


def _converted(model: Any, stored: Mapping[str, jax.Array], own: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Runs Transformers' own conversions of a checkpoint on JAX's arrays."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings, converters = (
        [x for x in transforms if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Any] = {}
    pending: dict[str, Any] = {}
    with Environment(is_differentiated=False).running() as env:
        for name in sorted(stored, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, dict(own))
            if target not in own and name in own:
                target, pattern = name, None
            if pattern is None:
                found[target] = stored[name]
            elif target in own:
                if target not in pending:
                    pending[target] = copy.deepcopy(by_pattern[pattern])
                pending[target].add_tensor(target, name, pattern, env.tensors(stored[name]))
        for target, converter in pending.items():
            results = converter.convert(target, model=model, config=model.config)
            found |= {name: env.arrays(x[0] if isinstance(x, list) else x) for name, x in results.items()}
    return found


def is_of_adapter(name: str) -> bool:
    return re.search(r"\.lora_(embedding_)?[AB]\.", name) is not None


def initialize_adapter(lineage: Sequence[tuple[str, Any]]) -> bool:
    """If the first of these modules is a part of a LoRA layer, initializes that as PEFT does, and returns True."""
    for (name, _), (_, layer) in itertools.pairwise(lineage[:3]):
        if name.startswith("lora_") and hasattr(layer, "reset_lora_parameters"):
            for adapter in layer.r:
                layer.reset_lora_parameters(adapter, True)
            return True
    return False


def refuse_layer_drop(module: torch.nn.Module) -> None:
    """Transformers skips layers by a draw on the host, which a traced step would make only once."""
    for path, layer in module.named_modules():
        settings = vars(layer) | vars(getattr(layer, "config", layer))
        if layer.training and (rate := settings.get("layerdrop")):
            raise ValueError(
                f"{path or 'The module'} has layerdrop={rate}, but a compiled step cannot skip layers at random. "
                "Make the model with layerdrop=0, or with encoder_layerdrop=0 and decoder_layerdrop=0."
            )


@contextlib.contextmanager
def experts_replaced(module: torch.nn.Module, env: Environment) -> Iterator[None]:
    """Within it, the experts of Transformers' mixtures run as `jaxdist.experts`."""
    with contextlib.ExitStack() as undo:
        for block in module.modules():
            for stack in filter(_is_plain_stack, block.children()):
                # The block flattens its examples' tokens, but they can be sharded only in their own shape.
                shapes: list[Any] = []
                undo.enter_context(block.register_forward_pre_hook(functools.partial(_note_shape, shapes)))
                stack.forward = functools.partial(_run_experts, stack, env, shapes)
                undo.callback(delattr, stack, "forward")
        yield


def _is_plain_stack(x: torch.nn.Module) -> bool:
    is_stack = hasattr(type(x), "_apply_gate") and "has_gate" in vars(x)
    return is_stack and not vars(x).get("has_post_expert_norm") and "forward" not in vars(x)


def _note_shape(shapes: list[Any], block: torch.nn.Module, args: Sequence[Any]) -> None:
    shapes[:] = [x.shape[:-1] for x in args[:1] if isinstance(x, torch.Tensor)]


def _run_experts(stack: Any, env: Environment, shapes: list[Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    flattened = env.arrays([*args, *kwargs.values()])
    count = len(flattened[0])
    leading = next((shape for shape in shapes if math.prod(shape) == count), (count,))
    tokens, choices, gates = (x.reshape(*leading, -1) for x in flattened)
    first, activate = ("gate_up_proj", stack._apply_gate) if stack.has_gate else ("up_proj", stack.act_fn)
    names = [name + suffix for name in (first, "down_proj") for suffix in ("", "_bias")[: 1 + stack.has_bias]]

    def expert(own: dict[str, jax.Array], rows: jax.Array) -> jax.Array:
        def linear(name: str, x: jax.Array) -> jax.Array:
            y = jnp.einsum("ni,io->no" if stack.is_transposed else "ni,oi->no", x, own[name])
            return y + own[f"{name}_bias"][None] if stack.has_bias else y

        return linear("down_proj", env.arrays(activate(env.tensors(linear(first, rows)))))

    weights = {name: env.arrays(getattr(stack, name)) for name in names}
    return env.tensors(experts(expert, weights, tokens, choices, gates).astype(tokens.dtype).reshape(count, -1))
