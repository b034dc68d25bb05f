"""The arguments of `distribute`."""

import dataclasses

import optax

from jaxdist._loss import LossFn
from jaxdist._plans.plan import Plan


@dataclasses.dataclass(frozen=True)
class Recipe:
    loss_fn: LossFn
    tx: optax.GradientTransformation
    plan: Plan
    eval_fn: LossFn
    accumulate: int
    precision: str | None
