"""`staged_loss`: a loss that the user has partitioned by hand, so that its layers can be spread over stages."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist._common.checks import check_instance
from jaxdist._common.loss import Keywords, Loss, call_with_keywords, with_changes
from jaxdist._common.signatures import hide_statics
from jaxdist._common.trees import PyTree, named_leaves, shapes_of, with_leaves
from jaxdist._execution.runner import Model, SharedAndLayers
from jaxdist._plans.layers import as_list_of_layers, pop_layers


@dataclasses.dataclass(frozen=True)
class StagedLoss:
    """What `staged_loss` returns."""

    first: Callable[..., PyTree]
    block: Callable[..., PyTree]
    last: Callable[..., Any]
    blocks: str
    unroll: bool | None = False  # None unrolls only layers that are in a list

    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        key: jax.Array | None = None,
        variables: PyTree = None,
        frozen: PyTree = None,
        context: Any = None,
    ) -> Any:
        params, variables, frozen = hide_statics((params, variables, frozen))
        depth = self.depth(params, variables, frozen)
        model = self._split_all(params, variables, frozen)

        def keywords(index: Any) -> Keywords:
            folded = None if key is None else jax.random.fold_in(key, index)
            return Keywords(folded, model.variables.shared, model.frozen.shared, context)

        def layer(x: PyTree, own_and_index: tuple[PyTree, Any]) -> tuple[PyTree, None]:
            own, index = own_and_index
            return self._block(own, x, keywords(index)), None

        x, changes = call_with_keywords(self.first, model.params.shared, batch, keywords=keywords(depth))
        _refuse_changes("first", changes)
        x = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), x)
        is_listed = any(as_list_of_layers(pop_layers(tree, self.blocks)[1]) for tree in (params, variables, frozen))
        if self.unroll or (self.unroll is None and is_listed):
            layers = zip(*(self._each_layer(tree, depth) for tree in (params, variables, frozen)), strict=True)
            for own_and_index in zip(layers, jnp.unstack(jnp.arange(depth)), strict=True):
                x, _ = layer(x, own_and_index)
        else:
            x, _ = lax.scan(layer, x, (model.layers, jnp.arange(depth)))
        out, changes = call_with_keywords(self.last, model.params.shared, x, batch, keywords=keywords(depth + 1))
        if changes or isinstance(out, Loss):
            loss = out if isinstance(out, Loss) else Loss(out)
            return loss._replace(variables=with_changes(variables, changes) if changes else None)
        return out

    def for_stages(self) -> "StagedLoss":
        """The same loss, set to trace each layer on its weights as they are stored: stacked, or in a list."""
        return dataclasses.replace(self, unroll=None)

    def _block(self, layer: tuple[PyTree, ...], x: PyTree, keywords: Keywords) -> PyTree:
        """Runs one layer, and checks its output. `layer` is its slice of `params`, `variables` and `frozen`."""
        params, variables, frozen = layer
        own = {name: tree for name, tree in {"variables": variables, "frozen": frozen}.items() if tree is not None}
        y, changes = call_with_keywords(self.block, params, x, keywords=keywords._replace(**own))
        _refuse_changes("block", changes)
        if difference := _difference(x, y):
            raise ValueError(
                f"block must return activations of the structure, shape and dtype it gets, but turns {difference}. "
                "Move such a layer into first or last, or cast back. A block cannot return updated variables."
            )
        return y

    def split(self, tree: PyTree, field: str = "params") -> SharedAndLayers:
        """`tree` without its layers, and the layers stacked on a first dim."""
        shared, layers = pop_layers(tree, self.blocks)
        if not (each := as_list_of_layers(layers)):
            return SharedAndLayers(shared, layers)
        for index, layer in enumerate(each):
            if difference := _difference(each[0], layer):
                raise ValueError(f"The layers in {self.blocks!r} must be alike, but layer {index} turns {difference}.")
        stacks = map(jnp.stack, zip(*map(jax.tree.leaves, each), strict=True))
        return SharedAndLayers(shared, with_leaves(each[0], stacks))

    def _split_all(self, *trees: PyTree) -> Model:
        return Model(*map(self.split, trees))

    def _each_layer(self, tree: PyTree, depth: int) -> list[PyTree]:
        _, layers = pop_layers(tree, self.blocks)
        if each := as_list_of_layers(layers):
            return list(each)
        # The gradient of `unstack` is one concatenation. With indexing, each layer's would be padded to the stack.
        unstacked = [jnp.unstack(x) for x in jax.tree.leaves(layers)]
        return [with_leaves(layers, [leaf[index] for leaf in unstacked]) for index in range(depth)]

    def depth(self, params: PyTree, variables: PyTree, frozen: PyTree) -> int:
        """The number of layers."""
        trees = jax.eval_shape(self._split_all, params, variables, frozen).layers
        lengths = {
            x.shape[:1]: f"{self.blocks}/{name} has shape {x.shape}" for t in trees for name, x in named_leaves(t)
        }
        if not lengths:
            raise ValueError(
                f"blocks={self.blocks!r} finds no layers. It must be their /-joined path in params or frozen, "
                f"whose leaves include {[name for name, _ in named_leaves(params)][:8]}."
            )
        if len(lengths) > 1 or () in lengths:
            raise ValueError(
                f"Every leaf of the layers must be stacked on a first dim of the same length, but "
                f"{' and '.join(lengths.values())}. Build them with nn.scan or nnx.vmap, or give a list of layers."
            )
        return next(iter(lengths))[0]


def _refuse_changes(who: str, changes: dict[str, Any]) -> None:
    if names := list(changes):
        raise ValueError(
            f"{who} updates the variables {names}, but a pipeline cannot carry mutable statistics. "
            "Use running averages or LayerNorm there, or an ordinary loss under a plan without stages."
        )


def _difference(before: PyTree, after: PyTree) -> str | None:
    """The first difference in structure, shape or dtype, as "... into ...", or None."""
    old, new = (
        {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(shapes_of(tree))} for tree in (before, after)
    )
    if old.keys() != new.keys():
        return f"{jax.tree.structure(before)} into {jax.tree.structure(after)}"
    return next((f"{name} {old[name]} into {new[name]}".lstrip() for name in old if old[name] != new[name]), None)


def staged_loss(
    first: Callable[..., PyTree],
    block: Callable[..., PyTree],
    last: Callable[..., Any],
    *,
    blocks: str = "blocks",
    unroll: bool = False,
) -> StagedLoss:
    """A loss in three parts, for a model whose layers cannot be partitioned into stages automatically.

    Under a plan with one stage it is an ordinary loss. Each part may declare `key`, `variables`, `frozen` and
    `context`, as a loss does. A block's key is folded with its layer's index. If `variables` or `frozen` have layers at
    `blocks`, a block gets only its own layer of them.

    Args:
        first: `first(params, batch)` gives the activations: any pytree.
        block: `block(layer_params, activations)` gives the next ones, of the same shapes and dtypes.
        last: `last(params, activations, batch)` gives the loss. It and `first` get `params` without the layers.
        blocks: The `/`-joined path of the layers, which are stacked on their first dim, or else a list.
        unroll: Under one stage, whether to unroll the layers in place of a `scan`. That runs faster on a GPU, but
            the time to compile then grows with the layers.

    Returns:
        A function of `(params, batch)` for `distribute`, which can also be called like any other loss.

    Example:
        >>> loss_fn = jd.staged_loss(lambda p, x: x, lambda w, h: w * h, lambda p, h, x: (h + p["bias"]).mean())
        >>> float(loss_fn({"blocks": jnp.array([2.0, 3.0]), "bias": 1.0}, jnp.ones(4)))
        7.0
    """
    for name, fn in {"first": first, "block": block, "last": last}.items():
        if not callable(fn):
            raise TypeError(f"{name}={fn!r} must be a function. Call staged_loss(first, block, last).")
    check_instance("unroll", unroll, bool, "True")
    return StagedLoss(first, block, last, blocks.strip("/"), unroll)
