"""Recognizes segment ids that are made from packed positions, as Transformers makes them."""

from typing import Any

from jax.extend import core

from jaxdist._analysis.flat import Flat
from jaxdist._analysis.jaxprs import shape_of
from jaxdist._analysis.primitives import describe


def positions_behind(ids: Any, program: Flat) -> core.Var | None:
    """`positions`, if `ids` is `cumsum(diff(positions, prepend=anything) != 1)` along the last dim.

    Among tokens with equal ids, those positions then count up by one.
    """
    flat = Flat([], program.constants, program.equations_for([ids]), [ids])
    flat.inline_calls(lambda eqn: describe(eqn).is_plain_call)
    last = ids.aval.ndim - 1

    def made_by(atom: Any, name: str) -> Any:
        eqn = flat.maker(atom)
        return eqn if eqn and eqn.primitive.name == name else None

    def is_one(atom: Any) -> bool:
        return isinstance(atom, core.Literal) and atom.val == 1

    def sliced_from(atom: Any, start: int) -> Any:
        """The array whose entries from `start` on, along the last dim, `atom` holds."""
        if (product := made_by(atom, "mul")) and is_one(product.invars[1]):
            atom = product.invars[0]
        eqn = made_by(atom, "slice")
        fits = eqn and not eqn.params["strides"] and tuple(eqn.params["start_indices"]) == (*[0] * last, start)
        return eqn.invars[0] if fits else None

    total = made_by(flat.results[0], "cumsum")
    count = total and total.params["axis"] == last and made_by(total.invars[0], "convert_element_type")
    breaks = count and not total.params["reverse"] and made_by(count.invars[0], "ne")
    steps = breaks and is_one(breaks.invars[1]) and made_by(breaks.invars[0], "sub")
    if not steps or ids.aval.dtype.itemsize < 4:
        return None
    later, earlier = sliced_from(steps.invars[0], 1), sliced_from(steps.invars[1], 0)
    joined = later is earlier and made_by(later, "concatenate")
    if not joined or joined.params["dimension"] != last or len(joined.invars) != 2:
        return None
    first, positions = joined.invars
    is_like_ids = (shape_of(positions), positions.aval.dtype) == (shape_of(ids), ids.aval.dtype)
    return positions if is_like_ids and shape_of(first)[last] == 1 else None
