"""The torchax environment in which a module is traced.

torchax maps each of PyTorch's operators to JAX, but ignores PyTorch's autograd. This environment adds what decides a
gradient there, and uses the library's own forms of the operators in `operators.py`.
"""

import contextlib
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.utils import _pytree as pytree
from torchax import device_module, tensor
from torchax.ops.mappings import t2j_dtype
from torchax.view import View

from jaxdist._common.trees import is_inexact
from jaxdist._torch.operators import OPERATORS, RANDOM_OPERATORS

# On import, torchax announces itself as PyTorch's accelerator. PEFT and others would then load their files onto it.
device_module.is_available = lambda: False


class Tensor(tensor.Tensor):
    """A tensor that holds a JAX array. It leaves these methods to PyTorch, since torchax's own are not exact."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def type_as(self, other: torch.Tensor) -> torch.Tensor:
        return self.to(other.dtype)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
        array = jnp.atleast_1d(self.jax())
        return Tensor(lax.collapse(array, start_dim % array.ndim, end_dim % array.ndim + 1), self._env)

    def detach(self) -> torch.Tensor:
        return Tensor(lax.stop_gradient(self.jax()), self._env)

    data = property(detach, tensor.Tensor.data.fset)


class Environment(tensor.Environment):
    def __init__(self, key: jax.Array | None = None, *, is_differentiated: bool = True) -> None:
        super().__init__()
        self.key, self.is_differentiated = key, is_differentiated
        for operator, fn in OPERATORS.items():
            self.override_op_definition(operator, self._on_tensors(fn))
        for operator, fn in RANDOM_OPERATORS.items():
            self.override_op_definition(operator, self._on_tensors(fn, self._next_key))

    def _on_tensors(self, fn: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.tensors(fn(*first, *self.arrays(args), **self.arrays(kwargs)))

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        """Within it, operations on its tensors are traced by JAX."""
        with warnings.catch_warnings(), torch.enable_grad(), self:
            # PyTorch's indices are 64 bits wide.
            warnings.filterwarnings("ignore", "Explicitly requested dtype.*int64")
            yield self

    def tensors(self, tree: Any) -> Any:
        """`tree`, with tensors in place of its arrays."""
        return pytree.tree_map_only((jax.Array, np.ndarray), lambda x: Tensor(jnp.asarray(x), self), tree)

    def arrays(self, tree: Any) -> Any:
        """`tree`, with arrays in place of its tensors. One that the module has made on the CPU becomes a constant."""
        return pytree.tree_map_only(torch.Tensor, self._array, tree)

    def _array(self, x: torch.Tensor) -> jax.Array:
        if isinstance(x, tensor.Tensor | View):
            return x.jax()
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if x.is_meta:
                raise ValueError(
                    f"The module uses a tensor of shape {tuple(x.shape)} that is on the meta device, and is neither a "
                    "parameter nor a buffer. Make it off the meta device."
                )
            return jnp.asarray((x.float() if x.dtype == torch.bfloat16 else x).detach().numpy(), t2j_dtype(x.dtype))

    # What follows overrides torchax's own methods.

    def t2j_iso(self, tree: Any) -> Any:
        def array_or_number(x: torch.Tensor) -> Any:
            return self._array(x) if isinstance(x, tensor.Tensor | View) or x.ndim else x.item()

        return pytree.tree_map_only(torch.Tensor, array_or_number, tree)

    def j2t_iso(self, tree: Any) -> Any:
        return pytree.tree_map_only(jax.Array, lambda x: Tensor(x, self), tree)

    def get_and_rotate_prng_key(self, generator: Any = None) -> jax.Array:
        if (key := self._next_key()) is None:
            raise ValueError(
                "The module draws random numbers. Declare key in the loss, and pass it as model(..., key=key)."
            )
        return key

    def _next_key(self) -> jax.Array | None:
        if self.key is None:
            return None
        self.key, key = jax.random.split(self.key)
        return key

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            _refuse_custom_function()
        results = super().dispatch(func, types, args, kwargs)
        given = {id(x) for x in pytree.tree_leaves((args, kwargs))}

        def own(x: Any) -> Any:
            if id(x) in given:
                return x
            if self.is_differentiated and not torch.is_grad_enabled() and is_inexact(x.jax()):
                return Tensor(lax.stop_gradient(x.jax()), self)
            return x if isinstance(x, Tensor | View) else Tensor(x.jax(), self)

        has_tensors = any(isinstance(x, tensor.Tensor | View) for x in pytree.tree_leaves(results))
        return pytree.tree_map_only((tensor.Tensor, View), own, results) if has_tensors else results


def _refuse_custom_function() -> None:
    """Raises in the `forward` of a `torch.autograd.Function`, whose `backward` JAX would never see."""
    for caller, frame in itertools.pairwise(traceback.extract_stack()):
        if caller.name == "apply" and caller.filename == torch.autograd.function.__file__:
            raise NotImplementedError(
                f"The module calls a torch.autograd.Function, at {frame.filename}:{frame.lineno}, whose backward pass "
                "cannot be traced. Write it with plain operators and detach(). In place of reentrant gradient "
                "checkpointing, use the trainer's memory_limit."
            )
