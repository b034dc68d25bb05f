"""The two examples for PyTorch and the manual's code, on a tiny chat model."""

import json
import re
import shutil

import chat
import conversations
import finetuning
import grpo
import jax
import numpy as np
import peft
import pytest
import sampling
import tokenizers
import torch
import transformers as hf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxdist as jd
from tests.pytorch.modules import TOKENS, WORDS, tiny, trainer_of
from tests.test_docs import BLOCKS

TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant> {% endif %}"


def conversation(number):
    turns = [("user", f"{number} + 1"), ("assistant", f"{number + 1}"), ("user", "?"), ("assistant", "1 + 1 = 2")]
    return [{"role": role, "content": content} for role, content in turns[: 2 + 2 * (number % 2)]]


def as_lines(numbers):
    return "".join(json.dumps({"messages": conversation(number)}) + "\n" for number in numbers)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    special = ["<pad>", "<user>", "<end>", "<assistant>", "<system>", "+", "=", "?"]
    words = special + [str(number % 100) for number in range(WORDS - len(special))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    options = {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": TEMPLATE}
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder / "model")
    tiny("llama", use_cache=True).bfloat16().save_pretrained(folder / "model")
    (folder / "chats.jsonl").write_text(as_lines(range(30)))
    (folder / "more.jsonl").write_text(as_lines(range(5)))
    return folder


def tune(folder, capsys, *flags):
    """The last held-out loss, and all that was printed."""
    fixed = "--model", folder / "model", "--held-out", folder / "more.jsonl", "--length", 32, "--learning-rate", 0.02
    chat.main(chat.parse(list(map(str, [folder / "chats.jsonl", *fixed, *flags]))))
    printed = capsys.readouterr().out
    return float(re.findall(r"held-out loss (\S+)", printed)[-1]), printed


def held_out_loss(module, folder):
    """In PyTorch, on each conversation alone. A reply's tokens are those after <assistant>, up to and with <end>."""
    module = module.float()
    tokenizer, total, count = hf.AutoTokenizer.from_pretrained(folder / "model"), 0, 0
    for number in range(5):
        words = tokenizer.apply_chat_template(conversation(number), tokenize=False).split()
        tokens, role = torch.tensor([tokenizer.convert_tokens_to_ids(words)]), None
        scores = module(tokens).logits[0].log_softmax(-1)
        for position, word in enumerate(words):
            if word in ("<user>", "<assistant>"):
                role = word
            elif role == "<assistant>":
                total, count = total - scores[position - 1, tokens[0, position]].item(), count + 1
    return total / count


def test_a_chat_model_is_tuned_resumed_under_another_plan_and_exported(folder, tmp_path, capsys):
    straight, _ = tune(folder, capsys, "--steps", 6)
    saved = "--checkpoints", tmp_path / "run", "--logs", tmp_path / "logs"
    tune(folder, capsys, "--steps", 3, *saved)
    resumed, printed = tune(folder, capsys, "--steps", 6, "--plan", "fsdp", "--export", tmp_path / "tuned", *saved)
    assert "Resumed after step 3" in printed and resumed == pytest.approx(straight, abs=1e-3)

    before, after = (hf.AutoModelForCausalLM.from_pretrained(path) for path in (folder / "model", tmp_path / "tuned"))
    assert (
        resumed == pytest.approx(held_out_loss(after, folder), abs=1e-4)
        and resumed < held_out_loss(before, folder) - 0.3
    )
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "tuned").chat_template == TEMPLATE
    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.step for event in logs.Scalars("loss/training")] == [1, 2, 3, 4, 5, 6]
    assert logs.Scalars("loss/held_out")[-1].value == pytest.approx(resumed, abs=1e-5)


@pytest.mark.parametrize("flags, tolerance", [([], 1e-4), (["--quantize", "nf4"], 0.05)], ids=["plain", "nf4"])
def test_its_adapters_open_in_peft(flags, tolerance, folder, tmp_path, capsys):
    loss, _ = tune(folder, capsys, "--steps", 6, "--plan", "fsdp", "--lora", 4, "--export", tmp_path, *flags)
    before = held_out_loss(hf.AutoModelForCausalLM.from_pretrained(folder / "model"), folder)
    after = held_out_loss(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), folder)
    assert loss == pytest.approx(after, abs=tolerance) and after < before - 0.2


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"messages": [}', "not JSON at column 15"),
        ('{"text": "1"}', "no list of messages"),
        ('{"messages": [{"role": "bot", "content": "1"}]}', "one of the roles"),
        ('{"messages": [{"role": "user", "content": "1"}]}', "no reply"),
        (json.dumps({"messages": conversation(1) * 3}), "54 tokens, but a row has 32"),
    ],
)
def test_a_bad_line_is_named(line, message, folder, tmp_path):
    (tmp_path / "bad.jsonl").write_text(f"{as_lines([1])}\n{line}\n", encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(SystemExit, match=f"bad.jsonl, line 3: .*{message}"):
        conversations.read_rows(tmp_path / "bad.jsonl", hf.AutoTokenizer.from_pretrained(folder / "model"), 32)


def test_cold_samples_are_the_greedy_ones_of_transformers():
    module, is_real = tiny("llama", tie_word_embeddings=False), np.arange(6) >= np.arange(8)[:, None] % 4
    policy, prompts = jd.TorchModel(sampling.Policy(module)), {"tokens": TOKENS[:, :6] * is_real, "is_real": is_real}

    def generate(params, prompts, frozen, key):
        return sampling.sample(policy, params, prompts, frozen, key, 5, temperature=1.0, top_p=1e-6)

    trainer = trainer_of(policy, {"fsdp": 4})
    found = trainer.predict(generate, trainer.init(policy.params, frozen=policy.frozen), prompts)
    mask = torch.tensor(is_real).long()
    expected = module.generate(
        torch.tensor(prompts["tokens"]), attention_mask=mask, max_new_tokens=5, eos_token_id=None
    )
    np.testing.assert_array_equal(found, expected[:, 6:])


def test_draws_follow_the_temperature_and_top_p():
    logits = np.tile(2 * np.log([0.15, 0.5, 0.05, 0.3]), (20_000, 1))
    draws = sampling.draw(jax.random.key(0), logits, temperature=2.0, top_p=0.7)
    np.testing.assert_allclose(np.bincount(draws) / len(draws), [0, 0.625, 0, 0.375], atol=0.015)


def test_the_reward_rises(folder, tmp_path, capsys):
    flags = "--steps", 25, "--updates", 2, "--largest", 1, "--group", 32, "--new-tokens", 1, "--learning-rate", 3e-3
    grpo.main(grpo.parse(list(map(str, ["--model", folder / "model", "--plot", tmp_path / "reward.png", *flags]))))
    rewards = [float(x) for x in re.findall(r"reward (\S+),", capsys.readouterr().out)]
    assert np.mean(rewards[:3]) < 0.1 and np.mean(rewards[-5:]) > 0.25
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", ["README.md", "pytorch.md"])
def test_code_in_the_manual(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "model", finetuning.MODEL)  # A folder of that name comes before the download.
    exec("\n".join(block for block in BLOCKS[page] if not block.startswith("# A script of its own")), {})
    before, after = (hf.AutoModelForCausalLM.from_pretrained(path) for path in (finetuning.MODEL, "tuned"))
    assert 0 < (after.lm_head.weight - before.lm_head.weight.float()).abs().max() < 1e-3
