"""What the fine-tuning examples share: the flags, the plans, and a loop that resumes."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grain
import jax
from chex import ArrayTree

import jaxdist as jd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Watcher = Callable[[int, jd.TrainState, dict[str, Any]], None]  # It is given each step, with its state and metrics.
PLANS = {
    "data": jd.data_parallel,
    "fsdp": jd.fully_sharded,
    "model": jd.model_parallel,
    "pipeline": jd.pipeline_parallel,
    "sequence": functools.partial(jd.hybrid_parallel, sequence=-1),  # for rows that are too long for one device
    "hybrid": functools.partial(jd.hybrid_parallel, stage=2, model=2),  # the other devices become replicas
}


def flags(description: str, *, data: str) -> argparse.ArgumentParser:
    """The common flags. `data` describes the file to train on."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=text_file, help=data)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--plan", choices=PLANS, default="data", help="hybrid needs a multiple of 4 devices")
    parser.add_argument("--devices", type=count, help="simulate this many; by default, use those that JAX finds")
    parser.add_argument("--precision", choices=["bfloat16", "float16"], help="of the matmuls; float32 by default")
    parser.add_argument("--steps", type=count, default=100, help="in all, with those before a resume")
    parser.add_argument("--batch", type=count, default=12, help="rows in a step, over all devices")
    parser.add_argument("--accumulate", type=count, help="microbatches in a step; by default, as memory asks")
    parser.add_argument("--length", type=count, default=64, help="tokens in a row")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and to resume from")
    parser.add_argument("--save-every", type=count, default=50, help="steps between checkpoints")
    parser.add_argument("--report", action="store_true", help="print each device's memory and traffic")
    parser.add_argument("--lora", type=count, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--held-out", type=text_file, help="a file of the same kind to evaluate on")
    parser.add_argument("--export", type=Path, help="a folder to write the model to, for Transformers")
    return parser


def checked(parser: argparse.ArgumentParser, args: argparse.Namespace) -> argparse.Namespace:
    """`args`, unless the export would fail after all the training."""
    if args.export and args.export.is_file():
        parser.error(f"--export {args.export} is a file. Give a folder.")
    if args.export and args.export.resolve() == Path(args.model).resolve():
        parser.error(f"--export {args.export} would write over the pretrained model. Give another folder.")
    return args


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is too small. Use more than 0.")
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too small. Use 1 or more.")
    return int(text)


def text_file(name: str) -> Path:
    if not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name} is not a file. Give the path of a text.")
    return Path(name)


def make_plan(args: argparse.Namespace) -> jd.Plan:
    """Joins the job, if this process was launched as a part of one, and spreads the plan over all its devices."""
    if args.devices:
        jd.simulate_devices(args.devices)
    jd.initialize()
    plan = PLANS[args.plan]()
    _, shards = plan.data_shard()
    if args.batch % shards:
        raise ValueError(f"--batch {args.batch} cannot be cut into {shards} equal shards. Use a multiple of {shards}.")
    return plan


def say(message: object) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from None


def check_length(length: int, longest: int) -> None:
    if length > longest:
        raise ValueError(f"--length {length} is beyond the model's {longest} positions. Use {longest} or less.")


def own_batches(rows: grain.MapDataset, plan: jd.Plan, size: int) -> grain.IterDataset:
    """This process's part of each batch of `size` rows. A batch has the same rows under every plan."""
    index, shards = plan.data_shard()
    return rows[index::shards].to_iter_dataset().batch(size // shards)


def print_metrics(step: int, state: jd.TrainState, metrics: dict[str, Any]) -> None:
    shown = [f"{name} {metrics[name]:.6f}" for name in ("loss", "grad_norm") if name in metrics]
    say(f"step {step}: {', '.join(shown)}")


def train(
    trainer: jd.Trainer,
    rows: Sequence[ArrayTree],
    args: argparse.Namespace,
    params: jd.Pretrained | Callable[[], ArrayTree],
    frozen: jd.Pretrained | ArrayTree = None,
    after_step: Watcher = print_metrics,
) -> jd.TrainState:
    """Trains on shuffled `rows` up to step `args.steps`, from the latest checkpoint. SIGTERM makes it save and exit."""
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct((args.batch, *x.shape), x.dtype), rows[0])
    state = trainer.init(params, frozen=frozen, batch=example)
    say(trainer.report(state, example) if args.report else trainer.plan)

    # The position counts the rows of all processes together, so a job of any other size can resume from it.
    position = 0
    with jd.Checkpointer(args.checkpoints) if args.checkpoints else contextlib.nullcontext() as checkpointer:
        state = checkpointer.resume(state) if checkpointer else state
        if int(state.step) > 0:
            position = checkpointer.metadata()["position"]
            say(f"Resumed after step {state.step}, at row {position}")
        stream = grain.MapDataset.source(rows).shuffle(seed=0).repeat()
        batches = trainer.feed(own_batches(stream[position:], trainer.plan, args.batch))
        steps = range(int(state.step) + 1, args.steps + 1)
        for step, batch in zip(steps, batches, strict=False):
            state, metrics = trainer.step(state, batch)
            position += args.batch
            after_step(step, state, metrics)
            must_stop = jd.stop_requested(step)
            if checkpointer and (must_stop or step % args.save_every == 0 or step == args.steps):
                checkpointer.save(state, metadata={"position": position}, frozen=False)
            if must_stop:
                say(f"Stopped after step {step}")
                raise SystemExit(143)  # Status 0 would tell a scheduler that the work is done.
    return state
