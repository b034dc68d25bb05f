"""One PyTorch worker of the race, with fused AdamW, fused attention and gradients as views of DDP's buckets."""

import datetime
import itertools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

import data
from data import DECAY, EXPERTS, HEADS, PERIODS, RATE, Tree
from race_worker import serve


def layer(weights: Tree) -> nn.Module:
    shape = weights["weight"].shape
    module = nn.Linear(*shape) if len(shape) == 2 else nn.LayerNorm(shape)
    module.load_state_dict({name: torch.tensor(x.T) for name, x in weights.items()})
    return module


class Residual(nn.Module):
    def __init__(self, weights: Tree) -> None:
        super().__init__()
        self.dense = layer(weights)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.tanh(self.dense(x))


class Embed(nn.Module):
    def __init__(self, params: Tree) -> None:
        super().__init__()
        self.tokens, self.positions = (nn.Parameter(torch.tensor(params[name])) for name in ("tokens", "positions"))

    def forward(self, x: Tensor) -> Tensor:
        return F.embedding(x, self.tokens) + self.positions


class Block(nn.ModuleDict):
    def __init__(self, weights: Tree) -> None:
        super().__init__({name: layer(part) for name, part in weights.items()})

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))


class CheckpointedBlock(Block):
    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(super().forward, x, use_reentrant=False, preserve_rng_state=False)


class Mixture(nn.Module):
    """Holds half of the experts. Rows travel in all-to-alls of just their own size, and no expert's are padded."""

    def __init__(self, weights: Tree) -> None:
        super().__init__()
        self.router = layer(weights["router"])
        own = (torch.tensor(weights[name]).chunk(2)[dist.get_rank()] for name in ("up", "down"))
        self.up, self.down = (nn.ParameterList(x.clone() for x in stack) for stack in own)

    def forward(self, x: Tensor) -> Tensor:
        gates, choices = self.router(x).softmax(-1).topk(2)
        order, counts = choices.flatten().argsort(), choices.flatten().bincount(minlength=EXPERTS)
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts)
        sent, received = (part.view(2, -1).sum(1).tolist() for part in (counts, arriving))
        rows = all_to_all_single(x.new_empty(sum(received), x.shape[1]), x.index_select(0, order // 2), received, sent)

        by_expert = torch.arange(EXPERTS // 2).repeat(2).repeat_interleave(arriving).argsort()
        groups = rows.index_select(0, by_expert).split(arriving.view(2, -1).sum(0).tolist())
        experts = zip(groups, self.up, self.down, strict=True)
        results = torch.cat([F.gelu(group @ up, approximate="tanh") @ down for group, up, down in experts])
        results = results.index_select(0, by_expert.argsort())
        results = all_to_all_single(x.new_empty(len(order), x.shape[1]), results, sent, received)
        return x.index_add(0, order // 2, results * gates.flatten()[order, None])


def sum_router_gradients(model: nn.Sequential) -> None:
    """The experts' gradients have come from both processes' losses already."""
    for name, weight in model.named_parameters():
        if "router" in name:
            dist.all_reduce(weight.grad)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten().long())


def tensors(batch: Tree) -> tuple[Tensor, Tensor]:
    return torch.tensor(batch["x"]), torch.tensor(batch["y"])


def distributed(model: nn.Sequential, kind: str) -> nn.Module:
    if kind == "fsdp2":  # keeping the gathered weights for the backward pass is its faster setting
        for part in *(part for part in model if isinstance(part, Block)), model:
            fully_shard(part, reshard_after_forward=False)
    if kind in ("fsdp2", "experts", "1f1b", "1f1b_checkpointed", *PERIODS):
        return model
    # With several buckets, PowerSGD's hook starts its collectives in no fixed order, and gloo can deadlock.
    bucket_size = 100 if kind == "power_sgd" else None
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_size)
    if kind == "bfloat16":  # the hook works on gloo, but DDP accepts it under its own name only with NCCL
        ddp.register_comm_hook(None, lambda state, bucket: default_hooks.bf16_compress_hook(state, bucket))
    if kind == "power_sgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp


def main(workload: str, kind: str, address: str, rank: int, text_file: str | None = None) -> None:
    if kind != "ddp_plain":  # as `jaxdist.initialize` does, since it helps PyTorch too
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2, timeout=datetime.timedelta(minutes=1))
    params, batch = data.WORKLOADS[workload]()
    batches = itertools.repeat(tensors(batch))
    if text_file:
        training, held_out = data.text(text_file)
        batches = map(tensors, training)
    if workload == "mlp":
        model, loss_fn = nn.Sequential(*map(Residual, params["blocks"])), F.mse_loss
    elif kind == "experts":
        model, loss_fn = nn.Sequential(*map(Mixture, params["blocks"])), F.mse_loss
    else:
        block = CheckpointedBlock if kind == "1f1b_checkpointed" else Block
        parts = Embed(params), *map(block, params["blocks"]), layer(params["norm"]), layer(params["head"])
        model, loss_fn = nn.Sequential(*parts), cross_entropy
    if is_pipelined := kind.startswith("1f1b"):
        model = model[3:] if rank else model[:3]
        schedule = pipelining.Schedule1F1B(pipelining.PipelineStage(model, rank, 2, torch.device("cpu")), 4, loss_fn)
    model = distributed(model, kind)
    rate, b2 = (data.TEXT_RATE, data.TEXT_B2) if text_file else (RATE, 0.999)
    blocks = [part for part in model.modules() if isinstance(part, Block) and kind == "ddp_muon"]
    matrices = dict.fromkeys(weight for block in blocks for weight in block.parameters() if weight.ndim == 2)
    others = [weight for weight in model.parameters() if weight not in matrices]
    optimizers = [torch.optim.AdamW(others, rate, (0.9, b2), weight_decay=DECAY, fused=True)]
    optimizers += [torch.optim.Muon(list(matrices), rate, weight_decay=DECAY)] if matrices else []
    warm_up = LambdaLR(optimizers[0], lambda step: min(step / data.WARM_UP_STEPS, 1)) if text_file else None
    period, losses = PERIODS.get(kind), []
    # Without the warm-up, a period would begin with its average, and a turn would end on replicas that differ.
    averager = PeriodicModelAverager(period, warmup_steps=period - 1) if period else None

    def own_loss(x: Tensor, y: Tensor) -> Tensor:
        return loss_fn(model(x.chunk(2)[rank]), y.chunk(2)[rank])

    def step() -> None:
        x, y = next(batches)
        losses.clear()
        if is_pipelined:
            schedule.step(target=y, losses=losses, return_outputs=False) if rank else schedule.step(x)
        elif kind == "experts":
            losses.append(own_loss(x, y))
            (losses[0] / 2).backward()
            sum_router_gradients(model)
        else:
            losses.append(own_loss(x, y))
            losses[0].backward()
        for optimizer in optimizers:
            optimizer.step()
        if warm_up:
            warm_up.step()
        if averager:
            averager.average_parameters(model.parameters())
        model.zero_grad()

    def loss() -> float:
        if text_file:
            with torch.no_grad():
                losses[:] = [own_loss(*tensors(held_out))]
        total = torch.tensor([sum(part.item() for part in losses), len(losses)], dtype=torch.float64)
        dist.all_reduce(total)
        return float(total[0] / total[1])

    serve(step, lambda: None, loss)


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), *sys.argv[5:])
