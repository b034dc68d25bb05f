"""Tunes a chat model of Hugging Face on conversations, under any plan, alone or in a job. It needs the torch extra.

python examples/chat.py chats.jsonl --lora 8 --held-out more.jsonl --checkpoints run --logs logs --export tuned

A line of the file is like {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import conversations
import finetuning
import grain
import jax
import jax.numpy as jnp
import optax
import peft
import qwix
import rich.progress
import tensorboardX
import torch
import transformers
from finetuning import say

import jaxdist as jd

BLOCK = 32  # weights that share a scale


def model_of(name: str, lora_rank: int | None) -> jd.TorchModel:
    """The module is made without weights. Each process reads its own shards of them later."""
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype if lora_rank else "float32")
        if lora_rank:
            adapters = peft.LoraConfig("CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
            module = peft.get_peft_model(module, adapters)
    return jd.TorchModel(module, jd.Pretrained(name))


def quantized(frozen: dict[str, jax.Array], qtype: str) -> dict[str, Any]:
    """The matrices that have adapters are quantized. The embedding, the norms and the buffers stay as they are."""

    def in_blocks(weight: jax.Array) -> qwix.QArray:
        tiles = {1: BLOCK} if weight.shape[1] % BLOCK == 0 else {}
        return qwix.quantize(weight, qtype, channelwise_axes=[0], tiled_axes=tiles)

    return {name: in_blocks(x) if name.endswith("base_layer.weight") else x for name, x in frozen.items()}


def widened(frozen: dict[str, Any]) -> dict[str, jax.Array]:
    """The frozen weights are stored in small types, but the module would compute everything in those."""
    arrays = {name: qwix.dequantize(x) if isinstance(x, qwix.QArray) else x for name, x in frozen.items()}
    return {name: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for name, x in arrays.items()}


def loss_of(model: jd.TorchModel) -> Callable[..., jd.Loss]:
    def loss_fn(params: Any, rows: Any, frozen: Any, key: jax.Array | None = None) -> jd.Loss:
        # With a cache, Transformers would not keep a row's conversations apart.
        loss = model(params, widened(frozen), **rows, use_cache=False, key=key).loss
        return jd.Loss(loss, weight=(rows["labels"] != conversations.IGNORED).sum())

    return loss_fn


@contextlib.contextmanager
def watching(trainer: jd.Trainer, held_out: list[Any], args: argparse.Namespace) -> Iterator[finetuning.Watcher]:
    """Shows the progress, evaluates now and then, and writes both for TensorBoard."""
    is_first = jax.process_index() == 0
    logs = tensorboardX.SummaryWriter(args.logs, write_to_disk=bool(args.logs and is_first))
    with logs, rich.progress.Progress(disable=not is_first) as progress:
        bar = progress.add_task("Compiling", total=args.steps)

        def after_step(step: int, state: jd.TrainState, metrics: dict[str, Any]) -> None:
            progress.update(bar, completed=step, description=f"loss {metrics['loss']:.3f}")
            logs.add_scalar("loss/training", float(metrics["loss"]), step)
            if held_out and (step % args.save_every == 0 or step == args.steps):
                batches = finetuning.own_batches(grain.MapDataset.source(held_out), trainer.plan, args.batch)
                loss = float(trainer.evaluate(state, trainer.feed(batches))["loss"])
                logs.add_scalar("loss/held_out", loss, step)
                say(f"step {step}: held-out loss {loss:.6f}")

        yield after_step


def export(model: jd.TorchModel, trainer: jd.Trainer, state: jd.TrainState, args: argparse.Namespace) -> None:
    if args.lora:
        model.load(trainer.params(state, host=True))
        model.module.save_pretrained(args.export, is_main_process=jax.process_index() == 0, save_embedding_layers=False)
    else:  # Bfloat16 would round away much of a short fine-tuning.
        model.params.save(trainer.params(state), args.export, dtype="float32")
    say(f"Exported to {args.export}")


def main(args: argparse.Namespace) -> None:
    plan = finetuning.make_plan(args)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    if not tokenizer.chat_template:
        raise SystemExit(f"{args.model} has no chat template. Choose a model that was tuned for chat.")
    rows = conversations.read_rows(args.data, tokenizer, args.length)
    held_out = conversations.read_rows(args.held_out, tokenizer, args.length) if args.held_out else []

    model = model_of(args.model, args.lora)
    frozen = model.frozen.map(lambda x: quantized(x, args.quantize)) if args.quantize else model.frozen
    rate = optax.linear_schedule(args.learning_rate / 10, args.learning_rate, 10)
    tx = optax.chain(jd.all_reduce(), optax.clip_by_global_norm(1.0), optax.adamw(rate))
    loss_fn = loss_of(model)
    trainer = jd.distribute(
        loss_fn,
        tx,
        plan,
        eval_fn=lambda params, rows, frozen: loss_fn(params, rows, frozen),  # Without a key, there is no dropout.
        accumulate=args.accumulate,
        precision=args.precision,
    )
    with watching(trainer, held_out, args) as after_step:
        state = finetuning.train(trainer, rows, args, model.params, frozen, after_step)
    if args.export:
        export(model, trainer, state, args)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = finetuning.flags(__doc__, data="a JSON Lines file of conversations")
    parser.add_argument("--quantize", choices=["int8", "int4", "nf4"], help="the frozen matrices, under --lora")
    parser.add_argument("--logs", type=Path, help="a folder for TensorBoard")
    parser.set_defaults(length=512, batch=8)
    args = finetuning.checked(parser, parser.parse_args(arguments))
    if args.quantize and not args.lora:
        parser.error(f"--quantize {args.quantize} is for weights that stay frozen. Add --lora 8.")
    return args


if __name__ == "__main__":
    main(parse())
