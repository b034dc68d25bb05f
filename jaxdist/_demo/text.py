"""Text as rows of bytes."""

from pathlib import Path
from pydoc_data import topics

import numpy as np

from jaxdist._demo.model import LENGTH

SHORTEST = 10 * (LENGTH + 1)


def load(path: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The bytes to train on, and the last tenth, held out. By default, of Python's language reference."""
    if path is None:
        data = "\n".join(dict.fromkeys(topics.topics.values())).encode()
    else:
        try:
            data = path.expanduser().read_text(encoding="utf-8-sig").encode()
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not in UTF-8: {error}. Save it again in that encoding.") from None
    if len(data) < SHORTEST:
        raise ValueError(f"{path} has {len(data)} bytes, but the demo needs {SHORTEST} or more. Give it a longer text.")
    text, boundary = np.frombuffer(data, np.uint8), len(data) - len(data) // 10
    return text[:boundary], text[boundary:]


def draw(text: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` rows, each with one byte more than the model reads."""
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(count, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def unigram_entropy(text: np.ndarray) -> float:
    """In nats per byte: the loss of the best model that ignores what came before."""
    shares = np.unique(text, return_counts=True)[1] / text.size
    return float((shares * np.log(1 / shares)).sum())


def printable(text: bytes, encoding: str = "utf-8") -> str:
    """Decodes `text`, and replaces control characters and any characters that the terminal's `encoding` lacks."""
    plain = "".join(c if c.isprintable() or c == "\n" else " " for c in text.decode(errors="replace"))
    return plain.encode(encoding, "replace").decode(encoding)
