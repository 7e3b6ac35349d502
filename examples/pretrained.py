"""Load a GPT-2 or a Llama from the Hugging Face hub or a folder, and continue a prompt with it."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import modspec

HERE = Path(__file__).parent

# Settings that leave the logits as they are in evaluation. Dropout is among them.
IDLE = (
    r"_.*|.*_token_id|.*_pdrop|attention_dropout|summary_.*|output_.*|transformers.*|architectures"
    r"|return_dict|dtype|use_cache|id2label|label2id|problem_type|task_specific_params|n_ctx"
    r"|initializer_range|chunk_size_feed_forward|reorder_and_upcast_attn|pretraining_tp"
    r"|max_position_embeddings|is_llama_config"
)
GPT2_NAMES = {
    "transformer.": "",
    "wte": "table",
    "wpe": "positions",
    "h.": "blocks.",
    "ln_1": "attn_norm",
    "ln_2": "mlp_norm",
    "ln_f": "norm",
    "norm.weight": "norm.gain.weight",
    "norm.bias": "norm.shift.bias",
    "attn.c_proj": "attn.out",
    "c_fc": "up",
    "c_proj": "down",
}
LLAMA_NAMES = {
    "model.": "",
    "embed_tokens": "table",
    "layers.": "blocks.",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn": "attn",
    "o_proj": "out",
    "_proj": "",
    "lm_head": "head",
}


def renamed(reference: nn.Module, names: dict[str, str]) -> dict[str, Tensor]:
    """Its parameters, a tied one only once, under the spec's keys."""
    weights = {}
    for key, parameter in reference.named_parameters():
        for old, new in names.items():
            key = key.replace(old, new)
        weights[key] = parameter.detach()
    return weights


def require(config: Any, honoured: str, **settings: object) -> None:
    """Refuse a config with any setting that is not `honoured`, idle, or as in `settings`."""
    settings |= {"is_causal": True, "is_encoder_decoder": False}
    for name, expected in settings.items():
        if (found := getattr(config, name, expected)) != expected:
            raise ValueError(f"the spec has {name} = {expected}, but this model has {found}")
    for name, value in config.to_dict().items():
        if name not in (*settings, *honoured.split()) and not re.fullmatch(IDLE, name):
            raise ValueError(f"the spec has nothing for this model's {name} = {value}")


def gpt2(reference: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The params and the weights of gpt2.mod."""
    c = reference.config
    require(
        c,
        "vocab_size n_positions n_embd n_layer n_head layer_norm_epsilon",
        model_type="gpt2",
        activation_function="gelu_new",
        n_inner=getattr(c, "n_inner", None) and 4 * c.n_embd,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
        tie_word_embeddings=True,
    )
    weights = {}
    for key, value in renamed(reference, GPT2_NAMES).items():
        value = value.t() if key.startswith("blocks") else value  # GPT-2 stores [in, out].
        names = "qkv" if "c_attn" in key else [""]
        for name, part in zip(names, value.chunk(len(names)), strict=True):
            weights[key.replace("c_attn", name)] = part.contiguous().clone()
    sizes = {"vocab": c.vocab_size, "longest": c.n_positions, "width": c.n_embd}
    return sizes | {"depth": c.n_layer, "heads": c.n_head, "eps": c.layer_norm_epsilon}, weights


def llama(reference: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The params and the weights of llama.mod."""
    c = reference.config
    base = getattr(c, "rope_parameters", {}).get("rope_theta")
    require(
        c,
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
        "num_key_value_heads head_dim rms_norm_eps tie_word_embeddings",
        model_type="llama",
        hidden_act="silu",
        attention_bias=False,
        mlp_bias=False,
        rope_parameters={"rope_type": "default", "rope_theta": base},
        rope_interleaved=False,
    )
    params = {
        "vocab": c.vocab_size,
        "width": c.hidden_size,
        "hidden": c.intermediate_size,
        "depth": c.num_hidden_layers,
        "heads": c.num_attention_heads,
        "kv_heads": c.num_key_value_heads,
        "head_width": c.head_dim,
        "rope_base": base,
        "eps": c.rms_norm_eps,
        "tied": c.tie_word_embeddings,
    }
    return params, renamed(reference, LLAMA_NAMES)


def converted(reference: Any) -> nn.Module:
    """The generated model that computes what this `transformers` model does."""
    kind = reference.config.model_type
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"there are specs for gpt2 and llama, but this model is a {kind}")
    params, weights = (gpt2 if kind == "gpt2" else llama)(reference)
    package = modspec.load(HERE / f"{kind}.mod", **params)
    with torch.device("meta"):
        model: nn.Module = package.GPT2() if kind == "gpt2" else package.Llama()
    model.load_state_dict(weights, assign=True)
    return model.eval()


@torch.no_grad()
def greedy(model: Any, prompt: Tensor, count: int) -> Tensor:
    cache, pieces = model.new_cache(), [prompt]
    for _ in range(count):
        pieces.append(model(pieces[-1], cache)[:, -1:].argmax(-1))
    return torch.cat(pieces, 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as distilbert/distilgpt2, or a folder")
    parser.add_argument("prompt", nargs="?", default="The three laws of motion were stated by")
    parser.add_argument("--tokens", type=int, default=30)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    model = converted(reference)

    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    tokens = greedy(model, prompt, options.tokens)
    print(tokenizer.decode(tokens[0]))
    expected = reference(tokens).logits
    print(f"largest gap to transformers' logits: {(model(tokens) - expected).abs().max():.1e}")
    same = expected.argmax(-1)[:, prompt.shape[1] - 1 : -1].equal(tokens[:, prompt.shape[1] :])
    print(f"transformers picks the same tokens: {same}")


if __name__ == "__main__":
    main()
