"""What `sequence` splits in a loss, and what a user hears if that is unclear or does not stay split."""

import jax

from jaxdist._analysis.token_dims import Tokens, find_tokens
from jaxdist._analysis.trace import Trace
from jaxdist._common.trees import named_leaves
from jaxdist._kernels.sequence import GATHERS
from jaxdist._plans.mesh import SEQUENCE
from jaxdist._plans.plan import Plan

_MOST_PLACES = 4


def tokens_of(trace: Trace, plan: Plan, *, training: bool) -> Tokens:
    """Only the loss to train must have tokens. Any other function without them runs whole on each device."""
    if SEQUENCE not in plan.mesh.shape:
        return Tokens()
    tokens, devices = read_tokens(trace, plan.token_dim), plan.mesh.shape[SEQUENCE]
    if not training:
        return tokens

    leaves = [f"{f'batch/{name}'.rstrip('/')} {x.shape[1:]}" for name, x in named_leaves(trace.inputs.batch)]
    shapes = f"One example has the shapes {', '.join(leaves)}."
    if plan.token_dim is not None and all(x.ndim <= plan.token_dim for x in jax.tree.leaves(trace.inputs.batch)):
        raise ValueError(f"token_dim={plan.token_dim} is a dim of no array in the batch. {shapes} Examples are dim 0.")
    if tokens.rivals:
        options = " or ".join(f"token_dim={dim}" for dim in sorted({dim for _, dim in tokens.rivals}))
        raise ValueError(
            f"sequence={devices} splits tokens, but the loss treats several dims of the batch alike. {shapes} "
            f"Give the plan {options}."
        )
    if not tokens.length:
        raise ValueError(
            f"sequence={devices} splits tokens, but the loss is not seen to have any. {shapes} If a dim counts "
            "tokens, name it in the plan, as in token_dim=1. Otherwise use these devices for data or fsdp."
        )
    if tokens.length < devices:
        raise ValueError(
            f"sequence={devices} needs at least {devices} tokens, but an example has {tokens.length}. "
            f"Use sequence={tokens.length} or less."
        )
    return tokens


def read_tokens(trace: Trace, token_dim: int | None) -> Tokens:
    fields = [field for field, _ in trace.arguments]
    batch = [position for position, field in enumerate(fields) if field == "batch"]
    return find_tokens(trace.jaxpr, fields.count("params") + fields.count("frozen"), batch, SEQUENCE, token_dim)


def gathering(tokens: Tokens) -> str | None:
    """The warning of the places where the sequence does not stay split, if there are any."""
    if not tokens.gathers:
        return None
    lines = [f"  {source}: {reason}" for source, reason in tokens.gathers[:_MOST_PLACES]]
    lines += [f"  and {len(rest)} more, which trainer.report lists"] if (rest := tokens.gathers[_MOST_PLACES:]) else []
    advice = "The results are right, but these places take more memory and traffic than their share."
    return "\n".join([f"{GATHERS} where the loss needs all the tokens at once:", *lines, advice])
