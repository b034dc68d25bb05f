"""Proves that some equations compute attention: a matmul, a scale, masks, a softmax along the keys, and a matmul.

`read_attention` follows the scores one equation at a time, and raises `NoKernelError` at the first that a fused kernel
could not reproduce. Dims are identified by the labels and layouts of `masks.py`. The "weights" in this file are the
attention weights, the result of the softmax.
"""

import enum
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxdist._analysis.derivatives import has_jaxs_own_rule
from jaxdist._analysis.jaxprs import body_of, shape_of, variables_in, with_inner
from jaxdist._analysis.masks import (
    Band,
    Flags,
    Label,
    LabelledArray,
    Labels,
    Masks,
    SameSegment,
    Scope,
    TwoValued,
    moved,
)
from jaxdist._analysis.primitives import describe
from jaxdist._analysis.regions import multiplies_matrices

_WEAKEST_FILL = -1e3  # Under a weaker mask, ordinary scores would already keep a kernel from hiding the keys.
_NEARBY = 64  # equations before attention, in which to look for the reshape that has merged examples and heads


class NoKernelError(Exception):
    """The equations are not proved to be what a kernel computes. The message says what is in the way."""


class Blind(enum.Enum):
    """The result for a fully masked query, which sees no key."""

    AS_COMPUTED = enum.auto()  # what the kernel gives it: the mean of the values, or what follows from the `Fill`
    MEAN_WITH_SLOPE = enum.auto()  # the mean, but the mask was added, so the gradient still reaches the scores
    ZERO = enum.auto()
    NAN = enum.auto()


class Fill(NamedTuple):
    """What a model's mask does to the score of a hidden key.

    Attributes:
        value: The number that replaces the score, or with `is_added` is added to it.
        dtype: The type to which the result is rounded.
        is_zeroed: Whether the key's weight is also set to 0 after the softmax.
    """

    value: float
    is_added: bool
    dtype: Any
    is_zeroed: bool = False

    @property
    def always_hides(self) -> bool:
        """Whether a hidden key has no weight beside a visible one, for any scores that are not about to overflow."""
        is_below_all = not self.is_added and self.value <= float(jnp.finfo(self.dtype).min)
        return is_below_all or self.value <= float(jnp.finfo(jnp.promote_types(self.dtype, jnp.float32)).min) / 2

    def converted(self, dtype: Any) -> "Fill":
        """The fill after the masked scores have been cast to `dtype`."""
        if dtype.itemsize > self.dtype.itemsize:
            return self
        with np.errstate(over="ignore"):
            return self._replace(value=float(np.asarray(self.value).astype(dtype)), dtype=dtype)


class Attention(NamedTuple):
    """An attention that has been recognized, with the label of each of its dims.

    Attributes:
        batch: The labels that the queries share with the keys and the values.
        groups: The labels that only the queries have, besides their positions, as in grouped-query attention.
        conditions: A query sees a key where all hold.
        fill: The mask's fill, if large enough scores would give the hidden keys some weight.
    """

    query: LabelledArray
    key: LabelledArray
    value: LabelledArray
    result: Labels
    batch: list[Label]
    groups: list[Label]
    queries: Label
    keys: Label
    features: list[Label]
    value_features: list[Label]
    scale: float
    conditions: tuple[Band | SameSegment | Flags, ...]
    soft_cap: float | None
    blind: Blind
    fill: Fill | None


class _Stage(enum.Enum):
    SCORES = enum.auto()
    SHIFT = enum.auto()  # one number for each query, which the softmax ignores
    EXPONENTIALS = enum.auto()
    TOTAL = enum.auto()
    WEIGHTS = enum.auto()


class _State(NamedTuple):
    """One array on the way from the scores to the weights.

    Attributes:
        before_tanh: The scale under a soft cap's `tanh`. `scale` is then the one after it.
        fills: One for each mask.
        origin: Stands for one array of exponentials, which their total must share.
    """

    stage: _Stage
    layout: Labels
    scale: float = 1.0
    conditions: tuple[Band | SameSegment | Flags, ...] = ()
    before_tanh: float | None = None
    fills: tuple[Fill, ...] = ()
    is_shifted: bool = False
    is_masked_again: bool = False  # after the softmax, with zeros
    origin: Any = None


def read_attention(scope: Scope, eqns: Sequence[Any]) -> Attention:
    """Recognizes `eqns` as attention. The first is the matmul that makes the scores, the last takes the weights."""
    first, *middle, last = eqns
    if last.primitive.name != "dot_general":
        raise NoKernelError(f"it ends in a {last.primitive.name}")
    layouts, batch, features, free = _labelled(first, _reshapes_near(scope, eqns))
    errors = []
    for side in (1, 0):  # The softmax says which operand has the keys.
        if len(free[side]) != 1 or not free[1 - side]:
            continue
        keys, as_long = free[side][0], [x for x in free[1 - side] if x.size == free[side][0].size]
        for queries in as_long or [max(free[1 - side], key=lambda label: label.size)]:
            try:
                states = {first.outvars[0]: _State(_Stage.SCORES, _matmul_layout(first, layouts))}
                _Softmax(Masks(scope, queries, keys)).run(middle, scope, states)
                weights, value, value_features, result = _read_last_matmul(last, states, batch, keys)
                _require_diagonal(weights, queries, keys)
                fill = _weak_fill(weights)
                blind = Blind.AS_COMPUTED if fill and not fill.is_zeroed else _blind(weights)
            except NoKernelError as error:
                errors.append(error)
                continue
            query, key = (LabelledArray(first.invars[i], layouts[i]) for i in (1 - side, side))
            groups = [label for label in free[1 - side] if label is not queries]
            labels = batch, groups, queries, keys, features, value_features
            scale = weights.scale * (weights.before_tanh or 1)
            cap = weights.before_tanh and weights.scale
            return Attention(query, key, value, result, *labels, scale, weights.conditions, cap, blind, fill)
    raise errors[0] if errors else NoKernelError("its scores do not have one dim of keys")


def _reshapes_near(scope: Scope, eqns: Sequence[Any]) -> list[Any]:
    """The reshapes among `eqns`, and then those that make their operands after the last matmul before them."""
    found, seen = list(eqns), set(map(id, eqns))
    for eqn in found:
        for var in variables_in(eqn.invars) if len(found) < len(eqns) + _NEARBY else ():
            maker = scope.makers.get(var)
            if maker and id(maker) not in seen and not multiplies_matrices(maker):
                seen.add(id(maker))
                found.append(maker)
    return [inner for eqn in found for inner in with_inner(eqn) if inner.primitive.name == "reshape"]


def _factors(size: int, reshapes: Sequence[Any]) -> list[int]:
    """The dims that seem to have been merged into one of this size, as examples and heads are for PyTorch's `bmm`.

    It is a guess. A wrong one can only make the proof fail, since that follows the labels through every reshape.
    """
    for eqn in reshapes:
        for merged, separate in itertools.permutations([shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])]):
            for dim in (dim for dim, length in enumerate(merged) if length == size):
                before = math.prod(merged[:dim])
                ends = (end // before for end in itertools.accumulate(separate, operator.mul) if end % before == 0)
                if boundaries := sorted({end for end in ends if 1 < end < size and size % end == 0}):
                    return [stop // start for start, stop in itertools.pairwise([1, *boundaries, size])]
    return [size] if size > 1 else []


def _new_labels(size: int) -> tuple[Label, ...]:
    """The labels of a new dim. One of size 1 has none."""
    return (Label(size),) if size > 1 else ()


def _labelled(matmul: Any, reshapes: Sequence[Any]) -> tuple[list[Labels], list[Label], list[Label], list[list[Label]]]:
    """The layouts of a matmul's operands, the labels that they share and sum over, and those of each alone."""
    contracted, batch = matmul.params["dimension_numbers"]
    left, right = ([_new_labels(size) for size in shape_of(var)] for var in matmul.invars)
    if len(batch[0]) == 1:
        left[batch[0][0]] = tuple(map(Label, _factors(shape_of(matmul.invars[0])[batch[0][0]], reshapes)))
    for mine, theirs in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
        right[theirs] = left[mine]
    shared, summed = ([label for dim in dims[0] for label in left[dim]] for dims in (batch, contracted))
    free = [[label for dim in layout for label in dim if label not in shared + summed] for layout in (left, right)]
    return [tuple(left), tuple(right)], shared, summed, free


def _matmul_layout(matmul: Any, layouts: Sequence[Labels]) -> Labels:
    contracted, batch = matmul.params["dimension_numbers"]
    free = (x for side in (0, 1) for dim, x in enumerate(layouts[side]) if dim not in (*contracted[side], *batch[side]))
    return (*(layouts[0][dim] for dim in batch[0]), *free)


def _read_last_matmul(
    matmul: Any, states: dict[Any, _State], batch: list[Label], keys: Label
) -> tuple[_State, LabelledArray, list[Label], Labels]:
    """The weights and the values of the last matmul, the labels of the values' features, and its result's layout."""
    found = [states.get(var) if isinstance(var, core.Var) else None for var in matmul.invars]
    side = int(found[0] is None)
    weights = found[side]
    contracted, shared = matmul.params["dimension_numbers"]
    if (
        weights is None
        or weights.stage is not _Stage.WEIGHTS
        or found[1 - side]
        or isinstance(matmul.invars[1 - side], core.Literal)
    ):
        raise NoKernelError("what mixes the values is no softmax of the scores")
    summed, kept = ({label for dim in dims[side] for label in weights.layout[dim]} for dims in (contracted, shared))
    if summed != {keys} or kept != set(batch):
        raise NoKernelError("its values are not laid out as its keys are")
    pairs = dict(zip((*contracted[1 - side], *shared[1 - side]), (*contracted[side], *shared[side]), strict=True))
    sizes = enumerate(shape_of(matmul.invars[1 - side]))
    layout = tuple(weights.layout[pairs[dim]] if dim in pairs else _new_labels(size) for dim, size in sizes)
    features = [label for dim, labels in enumerate(layout) if dim not in pairs for label in labels]
    layouts = [layout, weights.layout] if side else [weights.layout, layout]
    return weights, LabelledArray(matmul.invars[1 - side], layout), features, _matmul_layout(matmul, layouts)


def _require_diagonal(weights: _State, queries: Label, keys: Label) -> None:
    bands = [x for x in weights.conditions if isinstance(x, Band)]
    if any(not band.least <= 0 <= band.most for band in bands) or (bands and queries.size != keys.size):
        raise NoKernelError("its mask is a band off the diagonal")


def _weak_fill(weights: _State) -> Fill | None:
    """The fill that the kernel has to apply as the model does, since it may not hide its keys."""
    if all(fill.always_hides for fill in weights.fills):
        return None
    fill, *others = weights.fills
    # A key that two masks hide would have two fills added to its score.
    if others and (fill.is_added or set(others) != {fill}):
        raise NoKernelError("it applies several masks with finite values. Join them into one, or use -inf")
    return fill._replace(is_zeroed=weights.is_masked_again)


def _blind(weights: _State) -> Blind:
    """What the model's own equations give a fully masked query."""
    if not any(isinstance(x, Flags) for x in weights.conditions):
        return Blind.AS_COMPUTED  # Every query sees itself.
    fill, *others = weights.fills
    if weights.is_masked_again and fill.value > -math.inf and not others:
        return Blind.ZERO
    if weights.is_masked_again:
        raise NoKernelError("it masks its weights too")
    if all(other.value == -math.inf for other in weights.fills):
        return Blind.NAN
    if not fill.is_added and set(others) <= {fill}:
        return Blind.AS_COMPUTED
    if fill.is_added and not others and weights.before_tanh is None:
        return Blind.MEAN_WITH_SLOPE
    raise NoKernelError("its mask may hide every key from a query, which then does not get the mean of the values")


class _Softmax(NamedTuple):
    """Follows the scores through scaling, masking and the softmax."""

    masks: Masks

    def run(self, eqns: Sequence[Any], scope: Scope, states: dict[Any, _State]) -> None:
        """Adds the state of each result of `eqns` to `states`."""
        for eqn in eqns:
            operands = [states.get(var) if isinstance(var, core.Var) else None for var in eqn.invars]
            if not any(operands):
                continue
            if describe(eqn).is_plain_call or _is_jaxs_own(eqn):
                inside = scope.inside(body_of(eqn), eqn.invars)
                found = {var: x for var, x in zip(inside.jaxpr.invars, operands, strict=True) if x}
                self.run(inside.jaxpr.eqns, inside, found)
                pairs = zip(eqn.outvars, inside.jaxpr.outvars, strict=True)
                states |= {var: found[own] for var, own in pairs if isinstance(own, core.Var) and own in found}
            elif state := self._step(eqn, scope, operands):
                states[eqn.outvars[0]] = state
            else:
                raise NoKernelError(f"no kernel has its {eqn.primitive.name}")

    def _step(self, eqn: Any, scope: Scope, operands: list[_State | None]) -> _State | None:
        """The state of the result of `eqn`, or None if a kernel could not reproduce the equation."""
        name, along_keys = eqn.primitive.name, (self.masks.key,)
        x, *others = filter(None, operands)
        if describe(eqn).is_move:
            layout = moved(eqn, x.layout)
            is_spread = eqn.outvars[0].aval.size > eqn.invars[0].aval.size
            if layout and is_spread and x.stage in (_Stage.SHIFT, _Stage.TOTAL):
                known = {label for dim in x.layout for label in dim}
                return x._replace(layout=tuple(along_keys if dim and known.isdisjoint(dim) else dim for dim in layout))
            return x._replace(layout=layout) if layout is not None and not is_spread else None
        if name == "convert_element_type":
            dtype = eqn.outvars[0].aval.dtype
            if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
                return None
            is_score = x.stage is _Stage.SCORES
            return x._replace(fills=tuple(fill.converted(dtype) for fill in x.fills)) if is_score else x
        if name in ("copy", "name", "sharding_constraint") or (x.stage is _Stage.SHIFT and name == "stop_gradient"):
            return x
        if name in ("reduce_max", "reduce_sum"):
            is_along_keys = [x.layout[dim] for dim in eqn.params["axes"] if x.layout[dim]] == [along_keys]
            stage = {("reduce_max", _Stage.SCORES): _Stage.SHIFT, ("reduce_sum", _Stage.EXPONENTIALS): _Stage.TOTAL}
            layout = tuple(labels for dim, labels in enumerate(x.layout) if dim not in eqn.params["axes"])
            if not is_along_keys or (name, x.stage) not in stage:
                return None
            return x._replace(stage=stage[name, x.stage], layout=layout)
        if others:
            return _of_two(name, x, others[0], along_keys) if len(operands) == 2 else None
        if name == "tanh":
            is_plain = x.stage is _Stage.SCORES and not (x.conditions or x.before_tanh or x.is_shifted)
            return x._replace(scale=1.0, before_tanh=x.scale) if is_plain else None
        if name == "exp":
            return x._replace(stage=_Stage.EXPONENTIALS, origin=object()) if x.stage is _Stage.SCORES else None
        given = [
            None if state else self.masks.two_valued(var, scope, x.layout)
            for var, state in zip(eqn.invars, operands, strict=True)
        ]
        if given.count(None) > 1 or eqn.outvars[0].aval.shape != eqn.invars[given.index(None)].aval.shape:
            return None
        if x.stage is _Stage.SHIFT:
            return x if name == "max" else None
        if x.stage is _Stage.WEIGHTS:
            return _masked_again(x, given) if name == "select_n" else None
        return _with_constants(name, x, given) if x.stage is _Stage.SCORES else None


def _of_two(name: str, x: _State, y: _State, along_keys: tuple[Label]) -> _State | None:
    """The state after subtracting the maximum from the scores, or dividing the exponentials by their total."""
    if len(x.layout) != len(y.layout) or any(
        a != b and (a != along_keys or b) for a, b in zip(x.layout, y.layout, strict=True)
    ):
        return None
    if (name, x.stage, y.stage) == ("sub", _Stage.SCORES, _Stage.SHIFT):
        return x._replace(is_shifted=True)
    is_normalised = (name, x.stage, y.stage) == ("div", _Stage.EXPONENTIALS, _Stage.TOTAL) and x.origin is y.origin
    return x._replace(stage=_Stage.WEIGHTS) if is_normalised else None


def _with_constants(name: str, x: _State, given: list[Any]) -> _State | None:
    """The state after scaling or masking the scores. `given` has None for them, and a `TwoValued` for the rest."""
    position = given.index(None)
    first = next((operand for operand in given if operand is not None), None)
    if first is None:
        return None
    if name in ("mul", "div") and not first.conditions and not x.conditions and (name == "mul" or position == 0):
        factor = float(first.yes) if name == "mul" else 1 / float(first.yes)
        return x._replace(scale=x.scale * factor) if 0 < factor < math.inf else None
    if name == "add" or (name == "sub" and position == 0):
        added = first if name == "add" else TwoValued(first.conditions, -first.yes, -first.no)
        return _masked(x, _holding(added, 0), added=True)
    if name == "select_n" and len(given) == 3 and position and not given[3 - position].conditions:
        seen = _holding(first, position - 1)
        return _masked(x, seen and seen._replace(no=given[3 - position].yes), added=False)
    return None


def _masked_again(x: _State, given: list[Any]) -> _State | None:
    """The weights with zeros for the keys that were hidden, which matters only to a query that sees none."""
    position = given.index(None)
    seen = _holding(given[0], position - 1) if len(given) == 3 and position else None
    is_zero = seen and not given[3 - position].conditions and given[3 - position].yes == 0
    return x._replace(is_masked_again=True) if seen and is_zero and seen.conditions == x.conditions else None


def _holding(array: TwoValued, value: float) -> TwoValued | None:
    """`array` in the form whose conditions hold where it equals `value`, or None if it has no such form."""
    found = array if array.yes == value else array.negated()
    return found if found and found.yes == value and (found.no != value or not found.conditions) else None


def _masked(x: _State, seen: TwoValued | None, *, added: bool) -> _State | None:
    """The state after a mask that lets the `seen` keys through. None if a kernel could not apply that mask."""
    if seen is None or not seen.conditions:
        return seen and x
    if not float(seen.no) <= _WEAKEST_FILL or x.is_shifted:
        return None
    fill = Fill(float(seen.no), added, seen.no.dtype)
    return x._replace(conditions=x.conditions + seen.conditions, fills=(*x.fills, fill))


def _is_jaxs_own(eqn: Any) -> bool:
    """Whether `eqn` is JAX's softmax, whose custom derivative is the true one. Anyone else's need not be."""
    return has_jaxs_own_rule(eqn) and eqn.params["jvp_jaxpr_fun"].debug_info.func_name == "_softmax_jvp"
