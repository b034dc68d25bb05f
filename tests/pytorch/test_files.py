"""Modules on the meta device take their weights from files, and exports open in the library that wrote the source."""

import diffusers
import jax
import numpy as np
import optax
import peft
import pytest
import sentence_transformers
import tokenizers
import torch
import transformers as hf

import jaxdist as jd
from tests.pytorch.modules import ARCHITECTURES, PADDED, TEXT, assert_step_is, in_pytorch, tiny, trainer_of

SGD = optax.chain(jd.all_reduce(), optax.sgd(1.0))


def on_meta(module):
    with torch.device("meta"):
        return type(module)(module.config).eval()


def one_step(model, batch, **options):
    trainer = trainer_of(model, {"fsdp": 4}, SGD, **options)
    return trainer, trainer.step(trainer.init(model.params, frozen=model.frozen), batch)[0]


def assert_has_stepped(opened, module, batch, **options):
    """`opened` has the weights of `module` after PyTorch's own step."""
    in_pytorch(module, batch, **options)
    torch.optim.SGD(module.parameters(), 1.0).step()
    torch.testing.assert_close(opened.state_dict(), module.state_dict(), atol=2e-5, rtol=1e-5)


# They have a tied head, rotary tables, a scale that is a buffer, experts stored one by one, and renamed tensors.
@pytest.mark.parametrize("name", ["llama", "gemma3", "mixtral", "bert", "vit"])
def test_a_module_without_weights_is_trained_and_exported(name, tmp_path):
    module, batch = tiny(name), ARCHITECTURES[name][2]
    module.save_pretrained(tmp_path / "source", max_shard_size="40KB")
    model = jd.TorchModel(on_meta(module), jd.Pretrained(tmp_path / "source"))
    trainer, state = one_step(model, batch)
    assert all(x.is_meta for x in model.module.parameters())

    model.params.save(trainer.params(state), tmp_path / "tuned")
    opened, notes = type(module).from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(notes.values())
    assert_has_stepped(opened, module, batch)


def test_the_frozen_weights_are_exported_as_they_were(tmp_path):
    (module := tiny("qwen3")).save_pretrained(tmp_path / "source")
    empty = on_meta(module)
    for each in module, empty:
        each.model.layers[0].requires_grad_(False)
    model = jd.TorchModel(empty, jd.Pretrained(tmp_path / "source"))
    trainer, state = one_step(model, PADDED)
    model.params.save(trainer.params(state), tmp_path / "tuned")
    assert_has_stepped(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"), module, PADDED)


def test_adapters_on_a_module_without_weights_open_in_peft(tmp_path):
    (base := tiny("llama")).save_pretrained(tmp_path / "source")
    with torch.device("meta"):
        module = peft.get_peft_model(on_meta(base), peft.LoraConfig(r=4, target_modules="all-linear"))
        model = jd.TorchModel(module, jd.Pretrained(tmp_path / "source"))
    module.save_pretrained(tmp_path / "start", save_embedding_layers=False)
    theirs = peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "start", is_trainable=True)
    assert all(x.any() == ("lora_A" in name) for name, x in theirs.named_parameters() if x.requires_grad)

    trainer, state = one_step(model, TEXT)
    model.load(trainer.params(state, host=True))
    module.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    assert_has_stepped(peft.PeftModel.from_pretrained(base, tmp_path / "tuned"), theirs, TEXT)


def test_a_new_head_is_made_off_the_meta_device(tmp_path):
    (base := tiny("bert")).save_pretrained(tmp_path)
    with torch.device("meta"):
        module = hf.BertForTokenClassification(base.config).eval()
    with pytest.raises(LookupError, match=r"classifier\.weight is on the meta device.*new layer"):
        one_step(jd.TorchModel(module, jd.Pretrained(tmp_path)), TEXT)

    theirs, batch = hf.BertForTokenClassification.from_pretrained(tmp_path), TEXT | {"labels": TEXT["labels"] % 2}
    module.classifier = theirs.classifier
    model = jd.TorchModel(module, jd.Pretrained(tmp_path))
    assert_step_is(in_pytorch(theirs, batch), trainer_of(model, {"fsdp": 2}), model, batch)


def test_a_buffer_that_nothing_can_make_is_refused():
    with torch.device("meta"):
        module = torch.nn.Linear(2, 2)
        module.register_buffer("table", torch.arange(4.0), persistent=False)
    with pytest.raises(ValueError, match="table is on the meta device and in no file"):
        jd.TorchModel(module)


def test_an_adapters_folder_opens_in_peft(tmp_path):
    module = peft.get_peft_model(tiny("llama"), peft.LoraConfig(r=4, init_lora_weights=False))
    module.save_pretrained(tmp_path / "source")
    source = jd.Pretrained(tmp_path / "source")
    source.save(doubled(source), tmp_path / "tuned")
    opened = peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "tuned").state_dict()
    torch.testing.assert_close(opened, {k: 2 * x if "lora_" in k else x for k, x in module.state_dict().items()})


def doubled(source):
    trainer = jd.distribute(lambda params, x: x.sum(), SGD, jd.fully_sharded())
    return jax.tree.map(lambda x: 2 * x, trainer.params(trainer.init(source)))


def test_an_export_opens_in_sentence_transformers(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "[PAD]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(tmp_path / "bert")
    hf.BertModel(tiny("bert").config).save_pretrained(tmp_path / "bert")
    theirs = sentence_transformers.SentenceTransformer(str(tmp_path / "bert"))
    theirs.save(str(tmp_path / "source"), create_model_card=False)

    source = jd.Pretrained(tmp_path / "source")
    source.save(doubled(source), tmp_path / "tuned")
    for x in theirs.parameters():
        x.data *= 2
    opened = sentence_transformers.SentenceTransformer(str(tmp_path / "tuned"))
    assert (tmp_path / "tuned" / "1_Pooling").is_dir()
    np.testing.assert_allclose(opened.encode(["a b", "b"]), theirs.encode(["a b", "b"]), atol=1e-6)


def test_a_unet_of_diffusers_is_trained_and_exported(tmp_path):
    def loss_of(output):
        return (output.sample**2).mean()

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    torch.manual_seed(0)
    module = diffusers.UNet2DModel(8, block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=2, **blocks)
    module.save_pretrained(tmp_path / "source" / "unet")
    with torch.device("meta"):
        empty = diffusers.UNet2DModel.from_config(module.config)
    model = jd.TorchModel(empty, jd.Pretrained(tmp_path / "source", subfolder="unet"))
    batch = {"sample": np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype("float32"), "timestep": np.arange(4)}
    trainer, state = one_step(model, batch, loss_of=loss_of)
    model.params.save(trainer.params(state), tmp_path / "tuned")
    assert_has_stepped(diffusers.UNet2DModel.from_pretrained(tmp_path / "tuned"), module, batch, loss_of=loss_of)
