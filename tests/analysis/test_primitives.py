"""What the table says of a primitive is a claim. Each is held to the operation itself."""

import collections
import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.extend import core

from jaxdist._analysis import dim_rules
from jaxdist._analysis.derivatives import linear_operands
from jaxdist._analysis.dim_rules import Dims
from jaxdist._analysis.follow_dims import follow_dims
from jaxdist._analysis.jaxprs import as_function, bind_primitive, equations, shape_of
from jaxdist._analysis.primitives import _TABLE, CollectiveKind, Kind, describe
from jaxdist._analysis.row_analysis import RowAnalysis
from jaxdist._analysis.row_jaxpr import narrowed
from jaxdist._analysis.row_rules import SHARED, RowFact, RowRole
from jaxdist._common.trees import is_key
from jaxdist._passes.replay import Part, Replay
from tests.analysis import operations
from tests.analysis.operations import CALLS, COLLECTIVES, CONTROL_FLOW, CUDNN, ELEMENTWISE, ON_DIMS, UNDEFINED, X
from tests.kernels.real_wrapper import cudnn_here

pytestmark = [pytest.mark.cpu_only, pytest.mark.devices(2)]
FUNCTIONS = ELEMENTWISE | ON_DIMS | CONTROL_FLOW | CUDNN | {name: [(fn, X)] for name, fn in CALLS.items()}


def in_this_jax(names):
    return pytest.mark.parametrize("name", [name for name in names if name in operations.PRIMITIVES])


def test_every_primitive_has_a_check():
    """But for those of which the table says only that they communicate, in any way."""
    unchecked = [_TABLE[name] for name in _TABLE.keys() - {*FUNCTIONS, *COLLECTIVES, *UNDEFINED}]
    claims = {(x.kind, x.dim_rule, x.collective, x.linear_in) for x in unchecked}
    assert claims == {(Kind.UNKNOWN, dim_rules.unknown, CollectiveKind.EXCHANGE, ())}


def isolated(name, fn, *arguments):
    """The first call of the primitive in `fn`, as a program of its own, and the operands that it gets."""

    def calls(eqn):
        inner = (x for jaxpr in core.jaxprs_in_params(eqn.params) for x in equations(jaxpr))
        return any(x.primitive.name == name for x in (eqn, *inner))

    closed = jax.make_jaxpr(fn)(*arguments)
    position, eqn = next((i, eqn) for i, eqn in enumerate(closed.eqns) if calls(eqn))
    operands = list(arguments)
    if list(eqn.invars) != list(closed.jaxpr.invars):
        info = closed.jaxpr.debug_info._replace(result_paths=None)
        before = closed.jaxpr.replace(eqns=closed.eqns[:position], outvars=eqn.invars, debug_info=info)
        operands = jax.jit(lambda *xs: jax.core.eval_jaxpr(before, closed.consts, *xs))(*arguments)
    if eqn.primitive.name != name:
        return isolated(name, as_function(next(core.jaxprs_in_params(eqn.params))), *operands)
    return jax.make_jaxpr(lambda *xs: bind_primitive(eqn.primitive, *xs, **eqn.params))(*operands), operands


def row_claims(program, operands, whole):
    """For each dim that is said to keep its rows apart: the results of two parts, and those of the whole."""
    arrays = [*program.in_avals, *program.out_avals]
    for position, dim, rows in ((i, d, n) for i, x in enumerate(arrays) for d, n in enumerate(x.shape) if n > 1):
        facts = [RowFact(RowRole.ROWS, dim) if i == position else SHARED for i in range(len(arrays))]
        reading = RowAnalysis(rows, is_differentiated=False).read(program, facts[: len(operands)])
        wanted = reading.results if position < len(operands) else tuple(facts[len(operands) :])
        reading = reading if reading.cause else narrowed(reading, wanted, [True] * len(operands))
        if reading.cause or set(reading.row_eqns[-1].operands + reading.row_eqns[-1].results) <= {SHARED}:
            continue
        # The parts have their rows in another order, and one may have a single row.
        order = np.roll(np.arange(rows), 1)
        parts = np.split(order, [4 if reading.row_eqns[-1].eqn.primitive.name == "shard_map" and rows > 4 else 1])

        def taken(x, fact, part, rows=rows):
            positions = (np.arange(fact.outer)[:, None, None] * rows + part[:, None]) * fact.inner + np.arange(
                fact.inner
            )
            return x[(slice(None),) * fact.dim + (positions.ravel(),)] if fact.role is RowRole.ROWS else x

        terms = []
        for part in parts:
            own = [taken(x, fact, part) for x, fact in zip(operands, reading.arguments, strict=True)]
            terms.append(Replay(Part(jnp.asarray(part), is_first=jnp.asarray(part is parts[0]))).run(reading, own))
        for expected, fact, first, second in zip(whole, reading.results, *terms, strict=True):
            join = {RowRole.SUM: jnp.add, RowRole.MAX: jnp.maximum, RowRole.MIN: jnp.minimum}.get(fact.role)
            found = [join(first, second)] if join else [first, second]
            yield (
                f"rows at dim {dim} of array {position}",
                found,
                [taken(expected, fact, x) for x in parts][: len(found)],
            )


def dim_claims(program, operands, whole, run):
    """Dims that may be split together may also be reordered together, as no device knows which entries it has."""
    arguments = [Dims.of(aval) for aval in program.in_avals]
    groups = follow_dims(program, arguments, 1)
    if describe(program.eqns[-1]).kind in (Kind.CALL, Kind.COND, Kind.WHILE, Kind.SCAN):
        return  # They are entered, and the dims pass through what they hold.
    (operation,) = groups.operations
    arrays, members = [*operation.operands, *operation.results], collections.defaultdict(list)
    for position, x in enumerate(arrays):
        for dim, node in enumerate(x.dims):
            members[node.group].append((position, dim))
    along = [arrays[0].dims[dim] for dim in describe(operation.eqn).along(operation.eqn) if dim < len(arrays[0].dims)]
    along += operation.results[0].dims[len(arrays[0].dims) :] if operation.eqn.primitive.name == "random_gamma" else ()
    left_out = {node.group for node in (*along, *(node for node, _ in groups.obstacles))}
    for group, places in members.items():
        sizes = {arrays[position].dims[dim].size for position, dim in places}
        if group in left_out or sizes != {group.size} or len(places) < 2 or places[0][0] >= len(operands):
            continue
        reordered = [*operands, *whole]
        for position, dim in places:
            reordered[position] = reordered[position][(slice(None),) * dim + (np.roll(np.arange(group.size), 1),)]
        yield f"the dims {places}", run(*reordered[: len(operands)]), reordered[len(operands) :]


def linear_claims(eqn, operands, whole, run):
    """`f(x) = f(x - y) + f(y)` for some other `y`. Integers wrap around on the way."""
    for positions in linear_operands(eqn):
        others = {i: 3 * jnp.flip(operands[i]) + 1 for i in positions}
        first = run(*(x - others[i] if i in others else x for i, x in enumerate(operands)))
        second = run(*(others.get(i, x) for i, x in enumerate(operands)))
        yield f"linear in {list(positions)}", [x + y for x, y in zip(first, second, strict=True)], whole


def shape_claims(eqn, operands, whole, run):
    """An elementwise operation commutes with reordering all its arrays alike, and a move only copies entries."""
    if describe(eqn).is_elementwise:
        yield "elementwise", run(*map(jnp.flip, operands)), list(map(jnp.flip, whole))
    if describe(eqn).is_move:
        yield "a move", run(jnp.sin(operands[0])), [jnp.sin(whole[0])]


def held(claims, *operands):
    """Runs all the claims in one program, and gives their names."""
    names = []

    def pairs(operands):
        for name, *both in claims(*operands):
            names.append(name)
            yield jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, both)

    results = jax.jit(lambda *operands: list(pairs(operands)))(*operands)
    for name, (found, expected) in zip(names, results, strict=True):
        for x, y in zip(found, expected, strict=True):
            rounding = 64 * jnp.finfo(x.dtype).eps.item() if jnp.issubdtype(x.dtype, jnp.inexact) else 0
            np.testing.assert_allclose(np.asarray(x, complex), np.asarray(y, complex), rounding, rounding, err_msg=name)
    return names


def context_for(name):
    if name == "reshard":
        return jax.set_mesh(operations.mesh(jax.sharding.AxisType.Explicit))
    return cudnn_here() if name in CUDNN else contextlib.nullcontext()


@pytest.mark.exhaustive
@in_this_jax(FUNCTIONS)
def test_rows_dims_and_linearity(name):
    checked = []
    with context_for(name):
        for case in FUNCTIONS[name]:
            program, operands = isolated(name, *case)

            def claims(*arrays, program=program):
                run = as_function(program)
                whole = run(*arrays)
                yield from row_claims(program, arrays, whole)
                yield from dim_claims(program, arrays, whole, run)
                yield from linear_claims(program.eqns[-1], arrays, whole, run)
                yield from shape_claims(program.eqns[-1], arrays, whole, run)

            checked += held(claims, *operands)
    claims_nothing = _TABLE[name].dim_rule in (dim_rules.unknown, dim_rules.unrelated)
    assert checked or claims_nothing


@in_this_jax(CALLS)
def test_a_call_computes_its_body(name):
    program, operands = isolated(name, CALLS[name], X)
    body = next(core.jaxprs_in_params(program.eqns[-1].params))
    np.testing.assert_allclose(*(jax.jit(as_function(jaxpr))(*operands) for jaxpr in (program, body)), rtol=1e-6)


@in_this_jax(UNDEFINED)
def test_what_is_undefined_is_not_cut(name):
    program, operands = isolated(name, *UNDEFINED[name][0])
    assert not held(lambda: row_claims(program, operands, None))
    assert not linear_operands(program.eqns[-1])


@in_this_jax(COLLECTIVES)
def test_a_collective(name):
    fn, is_checked = COLLECTIVES[name]
    options = {"mesh": operations.mesh(), "in_specs": P("i"), "out_specs": P("i"), "check_vma": is_checked}

    def on_both_devices(x):
        return jax.shard_map(lambda x: fn(x[0])[None], **options)(jnp.stack([x, -2 * x]))

    eqn = next(x for x in equations(jax.make_jaxpr(on_both_devices)(X)) if x.primitive.name == name)
    first, second = jax.jit(on_both_devices)(X)
    is_same = (
        describe(eqn).collective in (CollectiveKind.REDUCE, CollectiveKind.GATHER) or describe(eqn).kind is Kind.COPY
    )
    assert np.array_equal(first, second) == is_same
    if describe(eqn).collective:
        held(lambda: linear_claims(eqn, [X], [on_both_devices(X)], lambda x: [on_both_devices(x)]))
    if describe(eqn).collective and describe(eqn).dim_rule is dim_rules.dim_by_dim:
        assert shape_of(eqn.outvars[0]) == X.shape
        np.testing.assert_array_equal(jax.jit(on_both_devices)(X[::-1, ::-1])[0], first[::-1, ::-1])
