"""The table of JAX's primitives, with all that the library knows about each.

`describe(eqn)` looks one up. A primitive that is not listed is `UNKNOWN`, and the analyses assume the worst of it.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from jax.extend import core

from jaxdist._analysis import dim_rules
from jaxdist._analysis.dim_rules import DimGroups, Operation


class Kind(enum.Enum):
    """What a primitive computes."""

    UNKNOWN = enum.auto()
    COPY = enum.auto()  # the same numbers, perhaps in another type or shape
    ADD = enum.auto()
    LINEAR = enum.auto()  # any other linear function of its operands, such as a slice or a sum
    MULTIPLY = enum.auto()  # linear in each of two operands
    DIVIDE = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    COMPARE = enum.auto()  # less or greater
    TEST = enum.auto()  # equal, unequal or finite
    SELECT = enum.auto()
    SORT = enum.auto()
    NONLINEAR = enum.auto()
    GATHER = enum.auto()  # reads its first operand at the indices that the others give
    SCATTER = enum.auto()  # writes into its first operand at given indices
    SCATTER_ADD = enum.auto()
    IOTA = enum.auto()
    RANDOM = enum.auto()
    AXIS_INDEX = enum.auto()
    # These hold jaxprs.
    CALL = enum.auto()
    COND = enum.auto()
    WHILE = enum.auto()
    SCAN = enum.auto()
    SHARD_MAP = enum.auto()
    PALLAS = enum.auto()


class CollectiveKind(enum.Enum):
    """What a collective leaves on each device."""

    REDUCE = enum.auto()  # the same sum or extreme, whatever the order of the devices
    GATHER = enum.auto()  # the same array of everyone's values
    EXCHANGE = enum.auto()  # a different array on each device


@dataclasses.dataclass(frozen=True)
class Primitive:
    """One row of the table.

    Attributes:
        kind: What it computes.
        dim_rule: How dims pass through it.
        along: The dims along which it combines, moves or drops entries. They are those of its first operand, and if it
            keeps the rank, of all its arrays.
        linear_in: The operands in which it is linear, where its kind does not say.
        flops: For a matmul or a convolution, counts its floating-point operations. None for all others.
        collective: How it communicates, if it does.
        places_arrays: Whether it tells the compiler where an array lives.
        is_elementwise: Whether each entry of its result depends only on the operands' entries at the same position.
        is_plain_call: Whether it means no more than the jaxpr that it holds, so that it may be inlined.
        has_custom_derivative: Whether it is a call with rules of its own for differentiation.
    """

    kind: Kind
    dim_rule: Callable[[DimGroups, Operation], None] = dim_rules.dim_by_dim
    along: Callable[[Any], Iterable[int]] = lambda eqn: ()
    flops: Callable[[Any], int] | None = None
    linear_in: tuple[int, ...] = ()
    collective: CollectiveKind | None = None
    places_arrays: bool = False
    is_elementwise: bool = False
    is_plain_call: bool = False
    has_custom_derivative: bool = False

    @property
    def is_matmul(self) -> bool:
        return self.flops is not None

    @property
    def is_one_to_one(self) -> bool:
        """Whether each result depends on one operand alone."""
        return self.dim_rule is dim_rules.one_to_one

    @property
    def is_move(self) -> bool:
        """Whether the primitive only reshapes, transposes or broadcasts its operand."""
        return self.dim_rule in (dim_rules.broadcast, dim_rules.reshape, dim_rules.transpose)

    @property
    def is_linear(self) -> bool:
        """Whether the primitive is linear in all its operands together, so that it needs no residuals."""
        return self.kind in (Kind.COPY, Kind.ADD, Kind.LINEAR)

    @property
    def is_reduction(self) -> bool:
        return self.dim_rule is dim_rules.reduce

    @property
    def is_sum(self) -> bool:
        """Whether the primitive adds up entries along some dims: a plain sum, a matmul or a histogram."""
        is_plain_sum = self.is_reduction and self.kind is Kind.ADD
        return is_plain_sum or self.dim_rule is dim_rules.dot or self.kind is Kind.SCATTER_ADD

    @property
    def is_cheap(self) -> bool:
        """Whether the primitive is one pass of arithmetic over its operands, which XLA can fuse with its neighbours."""
        if self.is_matmul or self.collective or self.is_one_to_one:
            return False
        is_simple = self.kind in (Kind.MAX, Kind.MIN) or self.is_linear
        return is_simple or self.is_elementwise

    @property
    def is_costly(self) -> bool:
        """Whether the primitive may cost much more than one pass over its operands. A call costs what its body does."""
        costly_kinds = Kind.UNKNOWN, Kind.COND, Kind.WHILE, Kind.SCAN, Kind.SHARD_MAP, Kind.PALLAS, Kind.SORT
        return self.is_matmul or self.collective is not None or self.kind in costly_kinds


def describe(eqn: core.JaxprEqn) -> Primitive:
    return describe_primitive(eqn.primitive)


def describe_primitive(primitive: core.Primitive) -> Primitive:
    return _TABLE.get(primitive.name, UNKNOWN)


def _parameter(name: str) -> Callable[[Any], Iterable[int]]:
    """Reads the dims from a parameter of the equation, which holds one dim or several."""
    return lambda eqn: dims if isinstance(dims := eqn.params[name], Iterable) else [dims]


def _resized(eqn: Any) -> Iterable[int]:
    shapes = zip(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape, strict=True)
    return [dim for dim, (before, after) in enumerate(shapes) if before != after]


def _windowed(eqn: Any) -> Iterable[int]:
    steps = [
        eqn.params[name] for name in ("window_dimensions", "window_strides", "base_dilation") if name in eqn.params
    ]
    return [dim for dim, padding in enumerate(eqn.params["padding"]) if any(padding) or any(x[dim] > 1 for x in steps)]


def _drawn_from_one_key(eqn: Any) -> Iterable[int]:
    """Each key is split into one for each of its draws, by their positions."""
    return range(eqn.invars[0].aval.ndim, eqn.outvars[0].aval.ndim)


def _padded(eqn: Any) -> Iterable[int]:
    return [dim for dim, widths in enumerate(eqn.params["padding_config"]) if any(widths)]


def _updated(eqn: Any) -> Iterable[int]:
    shapes = zip(eqn.invars[0].aval.shape, eqn.invars[1].aval.shape, strict=True)
    return [dim for dim, (whole, part) in enumerate(shapes) if whole != part]


def _transformed(eqn: Any) -> Iterable[int]:
    return range(-len(eqn.params["fft_lengths"]), 0)


def _gathered(eqn: Any) -> Iterable[int]:
    return eqn.params["dimension_numbers"].start_index_map


def _scattered(eqn: Any) -> Iterable[int]:
    numbers, (target, _, updates) = eqn.params["dimension_numbers"], (var.aval.shape for var in eqn.invars)
    indexed = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    windows = zip((dim for dim in range(len(target)) if dim not in indexed), numbers.update_window_dims, strict=True)
    in_part = [dim for dim, window in windows if updates[window] != target[dim]]
    return sorted({*numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims, *in_part})


def _contracted(eqn: Any) -> Iterable[int]:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return contracted


def _every_dim(eqn: Any) -> Iterable[int]:
    return range(eqn.invars[0].aval.ndim)


def _convolved(eqn: Any) -> Iterable[int]:
    """Groups of features stay apart. That is how `vmap` gives each example a filter of its own."""
    _, features, *spatial = eqn.params["dimension_numbers"].lhs_spec
    return spatial if eqn.params["feature_group_count"] > 1 else [features, *spatial]


def _dot_flops(eqn: Any) -> int:
    summed = math.prod(eqn.invars[0].aval.shape[dim] for dim in _contracted(eqn))
    return 2 * summed * eqn.outvars[0].aval.size


def _ragged_dot_flops(eqn: Any) -> int:
    """Each entry of the left operand meets one group only, however many there are."""
    numbers, (left, right, _) = eqn.params["ragged_dot_dimension_numbers"], eqn.invars
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    taken = {*contracted, *batch, *numbers.rhs_group_dimensions}
    return 2 * left.aval.size * math.prod(size for dim, size in enumerate(right.aval.shape) if dim not in taken)


def _convolution_flops(eqn: Any) -> int:
    filters, numbers = eqn.invars[1].aval, eqn.params["dimension_numbers"]
    return 2 * math.prod(filters.shape[dim] for dim in numbers.rhs_spec[1:]) * eqn.outvars[0].aval.size


UNKNOWN = Primitive(Kind.UNKNOWN, dim_rules.unknown)

_NONLINEAR_FUNCTIONS = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt ceil clamp
    clz cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac
    integer_pow lgamma log log1p log2 log2p1 logistic mulhi nextafter not one_minus_square or polygamma
    population_count pow regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi xor zeta polynomial
"""
# These work entry by entry too, but an entry may be a key or several integers, and so take up a last dim.
_ON_KEYS_AND_BITS = """
    bitcast_convert_type random_clone random_fold_in random_seed random_split random_unwrap random_wrap threefry2x32
"""
_OTHER_CALLS = "composite compute_on custom_vmap_call jaxdist_kernel xla_metadata_call"
_elementwise = functools.partial(Primitive, is_elementwise=True)
_call = functools.partial(Primitive, Kind.CALL, dim_rules.unknown)
_ROWS = {
    # Elementwise operations.
    _NONLINEAR_FUNCTIONS: _elementwise(Kind.NONLINEAR),
    _ON_KEYS_AND_BITS: Primitive(Kind.NONLINEAR),
    "convert_element_type copy name pvary reduce_precision stop_gradient": _elementwise(Kind.COPY),
    "add add_any": _elementwise(Kind.ADD),
    "complex conj imag neg real sub": _elementwise(Kind.LINEAR),
    "mul": _elementwise(Kind.MULTIPLY),
    "div": _elementwise(Kind.DIVIDE),
    "max": _elementwise(Kind.MAX),
    "min": _elementwise(Kind.MIN),
    "ge gt le le_to lt lt_to": _elementwise(Kind.COMPARE),
    "eq eq_to is_finite ne": _elementwise(Kind.TEST),
    "select_n": _elementwise(Kind.SELECT),
    # Matmuls.
    "dot_general": Primitive(Kind.MULTIPLY, dim_rules.dot, _contracted, _dot_flops),
    "ragged_dot_general": Primitive(Kind.MULTIPLY, dim_rules.ragged_dot, _every_dim, _ragged_dot_flops),
    "conv_general_dilated": Primitive(Kind.MULTIPLY, dim_rules.convolution, _convolved, _convolution_flops),
    # Changes of shape.
    "broadcast_in_dim": Primitive(Kind.COPY, dim_rules.broadcast),
    "reshape squeeze": Primitive(Kind.COPY, dim_rules.reshape),
    "transpose": Primitive(Kind.LINEAR, dim_rules.transpose),
    "concatenate tile": Primitive(Kind.LINEAR),
    "pad": Primitive(Kind.LINEAR, along=_padded),
    "stack": Primitive(Kind.LINEAR, dim_rules.stack),
    "unstack": Primitive(Kind.LINEAR, dim_rules.unstack, _parameter("axis")),
    "slice split": Primitive(Kind.LINEAR, along=_resized),
    # Reductions, and other operations along a dim.
    "reduce_sum": Primitive(Kind.ADD, dim_rules.reduce, _parameter("axes")),
    "reduce_max reduce_or": Primitive(Kind.MAX, dim_rules.reduce, _parameter("axes")),
    "reduce_min reduce_and": Primitive(Kind.MIN, dim_rules.reduce, _parameter("axes")),
    "argmax argmin reduce_prod reduce_xor": Primitive(Kind.NONLINEAR, dim_rules.reduce, _parameter("axes")),
    "cumlogsumexp cummax cummin cumprod": Primitive(Kind.NONLINEAR, along=_parameter("axis")),
    "cumsum": Primitive(Kind.NONLINEAR, along=_parameter("axis"), linear_in=(0,)),
    "reduce_window reduce_window_max reduce_window_min": Primitive(Kind.NONLINEAR, along=_windowed),
    "reduce_window_sum select_and_gather_add select_and_scatter_add": Primitive(
        Kind.NONLINEAR, along=_windowed, linear_in=(0,)
    ),
    "top_k": Primitive(Kind.NONLINEAR, along=_parameter("axis")),
    "approx_top_k": Primitive(Kind.NONLINEAR, along=_parameter("reduction_dimension")),
    "fft": Primitive(Kind.NONLINEAR, along=_transformed, linear_in=(0,)),
    "rev": Primitive(Kind.NONLINEAR, along=_parameter("dimensions"), linear_in=(0,)),
    "sort": Primitive(Kind.SORT, along=_parameter("dimension")),
    # Indexing.
    "gather": Primitive(Kind.GATHER, dim_rules.gather, _gathered),
    "dynamic_slice": Primitive(Kind.GATHER, along=_resized),
    "dynamic_update_slice": Primitive(Kind.SCATTER, along=_updated, linear_in=(0, 1)),
    "scatter-max scatter-min scatter-mul": Primitive(Kind.SCATTER, dim_rules.scatter, _scattered),
    "scatter scatter-sub": Primitive(Kind.SCATTER, dim_rules.scatter, _scattered, linear_in=(0, 2)),
    "scatter-add": Primitive(Kind.SCATTER_ADD, dim_rules.scatter, _scattered),
    # Linear algebra on each matrix of a stack.
    "cholesky eigh lu qr svd": Primitive(Kind.NONLINEAR, dim_rules.each_matrix),
    "triangular_solve": Primitive(Kind.NONLINEAR, dim_rules.each_matrix, linear_in=(1,)),
    # Arrays from nothing.
    "iota": Primitive(Kind.IOTA, dim_rules.unrelated),
    "empty empty2 platform_index": Primitive(Kind.NONLINEAR, dim_rules.unrelated),
    "random_bits": Primitive(Kind.RANDOM),
    "random_gamma": Primitive(Kind.RANDOM, along=_drawn_from_one_key),
    "random_poisson rng_bit_generator rng_uniform": Primitive(Kind.RANDOM, dim_rules.unrelated),
    # Placement and communication.
    "optimization_barrier": Primitive(Kind.COPY, dim_rules.one_to_one),
    "device_put reshard sharding_constraint": Primitive(Kind.COPY, dim_rules.one_to_one, places_arrays=True),
    "axis_index": Primitive(Kind.AXIS_INDEX, dim_rules.unrelated),
    "psum psum_invariant": Primitive(Kind.LINEAR, collective=CollectiveKind.REDUCE),
    "pmax": Primitive(Kind.MAX, collective=CollectiveKind.REDUCE),
    "pmin": Primitive(Kind.MIN, collective=CollectiveKind.REDUCE),
    "all_gather all_gather_invariant": Primitive(Kind.LINEAR, dim_rules.unknown, collective=CollectiveKind.GATHER),
    "all_to_all reduce_scatter": Primitive(Kind.LINEAR, dim_rules.unknown, collective=CollectiveKind.EXCHANGE),
    "pbroadcast precv psend ragged_all_to_all": Primitive(
        Kind.UNKNOWN, dim_rules.unknown, collective=CollectiveKind.EXCHANGE
    ),
    "ppermute": Primitive(Kind.LINEAR, collective=CollectiveKind.EXCHANGE),
    # Control flow and kernels.
    "closed_call custom_partitioning eval_jaxpr jit remat2": _call(is_plain_call=True),
    "custom_jvp_call custom_vjp_call": _call(has_custom_derivative=True),
    _OTHER_CALLS: _call(),
    "cond": Primitive(Kind.COND),
    "while": Primitive(Kind.WHILE),
    "scan": Primitive(Kind.SCAN),
    "shard_map": Primitive(Kind.SHARD_MAP, dim_rules.shard_map, places_arrays=True),
    "pallas_call": Primitive(Kind.PALLAS, dim_rules.unknown),
    # The primitives with which Equinox writes the loops of Diffrax and its other libraries.
    "nonbatchable": Primitive(Kind.COPY),
    "select_if_vmap": _elementwise(Kind.SELECT),
    "vprim": Primitive(Kind.NONLINEAR, dim_rules.mapped),
    # cuDNN's attention.
    "dot_product_attention_fwd_wrapper": Primitive(Kind.UNKNOWN, dim_rules.cudnn_attention),
    "dot_product_attention_bwd_wrapper": Primitive(Kind.UNKNOWN, dim_rules.cudnn_attention_gradient),
}
_TABLE = {name: row for names, row in _ROWS.items() for name in names.split()}
