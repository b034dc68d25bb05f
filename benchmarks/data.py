"""The workloads as NumPy arrays, which JAX and PyTorch both start from."""

import numpy as np

RATE, DECAY, HEADS, EXPERTS = 1e-3, 1e-4, 4, 32
Tree = dict

# For learning from text, rather than for timing one batch, AdamW needs a gentler rate that starts slowly.
TEXT_RATE, TEXT_B2, WARM_UP_STEPS = 5e-4, 0.95, 32


def _dense(rng: np.random.Generator, inputs: int, outputs: int, scale: float = 0.02) -> Tree:
    return {"weight": rng.normal(0, scale, (inputs, outputs)).astype("float32"), "bias": np.zeros(outputs, "float32")}


def _norm(width: int) -> Tree:
    return {"weight": np.ones(width, "float32"), "bias": np.zeros(width, "float32")}


def mlp(layers: int = 100, width: int = 100, rows: int = 64) -> tuple[Tree, Tree]:
    """Many small leaves: 200 of them, with 1.0M parameters."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, rows, width)).astype("float32")
    return {"blocks": [_dense(rng, width, width, 0.1 / width**0.5) for _ in range(layers)]}, {"x": x, "y": y}


def gpt(layers: int = 3, width: int = 256, rows: int = 8, length: int = 64, vocab: int = 1024) -> tuple[Tree, Tree]:
    """A few large leaves, with 2.9M parameters."""
    rng = np.random.default_rng(0)
    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [
        {name: _dense(rng, *shape) for name, shape in shapes.items()} | {"norm1": _norm(width), "norm2": _norm(width)}
        for _ in range(layers)
    ]
    tables = {"tokens": _dense(rng, vocab, width)["weight"], "positions": _dense(rng, length, width)["weight"]}
    text = rng.integers(vocab, size=(rows, length + 1), dtype="int32")
    params = tables | {"blocks": blocks, "norm": _norm(width), "head": _dense(rng, width, vocab)}
    return params, {"x": text[:, :-1].copy(), "y": text[:, 1:].copy()}


def mixture(
    skew: float = 0.0, is_even: bool = True, layers: int = 2, width: int = 128, tokens: int = 4096
) -> tuple[Tree, Tree]:
    """32 experts, of which each token takes two. `skew` is the router's bias for the first four.

    If `is_even`, the router's columns are orthonormal, so that without a bias all experts are equally likely. Otherwise
    they are plain normal numbers, as at the start of training.
    """
    rng, bias = np.random.default_rng(0), np.float32(skew) * (np.arange(EXPERTS) < 4)

    def block() -> Tree:
        up, down = (rng.normal(0, 0.02, (EXPERTS, *shape)) for shape in ((width, 4 * width), (4 * width, width)))
        draws = rng.normal(size=(width, EXPERTS))
        router = np.float32(np.linalg.qr(draws).Q if is_even else draws / width**0.5)
        return {"router": {"weight": router, "bias": bias}, "up": np.float32(up), "down": np.float32(down)}

    x, y = rng.normal(size=(2, tokens, width)).astype("float32")
    return {"blocks": [block() for _ in range(layers)]}, {"x": x, "y": y}


def text(file: str) -> tuple[list[Tree], Tree]:
    """The GPT's batches to train on and its held-out batch, from the rows that `time_to_loss.py` has saved."""

    def shifted(rows: np.ndarray) -> Tree:
        return {"x": rows[:, :-1].copy(), "y": rows[:, 1:].copy()}

    with np.load(file) as saved:
        return [shifted(rows) for rows in saved["training"]], shifted(saved["held_out"])


WORKLOADS = {"mlp": mlp, "gpt": gpt, "long": lambda: gpt(rows=4, length=1024, vocab=16_384)}
WORKLOADS |= {"mixture": lambda: mixture(is_even=False), "even": mixture, "skewed": lambda: mixture(skew=5.0)}

# The steps between two averages, for the contenders that train in rounds.
PERIODS = {"local": 16, "local_64": 64, "local_2_bits": 18, "diloco_4_bits": 16, "diloco_2_bits": 18}
