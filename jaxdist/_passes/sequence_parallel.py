"""The pass that shards the tokens over `model` between the tensor-parallel matmuls.

Without it, every device along `model` holds the whole residual stream and repeats the norms, and a *row* matmul, whose
sum is sharded, ends in an all-reduce. With it, that matmul ends in a reduce-scatter, and the tokens are all-gathered
before the next *column* matmuls, whose results are sharded (Korthikanti et al., 2022, arxiv.org/abs/2205.05198). Both
travel in the matmuls' type, in both passes.

It adds only casts that the matmuls would make anyway, and sharding constraints. A wrong guess cannot change a number.
"""

import collections
import functools
import math
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from jaxdist._analysis.dim_rules import Dim, Dims, Operation
from jaxdist._analysis.follow_dims import follow_dims, with_weights
from jaxdist._analysis.jaxprs import Jaxpr
from jaxdist._collectives.axes import compiler_axes
from jaxdist._passes.options import PassOptions, TensorParallel
from jaxdist._passes.recompute_cheap import has_body_to_rewrite
from jaxdist._passes.rewrite import copy_of, equation_for, once_per_jaxpr, with_equations, with_inner_jaxprs
from jaxdist._plans.mesh import MODEL

# Elements of an activation. For a smaller one, two collectives in place of one cost more than they save.
LARGE_ACTIVATION = 2**20


class _Border(NamedTuple):
    """An activation that a column matmul reads, or that a row matmul gives.

    Attributes:
        operand: Its position among the matmul's operands, or None if it is the result.
        tokens: Its dim to shard.
        examples: Its dims that stem from the batch's rows, which the other axes shard.
    """

    operand: int | None
    tokens: int
    examples: frozenset[int]


def shard_tokens_between_matmuls(jaxpr: Jaxpr, options: PassOptions) -> Jaxpr:
    if options.tensor_parallel is None:
        return jaxpr
    borders, precision = _borders(jaxpr, options.tensor_parallel), options.precision
    traced: dict[Any, core.JaxprEqn] = {}

    def resharded(var: Any, border: _Border, dtypes: tuple[Any, Any], beside: core.JaxprEqn) -> core.JaxprEqn:
        if (key := (var.aval, border, dtypes)) not in traced:
            traced[key] = equation_for(jax.jit(functools.partial(_reshard, border, *dtypes)), [var], beside)
        return copy_of(traced[key], [var], beside)

    @once_per_jaxpr
    def rebuild(jaxpr: core.Jaxpr) -> core.Jaxpr:
        eqns: list[Any] = []
        gathered: dict[Any, core.Var] = {}  # Matmuls that share a copy also share the reduce-scatter of its cotangent.
        for eqn in jaxpr.eqns:
            if (border := borders.get(id(eqn))) is None:
                eqns.append(with_inner_jaxprs(eqn, rebuild) if has_body_to_rewrite(eqn) else eqn)
                continue
            (result,), operands = list[Any](eqn.outvars), list[Any](eqn.invars)
            half = precision.dtype if precision and precision.takes(eqn) else None
            if border.operand is None:
                summed, dtype = core.Var(result.aval), result.aval.dtype
                eqns.append(eqn.replace(outvars=[summed]))
                eqns.append(resharded(summed, border, (half or dtype, dtype), eqn).replace(outvars=[result]))
                continue
            var = operands[border.operand]
            dtype = half or var.aval.dtype
            if (key := (var, border.tokens, dtype)) not in gathered:
                eqns.append(resharded(var, border, (dtype, dtype), eqn))
                gathered[key] = eqns[-1].outvars[0]
            operands[border.operand] = gathered[key]
            eqns.append(eqn.replace(operands, params=eqn.params | {"preferred_element_type": result.aval.dtype}))
        return with_equations(jaxpr, eqns)

    return rebuild(jaxpr)


def _reshard(border: _Border, sent_as: Any, dtype: Any, x: jax.Array) -> jax.Array:
    """All-gathers an operand's tokens, or reduce-scatters those of a result. The transpose of each is the other.

    It takes both constraints. Given only the sharded one, XLA would move the weights in place of the activations.
    """
    whole = [jax.P.UNCONSTRAINED if dim in border.examples else None for dim in range(x.ndim)]
    sharded = [MODEL if dim == border.tokens else axis for dim, axis in enumerate(whole)]
    x = x.astype(sent_as)
    for spec in (whole, sharded) if border.operand is None else (sharded, whole):
        x = lax.with_sharding_constraint(x, jax.P(*spec))
    return x.astype(dtype)


def _borders(jaxpr: Jaxpr, given: TensorParallel) -> dict[int, _Border | None]:
    """The border of each column or row matmul, by the equation's id."""
    devices, arguments = compiler_axes()[MODEL], with_weights(jaxpr, len(given.dims))
    operations = follow_dims(jaxpr, arguments, devices).operations
    sharded = {arguments[i].dims[dim].group for i, dim in enumerate(given.dims) if dim is not None}
    examples = {arguments[i].dims[0].group for i in given.batch}

    def is_sharded(x: Dims) -> bool:
        return any(dim.group in sharded for dim in x.dims)

    def border_of(op: Operation) -> _Border | None:
        activations = [i for i, x in enumerate(op.operands) if not x.weights]
        if len(activations) != 1 or not is_sharded(weight := op.operands[1 - activations[0]]):
            return None
        operand, result = op.operands[activations[0]], op.results[0]
        if is_sharded(operand) == is_sharded(result):
            return None
        position, x = (None, result) if is_sharded(operand) else (activations[0], operand)
        taken = examples | {dim.group for dim in weight.dims}
        candidates: list[Dim] = [dim for dim in x.dims if dim.group not in taken and dim.size % devices == 0]
        # Without a border at an adapter's narrow activation, its wide one would be sharded by tokens and then moved.
        largest = max(math.prod(dim.size for dim in side.dims) for side in (operand, result))
        if not candidates or largest < LARGE_ACTIVATION:
            return None
        tokens = x.dims.index(max(candidates, key=lambda dim: dim.size))
        # A dim of one row is in no group.
        rows = frozenset(i for i, dim in enumerate(x.dims) if dim.group in examples or dim.size == 1)
        return _Border(position, tokens, rows)

    found = collections.defaultdict(set)
    for op in operations:
        if op.eqn.primitive.name == "dot_general":
            found[id(op.eqn)].add(border_of(op))
    # Layers share equations, so one is rewritten only if all its uses agree.
    return {key: borders.pop() for key, borders in found.items() if len(borders) == 1}
