"""Optax transformations over a named axis."""
