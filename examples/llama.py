"""Fine-tunes a Llama on a text file, under any plan, alone or in a job. Blank lines separate the file's documents.

python examples/llama.py notes.txt --plan fsdp --devices 4 --lora 8 --checkpoints run --held-out more.txt
jaxdist launch -n 2 examples/llama.py notes.txt --lora 8 --checkpoints run --steps 200 --prompt "Once" --export tuned
"""

import argparse
import functools

import finetuning
import grain
import jax
import llama_files
import llama_generation
import llama_text
import numpy as np
import optax
from finetuning import say
from flax import nnx
from llama_model import Llama, outline

import jaxdist as jd

Batch = dict[str, jax.Array]


def main(args: argparse.Namespace) -> None:
    plan, folder = finetuning.make_plan(args), jd.Pretrained(args.model).folder
    config, tokenizer = llama_files.read_config(folder, args.lora), llama_text.read_tokenizer(folder)

    # All input is read first, so that a mistake in it does not show only after the training.
    finetuning.check_length(args.length, config.longest)
    rows = llama_text.packed_rows(args.data, tokenizer, config.end_tokens[0], args.length)
    held_out = args.held_out and llama_text.packed_rows(args.held_out, tokenizer, config.end_tokens[0], args.length)
    prompts = args.prompt and llama_generation.encode(args.prompt, tokenizer, config, args.new_tokens)

    # Each device is given only its own shard, straight from the files. Frozen weights keep their type.
    model = outline(config)
    graphdef = nnx.graphdef(model)
    pretrained = jd.Pretrained(folder, functools.partial(llama_files.convert, model, None if args.lora else "float32"))

    def new_adapters() -> nnx.State:
        return nnx.state(Llama(config, nnx.Rngs(0)), nnx.LoRAParam)

    params, frozen = (new_adapters, pretrained) if args.lora else (pretrained, nnx.State({}))

    def loss_fn(params: nnx.State, batch: Batch, frozen: nnx.State) -> jd.Loss:
        """The mean over the tokens that are not padding, however unevenly the devices share them."""
        model = nnx.merge(graphdef, params, frozen)
        x = model(batch["tokens"], batch["positions"], batch["segment_ids"])
        is_text = batch["segment_ids"] > 0
        return jd.Loss(model.losses(x, batch["labels"]).mean(where=is_text), weight=is_text.sum())

    def generate(params: nnx.State, prompts: Batch, frozen: nnx.State) -> jax.Array:
        return llama_generation.generate(nnx.merge(graphdef, params, frozen), prompts, args.new_tokens)

    tx = optax.chain(
        jd.all_reduce(),
        optax.snapshot("grad_norm", optax.tree.norm),
        optax.clip_by_global_norm(1.0),
        optax.adamw(args.learning_rate),
    )
    trainer = jd.distribute(loss_fn, tx, plan, accumulate=args.accumulate, precision=args.precision)
    state = finetuning.train(trainer, rows, args, params, frozen)

    if held_out:
        batches = finetuning.own_batches(grain.MapDataset.source(held_out), plan, args.batch)
        metrics = trainer.evaluate(state, trainer.feed(batches))
        say(f"held out: cross-entropy {metrics['loss']:.6f}, tokens {metrics['weight']:.0f}")
    if prompts:
        generated = np.asarray(trainer.predict(generate, state, prompts))
        for prompt, row in zip(args.prompt, generated, strict=True):
            say(f"{prompt!r} -> {llama_generation.decode(row, tokenizer, config)!r}")
    if args.export:
        trained = jax.jit(functools.partial(llama_files.merged, graphdef))(trainer.params(state), state.frozen)
        pretrained.save(trained, args.export, dtype="float32")  # Bfloat16 would round away much of a short fine-tuning.
        say(f"Exported to {args.export}")


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = finetuning.flags(__doc__, data="a UTF-8 text")
    parser.add_argument("--prompt", action="append", help="a text to continue after training; may be repeated")
    parser.add_argument("--new-tokens", type=finetuning.count, default=32, help="at most, after each prompt")
    return finetuning.checked(parser, parser.parse_args(argv))


if __name__ == "__main__":
    main(parse())
