"""PyTorch modules as pure functions of JAX arrays. Only `model.py` may be imported without PyTorch."""
