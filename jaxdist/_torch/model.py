"""`TorchModel`: a PyTorch module as a pure function, for the trainer's loss."""

import importlib.metadata
import importlib.util
from collections.abc import Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxdist._common.checks import check_instance
from jaxdist._pretrained.pretrained import Pretrained

# The releases that work together. torchax 0.0.13 cannot be imported under later ones of PyTorch.
_VERSIONS = {"torch": "2.12.", "torchax": "0.0.13"}


class TorchModel:
    """A PyTorch module as a pure function of JAX arrays. It needs the `torch` extra, and runs on torchax.

    The module stays as it is, in its own training or evaluation mode. Its code runs only while the loss is traced.

    Args:
        module: Any `torch.nn.Module`, such as one of Transformers, with or without PEFT's adapters.
        weights: For a module on the meta device, the files of its weights. Each process then reads only its shards.

    Attributes:
        params: The parameters that require a gradient, by their names in the state dict. A tied one is there once.
            With `weights`, it is a `Pretrained`, whose `save` writes a folder like the source.
        frozen: The other parameters and the buffers, likewise.
    """

    def __init__(self, module: Any, weights: Pretrained | None = None) -> None:
        _require_versions()
        import torch

        from jaxdist._torch import tensors

        check_instance("module", module, torch.nn.Module, "transformers.AutoModel.from_pretrained(name)")
        if weights is not None:
            check_instance("weights", weights, Pretrained, "jaxdist.Pretrained(name)")
        self.module = module
        tensors.fill_what_files_lack(module)
        named = tensors.named_once(module)
        trained = {name: x for name, x in named.items() if x.requires_grad}
        parts = trained, {name: x for name, x in named.items() if name not in trained}
        self.params, self.frozen = (tensors.sources_of(module, part, weights) for part in parts)

    def __repr__(self) -> str:
        return f"TorchModel({type(self.module).__name__})"

    def __call__(
        self,
        params: Mapping[str, Any],
        frozen: Mapping[str, Any] | None,
        /,
        *args: Any,
        key: jax.Array | None = None,
        **kwargs: Any,
    ) -> Any:
        """Calls the module with these weights. Arrays among the arguments become tensors, and its results arrays.

        Args:
            params, frozen: Together, an array for each name in `self.params` and `self.frozen`.
            args, kwargs: The module's own arguments.
            key: For dropout and other random draws. Without one, dropout is off.

        Returns:
            What the module returns, such as an output of Transformers with its `loss` and `logits`.
        """
        from jaxdist._torch.call import call_module

        return call_module(self.module, {**(frozen or {}), **(params or {})}, args, kwargs, key)

    def load(self, params: Mapping[str, ArrayLike]) -> None:
        """Writes weights into the module, in its own dtypes, as for its `save_pretrained`.

        Args:
            params: Any of the weights by name, as from `trainer.params(state, host=True)`.
        """
        from jaxdist._torch import tensors

        tensors.write(self.module, params)


def _require_versions() -> None:
    fix = "Install jaxdist with its torch extra, as in pip install '.[torch]' from a checkout."
    for package, wanted in _VERSIONS.items():
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"jaxdist.TorchModel needs {package}, which is not installed. {fix}")
        if not (found := importlib.metadata.version(package)).startswith(wanted):
            raise ImportError(
                f"jaxdist.TorchModel needs {package} {wanted.rstrip('.')}, but {found} is installed. torchax works "
                f"with only some releases of PyTorch. {fix}"
            )
