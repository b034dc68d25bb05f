"""Reads conversations from JSON Lines, and packs them into rows whose labels are only the replies."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from finetuning import read_text
from jinja2 import TemplateError

IGNORED = -100  # the label of a token that has no loss, as in PyTorch
ROLES = "system", "user", "assistant", "tool"
START, END = "\ue000", "\ue001"  # Characters for private use, which mark the replies on their way through the template.
FORM = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'

Row = dict[str, np.ndarray]


def read_rows(path: Path, tokenizer: Any, length: int) -> list[Row]:
    examples = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            examples += [encoded(messages_in(line), tokenizer, length)] if line.strip() else []
        except (ValueError, TemplateError) as error:
            raise SystemExit(f"{path}, line {number}: {error}") from None
    if not examples:
        raise SystemExit(f"{path} has no conversation. Each line must be like {FORM}")
    return packed(examples, length)


def messages_in(line: str) -> list[dict[str, str]]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON at column {error.colno}. Each line must be like {FORM}") from None
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError(f"It has no list of messages. Each line must be like {FORM}")
    for message in messages:
        if not (isinstance(message, dict) and message.get("role") in ROLES and isinstance(message.get("content"), str)):
            raise ValueError(f"{message!r:.80} must have a text as its content, and one of the roles {ROLES}.")
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("It has no reply to learn from. Add a message with the role 'assistant'.")
    return messages


def encoded(messages: list[dict[str, str]], tokenizer: Any, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The conversation's tokens, and its labels: those of the replies, each with the token that ends the turn."""

    def marked(message: dict[str, str]) -> dict[str, str]:
        content = re.sub(f"[{START}{END}]", "\ufffd", message["content"])
        return message | {"content": START + content.strip() + END if message["role"] == "assistant" else content}

    pieces = re.split(f"[{START}{END}]", tokenizer.apply_chat_template(list(map(marked, messages)), tokenize=False))
    ends = np.cumsum(list(map(len, pieces)))  # Every second piece is a reply.
    encoding = tokenizer("".join(pieces), add_special_tokens=False, return_offsets_mapping=True)
    tokens, (starts, stops) = np.array(encoding["input_ids"]), np.array(encoding["offset_mapping"]).T
    is_learned = np.zeros(len(tokens), bool)
    for start, end in zip(ends[:-1:2], ends[1::2], strict=True):
        is_learned |= (stops > start) & (starts < end)
        is_learned[np.flatnonzero(starts >= end)[:1]] = True
    if len(tokens) > length:
        raise ValueError(f"It has {len(tokens)} tokens, but a row has {length}. Raise --length, or shorten it.")
    return tokens, np.where(is_learned, tokens, IGNORED)


def packed(examples: list[tuple[np.ndarray, np.ndarray]], length: int) -> list[Row]:
    """Rows of whole conversations. Transformers keeps those apart whose positions start again from 0."""
    rows: list[Row] = []
    used = length
    for tokens, labels in examples:
        if used + len(tokens) > length:
            fillers = {"input_ids": 0, "position_ids": 0, "labels": IGNORED}
            rows.append({name: np.full(length, filler, np.int32) for name, filler in fillers.items()})
            used = 0
        own = slice(used, used + len(tokens))
        rows[-1]["input_ids"][own], rows[-1]["position_ids"][own] = tokens, np.arange(len(tokens))
        rows[-1]["labels"][own][1:] = labels[1:]  # The conversation before must not predict this one's first token.
        used = own.stop
    return rows
