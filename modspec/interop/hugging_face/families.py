"""How each family's config and its spec's params say the same thing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modspec.diagnostics import UsageError
from modspec.interop.hugging_face.rotary import ROPE_PARAMS, rope_params, rope_settings

Params = dict[str, Any]
Settings = dict[str, Any]

# These change neither the logits nor their gradients. The last line is about a term that
# transformers adds to its own loss; `Experts` balances its load without one.
_IDLE = re.compile(
    r"_.*|.*_token_id|summary_.*|output_.*|transformers.*|unsloth_.*|architectures|return_dict"
    r"|dtype|use_cache|cache_implementation|id2label|label2id|problem_type|task_specific_params"
    r"|n_ctx|initializer_range|chunk_size_feed_forward|reorder_and_upcast_attn|pretraining_tp"
    r"|max_position_embeddings|is_llama_config|model_type|max_window_layers|sliding_window_pattern"
    r"|router_aux_loss_coef"
)
_ALWAYS = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "rope_interleaved": False,
    "use_mrope": False,
}
_LLAMA = {
    "vocab": "vocab_size",
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "eps": "rms_norm_eps",
    "tied": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
}
_BIASES = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
_WINDOW = {"window": "sliding_window"}
_ZERO_IS_NONE = ("window", "softcap")
_REAL = re.compile("eps|softcap|.*_dropout")
_SILU = {"hidden_act": "silu"}
_LOCAL, _FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Family:
    model_type: str
    name: str
    """Of the spec's model."""
    names: Mapping[str, str]
    """The setting for each param that is simply a setting."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The only values of these settings that the spec can follow."""

    @property
    def spec(self) -> str:
        return f"modspec:{self.name.lower()}.mod"

    def params(self, config: Any) -> Params:
        """Raises a `UsageError` that names any setting that they do not honour."""
        left: Settings = config.to_dict()
        for name, expected in {**_ALWAYS, **self.fixed}.items():
            if (found := left.pop(name, expected)) != expected:
                raise self.refusal(name, found, f"follows only {expected!r}")
        given = {param: left.get(setting) for param, setting in self.names.items()}
        params = {
            param: value or 0 if param in _ZERO_IS_NONE else value
            for param, value in given.items()
            if value is not None or param in _ZERO_IS_NONE
        }
        params |= self._other_params(left)
        for name, value in left.items():
            if not (value is None or name in self.names.values() or _IDLE.fullmatch(name)):
                raise self.refusal(name, value, "has nothing for it")
        return params

    def settings(self, params: Mapping[str, Any]) -> Settings:
        settings = {}
        for param, setting in self.names.items():
            # Configs check their types, and a whole number has lost its point.
            value = float(params[param]) if _REAL.fullmatch(param) else params[param]
            settings[setting] = value or None if param in _ZERO_IS_NONE else value
        return {**self.fixed, **settings, **self._other_settings(params)}

    def fits(self, params: Mapping[str, Any]) -> bool:
        return params.keys() >= {*self.names, *ROPE_PARAMS}

    def refusal(self, setting: str, value: object, reason: str) -> UsageError:
        return UsageError(f"the config has {setting} = {value!r}, and {self.spec} {reason}")

    def _other_params(self, left: Settings) -> Params:
        """Take from `left` the settings that these params stand for."""
        if set(kinds := left.pop("layer_types", None) or ()) - {_FULL}:
            raise self.refusal("layer_types", kinds, "has one kind of layer")
        return rope_params(left.pop("rope_parameters"), left["max_position_embeddings"])

    def _other_settings(self, params: Mapping[str, Any]) -> Settings:
        longest = round(params["rope_context"] * params["rope_factor"])
        stretched = {"max_position_embeddings": longest} if longest else {}
        return {"rope_parameters": rope_settings(params), **stretched}


class _GPT2(Family):
    def fits(self, params: Mapping[str, Any]) -> bool:
        return params.keys() >= self.names.keys()

    def _other_params(self, left: Settings) -> Params:
        return {}

    def _other_settings(self, params: Mapping[str, Any]) -> Settings:
        return {}


class _Gemma3(Family):
    def _other_params(self, left: Settings) -> Params:
        kinds, ropes = list(left.pop("layer_types")), dict(left.pop("rope_parameters"))
        period = [*kinds, _FULL].index(_FULL) + 1
        if kinds != _layer_types(len(kinds), period):
            raise self.refusal("layer_types", kinds, "has full attention at even intervals")
        longest = left["max_position_embeddings"]
        local = rope_params(ropes[_LOCAL], longest)
        if local.keys() != {"rope_base"}:
            raise self.refusal("rope_parameters", ropes, "stretches only full attention")
        own = {"period": period, "local_rope_base": local["rope_base"]}
        return own | rope_params(ropes[_FULL], longest)

    def _other_settings(self, params: Mapping[str, Any]) -> Settings:
        settings = super()._other_settings(params)
        local = {"rope_type": "default", "rope_theta": float(params["local_rope_base"])}
        return settings | {
            "layer_types": _layer_types(params["depth"], params["period"]),
            "rope_parameters": {_LOCAL: local, _FULL: settings["rope_parameters"]},
        }


def _layer_types(depth: int, period: int) -> list[str]:
    return [_LOCAL if (layer + 1) % period else _FULL for layer in range(depth)]


FAMILIES = (
    Family("llama", "Llama", _LLAMA | _BIASES | {"mlp_bias": "mlp_bias"}, _SILU),
    Family("mistral", "Mistral", _LLAMA | _WINDOW, _SILU),
    Family(
        "mixtral",
        "Mixtral",
        _LLAMA | _WINDOW | {"experts": "num_local_experts", "active": "num_experts_per_tok"},
        {**_SILU, "router_jitter_noise": 0.0},
    ),
    Family("qwen2", "Qwen2", _LLAMA, {**_SILU, "use_sliding_window": False}),
    Family("qwen3", "Qwen3", _LLAMA | _BIASES, {**_SILU, "use_sliding_window": False}),
    _Gemma3(
        "gemma3_text",
        "Gemma3",
        _LLAMA
        | _BIASES
        | _WINDOW
        | {"query_scalar": "query_pre_attn_scalar", "softcap": "final_logit_softcapping"},
        {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False},
    ),
    _GPT2(
        "gpt2",
        "GPT2",
        {
            "vocab": "vocab_size",
            "longest": "n_positions",
            "width": "n_embd",
            "hidden": "n_inner",
            "depth": "n_layer",
            "heads": "n_head",
            "eps": "layer_norm_epsilon",
            "tied": "tie_word_embeddings",
            "embedding_dropout": "embd_pdrop",
            "attention_dropout": "attn_pdrop",
            "residual_dropout": "resid_pdrop",
        },
        {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
    ),
)


def family_of(config: Any) -> Family:
    for family in FAMILIES:
        if family.model_type == config.model_type:
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise UsageError(f"the config has model_type = {config.model_type!r}; modspec has {known}")
