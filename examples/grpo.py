"""Teaches a chat model to answer sums briefly, by reinforcement learning. It needs the torch extra.

python examples/grpo.py --steps 30 --plot reward.png

The method is GRPO (Shao et al., 2024, https://arxiv.org/abs/2402.03300): the model answers each question several
times, and learns from the answers that score above their group's mean.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import finetuning
import jax
import jax.numpy as jnp
import numpy as np
import optax
import sampling
import torch
import transformers
from finetuning import say

import jaxdist as jd

CLIP = 0.2  # how far a token's probability may move on one batch of samples


def reward(reply: str, answer: int) -> float:
    """Half a point for the right number, and up to half a point more for saying little else."""
    numbers = re.findall(r"\d+", reply)
    return 0.5 + 0.5 * len(str(answer)) / len(reply.strip()) if numbers and numbers[-1] == str(answer) else 0.0


def questions(rng: np.random.Generator, tokenizer: Any, args: argparse.Namespace) -> tuple[dict[str, Any], np.ndarray]:
    """The prompts, each repeated for its group, and their answers."""
    terms = rng.integers(args.largest + 1, size=(args.questions, 2)).repeat(args.group, 0)
    chats = [[{"role": "system", "content": "Add."}, {"role": "user", "content": f"{a} + {b} = ?"}] for a, b in terms]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    encoded = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="left", pad_to_multiple_of=8)
    prompts = {"tokens": np.array(encoded["input_ids"]), "is_real": np.array(encoded["attention_mask"], bool)}
    return prompts, terms.sum(1)


def main(args: argparse.Namespace) -> None:
    if args.devices:
        jd.simulate_devices(args.devices)
    jd.initialize()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    module = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    policy = jd.TorchModel(sampling.Policy(module))

    def generate(params: Any, prompts: Any, frozen: Any, key: jax.Array) -> jax.Array:
        options = {"temperature": args.temperature, "top_p": args.top_p}
        return sampling.sample(policy, params, prompts, frozen, key, args.new_tokens, **options)

    def log_probabilities(params: Any, batch: Any, frozen: Any) -> jax.Array:
        tokens, is_real = batch["tokens"][:, :-1], batch["is_real"][:, :-1]
        logits = policy(params, frozen, tokens, sampling.positions_of(is_real), is_real)[:, -args.new_tokens :]
        replies = batch["tokens"][:, -args.new_tokens :]
        return -optax.softmax_cross_entropy_with_integer_labels(logits / args.temperature, replies)

    def loss_fn(params: Any, batch: Any, frozen: Any) -> jd.Loss:
        new = log_probabilities(params, batch, frozen)
        ratio, advantage = jnp.exp(new - batch.get("old", jax.lax.stop_gradient(new))), batch["advantage"][:, None]
        gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
        is_counted = batch["is_real"][:, -args.new_tokens :]
        return jd.Loss(-(gain * is_counted).sum() / is_counted.sum(), weight=is_counted.sum())

    tx = optax.chain(jd.all_reduce(), optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
    trainer = jd.distribute(loss_fn, tx, jd.fully_sharded(), precision=args.precision)
    state, rng, means = trainer.init(policy.params, frozen=policy.frozen), np.random.default_rng(0), []
    for step in range(1, args.steps + 1):
        prompts, answers = questions(rng, tokenizer, args)
        replies = np.asarray(trainer.predict(generate, state, prompts))  # Its key changes with the state's step.
        is_end = replies == tokenizer.eos_token_id
        is_said = is_end.cumsum(1) - is_end == 0
        texts = [
            tokenizer.decode(row[said], skip_special_tokens=True) for row, said in zip(replies, is_said, strict=True)
        ]
        rewards = np.reshape(list(map(reward, texts, answers)), (-1, args.group))
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)

        batch = jax.tree.map(lambda *parts: np.hstack(parts), prompts, {"tokens": replies, "is_real": is_said})
        batch["advantage"] = advantages.ravel().astype(np.float32)
        if args.updates > 1:
            batch["old"] = np.asarray(trainer.predict(log_probabilities, state, batch))
        for _ in range(args.updates):
            state, _ = trainer.step(state, batch)
        means.append(rewards.mean())
        say(f"step {step}: reward {means[-1]:.3f}, as for {texts[0]!r} where {answers[0]} is right")
    if args.plot and jax.process_index() == 0:
        plot(means, args.plot)


def plot(means: list[float], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
    axes.plot(range(1, len(means) + 1), means, marker=".")
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1.03))
    figure.savefig(path, dpi=100)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=finetuning.MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--devices", type=finetuning.count, help="simulate this many")
    parser.add_argument("--precision", choices=["bfloat16", "float16"], help="of the matmuls; float32 by default")
    parser.add_argument("--steps", type=finetuning.count, default=30, help="rounds of sampling")
    parser.add_argument("--updates", type=finetuning.count, default=1, help="optimizer steps on each round's samples")
    parser.add_argument("--questions", type=finetuning.count, default=4, help="in a step")
    parser.add_argument("--group", type=finetuning.count, default=8, help="answers to each question")
    parser.add_argument("--largest", type=finetuning.count, default=9, help="term of a sum")
    parser.add_argument("--new-tokens", type=finetuning.count, default=10)
    parser.add_argument("--temperature", type=finetuning.positive, default=1.0)
    parser.add_argument("--top-p", type=finetuning.positive, default=0.95)
    parser.add_argument("--learning-rate", type=finetuning.positive, default=2e-5)
    parser.add_argument("--plot", type=Path, help="a file for a picture of the reward")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main(parse())
