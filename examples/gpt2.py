"""Fine-tunes GPT-2 on a text file, under any plan, alone or in a job.

python examples/gpt2.py book.txt --plan pipeline --devices 3 --checkpoints run
jaxdist launch -n 2 examples/gpt2.py book.txt --plan fsdp --checkpoints run --steps 200
"""

import argparse
from pathlib import Path

import finetuning
import gpt2_model
import numpy as np
import optax
from tokenizers import Tokenizer

import jaxdist as jd


def read_rows(text: Path, folder: Path, length: int) -> np.ndarray:
    """The text as rows of `length + 1` tokens, each starting with the last token of the one before."""
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(finetuning.read_text(text)).ids
    if len(tokens) <= length:
        raise ValueError(f"{text} has {len(tokens)} tokens, but a row needs {length + 1}. Lower --length.")
    return np.lib.stride_tricks.sliding_window_view(np.array(tokens, np.int32), length + 1)[::length]


def main(args: argparse.Namespace) -> None:
    plan = finetuning.make_plan(args)
    model, params = gpt2_model.load(args.model)
    finetuning.check_length(args.length, longest=params.shapes["wpe"]["weight"].shape[0])
    rows = read_rows(args.text, params.folder, args.length)

    tx = optax.chain(jd.all_reduce(), optax.clip_by_global_norm(1.0), optax.adamw(args.learning_rate))
    trainer = jd.distribute(model.loss, tx, plan, accumulate=args.accumulate, precision=args.precision)
    finetuning.train(trainer, rows, args, params)


if __name__ == "__main__":
    main(finetuning.flags(__doc__, model="distilbert/distilgpt2").parse_args())
