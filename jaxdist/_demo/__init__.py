"""A small language model, trained through the public API alone. Copy it."""
