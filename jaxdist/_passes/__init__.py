"""The passes: each changes a jaxpr in one way."""
