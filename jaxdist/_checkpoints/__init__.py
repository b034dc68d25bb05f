"""Saving a training state, and opening it again under any plan."""

from jaxdist._checkpoints.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
