"""The passes, each of which rewrites a jaxpr in one way. `order.py` lists those that run on every forward pass."""
