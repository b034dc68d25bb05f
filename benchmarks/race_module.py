"""One worker of the race in which both libraries train the same module, a small Llama of Transformers."""

import datetime
import os
import sys

import numpy as np
import torch
import torch.distributed as dist
import transformers

from data import DECAY, HEADS, RATE
from race_worker import serve

# As in the other races' GPT, it has 3 layers of width 256, and 8 rows of 64 tokens.
SIZES = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 3}
TOKENS = np.random.default_rng(0).integers(SIZES["vocab_size"], size=(8, 64))


def under_ddp(module: torch.nn.Module, address: str, rank: int) -> None:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as `jaxdist.initialize` does
    dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2, timeout=datetime.timedelta(minutes=1))
    ddp = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(ddp.parameters(), RATE, weight_decay=DECAY, fused=True)
    tokens, last = torch.tensor(TOKENS).chunk(2)[rank], torch.zeros(())

    def step() -> None:
        nonlocal last
        last = ddp(input_ids=tokens, labels=tokens).loss
        last.backward()
        optimizer.step()
        optimizer.zero_grad()

    def loss() -> float:
        dist.all_reduce(half := last.detach() / 2)
        return half.item()

    serve(step, lambda: None, loss)


def under_jaxdist(module: torch.nn.Module, address: str, rank: int) -> None:
    import jax

    import jaxdist as jd

    import race_jaxdist

    race_jaxdist.join(address, rank)
    model, plan = jd.TorchModel(module), jd.data_parallel()
    tx = race_jaxdist.chain("data", race_jaxdist.ADAMW)
    trainer = jd.distribute(lambda params, x, frozen: model(params, frozen, input_ids=x, labels=x).loss, tx, plan)
    state, tokens, metrics = trainer.init(model.params, frozen=model.frozen), plan.shard_batch(TOKENS), {}

    def step() -> None:
        nonlocal state, metrics
        state, metrics = trainer.step(state, tokens)

    serve(step, lambda: jax.block_until_ready(state), lambda: float(metrics["loss"]))


if __name__ == "__main__":
    _, kind, address, rank = sys.argv[1:]
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_attention_heads=HEADS, use_cache=False))
    (under_ddp if kind == "ddp" else under_jaxdist)(llama, address, int(rank))
