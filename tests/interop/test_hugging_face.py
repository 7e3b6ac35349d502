"""`from_pretrained` and `save_pretrained` against `transformers`, on tiny random models."""

import re
import sys

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import modspec
import pretrained
from modspec import UsageError
from modspec.commands.cli import main
from modspec.driver import format_source
from modspec.resources import PACKAGE
from support import EXAMPLES, assert_identical, snapshot

VOCAB = 31
LLAMA = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
}
STRETCHED = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0}
GEMMA = {
    "head_dim": 8,
    "num_hidden_layers": 7,
    "sliding_window": 5,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 3,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
CASES = {
    "gpt2": ("gpt2", {}),
    "gpt2-untied": ("gpt2", {"n_inner": 17, "tie_word_embeddings": False}),
    "llama2": ("llama", {"num_key_value_heads": 6, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"head_dim": 8, "tie_word_embeddings": True, "rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral-whole": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"head_dim": 8}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-local": ("gemma3_text", {"head_dim": 8, "sliding_window": 5}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}),
    "mixtral-top1": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1}),
}
TOKENS = torch.randint(VOCAB, (2, 23), generator=torch.Generator().manual_seed(0))


def config_of(case, **changes):
    kind, settings = CASES[case]
    sizes = (
        {"n_positions": 64, "n_embd": 24, "n_layer": 2, "n_head": 3} if kind == "gpt2" else LLAMA
    )
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(kind, **tokens | sizes | settings | changes)


def scrambled(model):
    """Fresh gains of 1 and biases of 0 would hide a weight that went to the wrong place."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def tiny(case):
    return scrambled(transformers.AutoModelForCausalLM.from_config(config_of(case)))


def assert_same_logits(model, reference):
    torch.testing.assert_close(model(TOKENS), reference(TOKENS).logits, atol=1e-4, rtol=1e-4)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def checkpoint(tmp_path):
    """A tiny Llama with a tokenizer, and a text of its words."""
    words = [f"w{number}" for number in range(VOCAB)]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path / "in")
    tiny("llama3").save_pretrained(tmp_path / "in")
    (tmp_path / "text.txt").write_text(" ".join(words[3:] * 30))
    return tmp_path / "in"


@pytest.mark.parametrize("case", CASES)
def test_logits_match_going_in_and_coming_out(case, tmp_path):
    (reference := tiny(case)).save_pretrained(tmp_path)
    model = modspec.from_pretrained(tmp_path)
    assert_same_logits(model, reference)
    expected = reference.generate(TOKENS[:, :4], do_sample=False, max_length=16, eos_token_id=None)
    assert_identical(pretrained.greedy(model, TOKENS[:, :4], 12), expected)

    modspec.save_pretrained(scrambled(model), tmp_path)  # Over the files that it came from.
    assert_same_logits(model, loaded(tmp_path))
    del model.config  # As if it came from `modspec.load`.
    modspec.save_pretrained(model, tmp_path / "from-params")
    assert_same_logits(model, loaded(tmp_path / "from-params"))


def test_the_text_model_of_a_whole_gemma_is_loaded(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3-local"), vision_config=vision, mm_tokens_per_image=4
    )
    (whole := scrambled(transformers.Gemma3ForConditionalGeneration(config))).save_pretrained(
        tmp_path
    )
    assert_same_logits(modspec.from_pretrained(tmp_path), whole)


def test_a_bare_config_gives_a_model_to_train(tmp_path):
    (config := config_of("qwen3")).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="untrained"):
        from_folder = modspec.from_pretrained(tmp_path)
    for model in (from_folder, modspec.from_pretrained(config)):
        assert model.training
        run = modspec.train(model, (TOKENS.repeat(10, 1),) * 2, steps=20)
        assert run.model is model
        assert model(TOKENS).argmax(-1).eq(TOKENS).all()


def test_dropout_is_honoured_in_training_alone():
    for name in ("attn_pdrop", "resid_pdrop", "embd_pdrop", None):
        rates = {each: 0.5 * (each == name) for each in ("attn_pdrop", "resid_pdrop", "embd_pdrop")}
        reference = transformers.GPT2LMHeadModel(config_of("gpt2", **rates))
        model = modspec.from_pretrained(scrambled(reference)).train()
        torch.manual_seed(1)
        ours = model(TOKENS)
        torch.manual_seed(1)
        torch.testing.assert_close(ours, reference.train()(TOKENS).logits, atol=1e-4, rtol=1e-4)
        assert ours.equal(model.eval()(TOKENS)) == (name is None)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("llama2", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama2", {"is_causal": False}, "is_causal"),
        ("llama2", {"sliding_window": 4}, "sliding_window"),
        ("llama2", {"new_thing": 1}, "new_thing"),
        ("llama2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama3", {"rope_parameters": LLAMA3 | {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": ["full_attention"] + 6 * ["sliding_attention"]}, "layer_types"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
    ],
)
def test_a_setting_that_is_not_honoured_is_named(case, changes, named):
    with pytest.raises(UsageError, match=named):
        modspec.from_pretrained(config_of(case, **changes))


def test_other_families_and_missing_weights_are_refused(checkpoint):
    with pytest.raises(UsageError, match="model_type = 'bert'"):
        modspec.from_pretrained(transformers.BertConfig())
    weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
    kept = {key: value.clone() for key, value in weights.items() if key != "model.norm.weight"}
    safetensors.torch.save_file(kept, checkpoint / "model.safetensors")
    with pytest.raises(UsageError, match=r"lacks 1 weights, such as `model\.norm\.weight`"):
        modspec.from_pretrained(checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("module Norm = LayerNorm >> Gain", "other logits"),
        ("module Norm = RMSNorm(eps)", "differs in"),
        ("module Logits = extra: Linear(vocab)", "a layer 'extra'"),
    ],
)
def test_a_changed_spec_is_not_saved_as_the_family(change, message, load, tmp_path):
    source = f'use "modspec:llama.mod"\n{change}\nmodel Llama = Trunk >> Logits'
    model = load(source, vocab=VOCAB, width=12, hidden=8, depth=1, heads=3).Llama()
    with pytest.raises(UsageError, match=message):
        modspec.save_pretrained(scrambled(model), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("spec", [None, EXAMPLES / "lora.mod"])
def test_train_fine_tunes_a_checkpoint_and_writes_one(spec, checkpoint, tmp_path):
    first = [str(spec), "--start", str(checkpoint)] if spec else [str(checkpoint)]
    data = ["--text", str(tmp_path / "text.txt"), "--context", "8", "--steps", "40", "--lr", "2"]
    assert main(["train", *first, *data, "-o", str(tmp_path / "run")]) == 0
    run, saved = modspec.load_run(tmp_path / "run"), tmp_path / "run" / "hugging-face"
    assert run.loss < run.result["loss_before"] - 0.05
    assert_same_logits(run.model, loaded(saved))
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    prompt = tokenizer("w3 w4", return_tensors="pt").input_ids
    expected = loaded(saved).generate(prompt, do_sample=False, max_length=8, eos_token_id=None)
    assert "w3 w4" + run.generate("w3 w4", 6, temperature=0) == tokenizer.decode(expected[0])
    if spec:
        before = snapshot(modspec.from_pretrained(checkpoint))
        for key, weight in run.model.state_dict().items():
            is_adapter = re.search(r"attn\.[qv]\.(up|down)", key)
            assert is_adapter or weight.equal(before[key.replace(".base", "")])


def test_transformers_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install 'transformers"):
        modspec.from_pretrained("any/name")


@pytest.mark.parametrize("spec", sorted(PACKAGE.glob("specs/*.mod")), ids=lambda spec: spec.name)
def test_shipped_specs_are_formatted_and_can_be_named(spec, capsys):
    assert format_source(text := spec.read_text("utf-8"), spec.name) == text
    assert main(["check", f"modspec:{spec.name}", "-D", "depth=6"]) == 0


def test_an_unknown_shipped_spec_lists_the_others(load):
    with pytest.raises(modspec.SpecError, match=r"ships only modspec:gemma3\.mod, "):
        load('use "modspec:../specs/lama.mod"\nmodel M = Trunk')
