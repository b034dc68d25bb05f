"""The optional passes, which only save time or memory. One that fails on a program is skipped, with a warning."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from jaxdist._common.checks import warn

T = TypeVar("T")

OPTIONAL_PASSES = "fuse", "split", "recompute", "constrain", "float8", "owners"
FUSE, SPLIT, RECOMPUTE, CONSTRAIN, FLOAT8, OWNERS = OPTIONAL_PASSES
Skipped: TypeAlias = Mapping[str, str]  # for each pass that a program goes without, the reason

# Users and the tests know the warning by these words.
OUR_FAULT = "This is a fault of jaxdist"


def without_failing_passes(build: Callable[[Skipped], T], skipped: Skipped) -> T:
    """Returns `build(skipped)`. If that raises, builds again with as few more passes skipped as possible.

    An error that stays without all of them is the program's own, and is raised.
    """
    try:
        return build(skipped)
    except Warning:  # The user has turned warnings into errors.
        raise
    except Exception as error:
        if not (suspects := [name for name in OPTIONAL_PASSES if name not in skipped]):
            raise
        failure = error

    first_line, *_ = str(failure).strip().splitlines() or [""]
    summary = f"{type(failure).__name__}: {first_line}"
    reason = f"it raised {summary}"
    culprits = dict.fromkeys(suspects, reason)
    result = build({**skipped, **culprits})
    for name in suspects:
        fewer = {other: reason for other in culprits if other != name}
        with contextlib.suppress(Exception):  # If it raises, this pass is one of those that fail.
            if fewer:
                result, culprits = build({**skipped, **fewer}), fewer
    warn(
        f"The pass {' and '.join(map(repr, culprits))} failed on this program, with {summary}. The program runs "
        f"without it and gives the right results, but may need more time or memory. {OUR_FAULT}, so please "
        f"report it. To silence this, give distribute skip_passes={tuple(culprits)}."
    )
    return result
