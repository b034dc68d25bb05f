"""The source of Python's standard library as text to learn, and a small model's first weights, all in NumPy."""

import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data import Tree

WIDTH, LAYERS, LENGTH, ROWS = 64, 2, 32, 32
STEPS = 2592  # 20 bytes of text for each of the 133,120 parameters
HELD_OUT_ROWS = 8192

# These are not part of the library, or hold long generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "encodings"}


@functools.cache
def rows_of(split: str, length: int = LENGTH) -> np.ndarray:
    """Rows that do not overlap. One file in twenty is for "tuning", one for "test", and the rest for "training"."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in sorted(root.rglob("*.py")) if not _LEFT_OUT & set(file.relative_to(root).parts)]
    splits = ["tuning", *9 * ["training"], "test", *9 * ["training"]]
    text = b"".join(file.read_bytes() for index, file in enumerate(files) if splits[index % 20] == split)
    whole_rows = len(text) // (length + 1)
    return np.frombuffer(text, np.uint8, whole_rows * (length + 1)).reshape(whole_rows, -1).astype(np.int32)


def batches(seed: int) -> Iterator[np.ndarray]:
    """No row comes twice."""
    return iter(np.random.default_rng(seed).choice(rows_of("training"), (STEPS, ROWS), replace=False))


def held_out(split: str) -> np.ndarray:
    return np.random.default_rng(0).choice(rows_of(split), HELD_OUT_ROWS, replace=False)


def first_weights(seed: int, width: int = WIDTH) -> Tree:
    rng = np.random.default_rng(seed)

    def matrix(inputs: int, outputs: int, scale: float = 1.0) -> np.ndarray:
        return (rng.standard_normal((inputs, outputs)) * scale / inputs**0.5).astype(np.float32)

    def block() -> Tree:
        # Branches that start at zero let the model learn from the first step.
        inward = {"qkv": matrix(width, 3 * width), "up": matrix(width, 4 * width)}
        return inward | {"out": matrix(width, width, 0), "down": matrix(4 * width, width, 0)}

    ends = {"bytes": matrix(256, width), "positions": matrix(LENGTH, width, 0.2), "head": matrix(width, 256, 0.1)}
    return ends | {"blocks": [block() for _ in range(LAYERS)]}
