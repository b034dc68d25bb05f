"""How far arrays are from what was expected, beyond what rounding explains."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxdist._trees import PyTree, is_key, named_leaves

Arrays = Mapping[str, np.ndarray]


class Comparison(NamedTuple):
    """Arrays by name beside those expected. `noise` is the distance that rounding alone could put between them."""

    actual: Arrays
    expected: Arrays
    noise: Mapping[str, float]
    rtol: float

    def errors(self) -> dict[str, float]:
        """Each array's distance as a share of its norm, which counts as no less than `noise / rtol`. Worst first."""
        errors = {}
        for name, actual in self.actual.items():
            expected = self.expected[name]
            distance, size = norm(actual - expected), max(norm(expected), self.noise.get(name, 0) / self.rtol)
            errors[name] = distance / size if size and np.isfinite(distance) else np.inf if distance else 0.0
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def worst(self) -> float:
        return max(self.errors().values(), default=0.0)

    def holds(self) -> bool:
        return self.worst() <= self.rtol

    def factor(self) -> float | None:
        """The one number by which all the arrays are off, if there is one."""
        size = sum(norm(self.expected[name]) ** 2 for name in self.actual)
        if not size:
            return None
        factor = float(sum(np.vdot(self.expected[name], x).real for name, x in self.actual.items()) / size)
        scaled = {name: factor * x for name, x in self.expected.items()}
        noise = {name: abs(factor) * x for name, x in self.noise.items()}
        return factor if self._replace(expected=scaled, noise=noise).holds() else None

    def require(self, what: str, cause: str) -> float:
        """The worst error. If that is too large, raises with the worst leaves and the likely `cause`."""
        wrong = [(name, error) for name, error in self.errors().items() if error > self.rtol]
        if not wrong:
            return self.worst()
        lines = [f"  {name}: off by {f'{error:.1%}' if error < np.inf else 'any measure'}" for name, error in wrong[:5]]
        lines += [f"  and {len(wrong) - 5} more"] * (len(wrong) > 5)
        raise AssertionError("\n".join([f"{what}, beyond rtol={self.rtol:.2g}:", *lines, f"Likely cause: {cause}"]))


def arrays(**trees: PyTree) -> Arrays:
    """The leaves that are numbers, by path, wide enough that comparing them adds no error."""
    leaves = [(name, np.asarray(x)) for name, x in named_leaves(trees) if not is_key(x) and np.size(x)]
    return {name: x.astype(complex if np.iscomplexobj(x) else float) for name, x in leaves}


def norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(np.ravel(x)))
