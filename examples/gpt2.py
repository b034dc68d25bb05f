"""Fine-tunes GPT-2 on a text file, under any plan, alone or in a job.

python examples/gpt2.py book.txt --plan pipeline --devices 3 --checkpoints run
jaxdist launch -n 2 examples/gpt2.py book.txt --plan fsdp --checkpoints run --steps 200
"""

import argparse
import contextlib
import functools
from pathlib import Path

import gpt2_model
import grain
import huggingface_hub
import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import jaxdist as jd

PLANS = {
    "data": jd.data_parallel,
    "fsdp": jd.fully_sharded,
    "model": jd.model_parallel,
    "pipeline": jd.pipeline_parallel,
    "hybrid": functools.partial(jd.hybrid_parallel, stage=2, model=2),  # the other devices become replicas
}


def fetch(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=files))


def read_rows(text: Path, folder: Path, length: int) -> np.ndarray:
    """The text as rows of `length + 1` tokens, each starting with the last token of the one before."""
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text(encoding="utf-8")).ids
    if len(tokens) <= length:
        raise ValueError(f"{text} has {len(tokens)} tokens, but a row needs {length + 1}. Lower --length.")
    return np.lib.stride_tricks.sliding_window_view(np.array(tokens, np.int32), length + 1)[::length]


def local_batches(rows: np.ndarray, plan: jd.Plan, size: int, position: int) -> grain.IterDataset:
    """This process's part of each batch, from `position` on. A batch has the same rows under every plan."""
    index, count = plan.data_shard()
    if size % count:
        raise ValueError(f"--batch {size} cannot be cut into {count} equal shards. Use a multiple of {count}.")
    stream = grain.MapDataset.source(rows).shuffle(seed=0).repeat()
    return stream[position + index :: count].batch(size // count).to_iter_dataset()


def train(args: argparse.Namespace) -> None:
    say = functools.partial(print, flush=True) if jax.process_index() == 0 else lambda _: None
    plan, folder = PLANS[args.plan](), fetch(args.model)
    model, params = gpt2_model.load(folder)
    if args.length > (longest := len(params["wpe"]["weight"])):
        raise ValueError(f"--length {args.length} is beyond the model's {longest} positions. Use {longest} or less.")
    rows = read_rows(args.text, folder, args.length)

    loss_fn = jd.staged_loss(model.embed, model.block, model.loss, blocks="h")
    tx = optax.chain(jd.all_reduce(), optax.clip_by_global_norm(1.0), optax.adamw(args.learning_rate))
    trainer = jd.distribute(loss_fn, tx, plan)
    example = jax.ShapeDtypeStruct((args.batch, args.length + 1), rows.dtype)
    state, position = trainer.init(params, batch=example), 0
    say(trainer.report(state, example) if args.report else plan)

    with jd.Checkpointer(args.checkpoints) if args.checkpoints else contextlib.nullcontext() as checkpointer:
        if checkpointer and checkpointer.latest_step() is not None:
            state, position = checkpointer.restore(state), checkpointer.metadata()["position"]
            say(f"Resumed after step {state.step}, at row {position}")
        steps = range(int(state.step) + 1, args.steps + 1)
        for step, batch in zip(steps, local_batches(rows, plan, args.batch, position), strict=False):
            state, metrics = trainer.step(state, plan.shard_batch(batch, local=True))
            position += args.batch
            say(f"step {step}: loss {metrics['loss']:.6f}")
            if checkpointer and (step % args.save_every == 0 or step == args.steps):
                checkpointer.save(state, metadata={"position": position})


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too small. Use 1 or more.")
    return int(text)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--plan", choices=PLANS, default="data", help="hybrid needs a multiple of 4 devices")
    parser.add_argument("--devices", type=count, help="simulate this many; by default, use those that JAX finds")
    parser.add_argument("--steps", type=count, default=100, help="in all, with those before a resume")
    parser.add_argument("--batch", type=count, default=12, help="rows in a step, over all devices")
    parser.add_argument("--length", type=count, default=64, help="tokens in a row")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and to resume from")
    parser.add_argument("--save-every", type=count, default=50, help="steps between checkpoints")
    parser.add_argument("--report", action="store_true", help="print each device's memory and traffic")
    args = parser.parse_args(argv)
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file. Give the path of the text to train on.")
    return args


if __name__ == "__main__":
    args = parse()
    if args.devices:
        jd.simulate_devices(args.devices)
    jd.initialize()
    train(args)
