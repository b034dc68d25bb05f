"""Seeing, checking and choosing a plan."""

from jaxdist._inspect.auto import auto_plan
from jaxdist._inspect.verification import verify

__all__ = ["auto_plan", "verify"]
