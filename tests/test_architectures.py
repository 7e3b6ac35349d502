"""The example specs against `transformers`, and on the tasks that they are there for."""

import re
import sys

import pytest
import torch
import transformers

import finetune_lora
import pretrained
import train_digits
import train_seq2seq
from support import EXAMPLES, assert_identical, snapshot


def tiny_llama(tied=True):
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 31}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=tied, rope_theta=50)
    return scrambled(transformers.LlamaForCausalLM(config))


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=31, n_positions=32, n_embd=24, n_layer=2, n_head=3)
    return scrambled(transformers.GPT2LMHeadModel(config))


def scrambled(model):
    """Fresh gains of 1 and biases of 0 would hide a weight that went to the wrong place."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


@pytest.mark.parametrize("build", [tiny_gpt2, tiny_llama, lambda: tiny_llama(tied=False)])
def test_logits_and_greedy_text_match_transformers(build):
    reference, prompt = build(), torch.randint(31, (2, 7))
    model = pretrained.converted(reference)
    torch.testing.assert_close(model(prompt), reference(prompt).logits)
    expected = prompt
    for _ in range(12):
        expected = torch.cat([expected, reference(expected).logits[:, -1:].argmax(-1)], 1)
    assert_identical(pretrained.greedy(model, prompt, 12), expected)


def test_a_model_that_the_spec_does_not_describe_is_refused():
    reference = tiny_llama()
    reference.config.hidden_act = "relu"
    with pytest.raises(ValueError, match="hidden_act = silu, but this model has relu"):
        pretrained.converted(reference)


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"sliding_window": 4}, {"new_thing": 1}])
@pytest.mark.parametrize("build", [tiny_gpt2, tiny_llama])
def test_a_setting_that_is_not_honoured_is_named(build, setting):
    reference = build()
    reference.config.update(setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        pretrained.converted(reference)


def test_lora_refuses_another_family():
    with pytest.raises(ValueError, match="model_type = llama, but this model has gpt2"):
        finetune_lora.with_adapters(tiny_gpt2())


def test_lora_learns_and_leaves_the_frozen_weights_alone():
    reference, windows = tiny_llama(), torch.randint(31, (4, 9))
    model, optimizer = finetune_lora.with_adapters(reference)
    torch.testing.assert_close(model(windows), reference(windows).logits)
    before, first_loss = snapshot(model), finetune_lora.loss(model, windows)
    for _ in range(30):
        optimizer.zero_grad()
        finetune_lora.loss(model, windows).backward()
        optimizer.step()
    assert finetune_lora.loss(model, windows) < first_loss - 0.1
    for key, parameter in model.named_parameters():
        is_adapter = bool(re.search(r"attn\.[qv]\.(up|down)", key))
        assert is_adapter == (parameter.grad is not None) == (parameter in optimizer.state)
        assert is_adapter != parameter.equal(before[key])


def printed_figure(script, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", *arguments])
    script.main()
    return float(re.search(r": ([\d.]+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize("model", ["ResNet", "ViT"])
def test_digits_are_classified(model, monkeypatch, capsys):
    assert printed_figure(train_digits, [model], monkeypatch, capsys) > 97


def test_digits_are_denoised(monkeypatch, capsys):
    assert printed_figure(train_digits, ["UNet"], monkeypatch, capsys) < 0.17


def test_padded_sequences_are_reversed(monkeypatch, capsys):
    assert printed_figure(train_seq2seq, [], monkeypatch, capsys) > 97


@pytest.mark.parametrize("spec", sorted(EXAMPLES.glob("*.mod")), ids=lambda spec: spec.name)
def test_example_specs_are_short(spec):
    assert len(spec.read_text(encoding="utf-8").splitlines()) <= 45
