"""Where each of a shipped spec's weights lies among those of the `transformers` model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from modspec.interop.hugging_face.families import Family

_IN_BLOCK = re.compile(r"(.*?)\.((?:attn|mlp)\w*\..*)")
_GPT2 = {
    "table": "transformer.wte",
    "positions": "transformer.wpe",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "attn_norm": "ln_1",
    "mlp_norm": "ln_2",
    **{f"attn.{name}": "attn.c_attn" for name in "qkv"},
    "attn.out": "attn.c_proj",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
_LLAMA = {
    "table": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"attn.{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn.{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn.out": "self_attn.o_proj",
    **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "mlp.router": "mlp.gate",
    "mlp.experts.gate": "mlp.experts.gate_up_proj",
    "mlp.experts.up": "mlp.experts.gate_up_proj",
    "mlp.experts.down": "mlp.experts.down_proj",
}
_GEMMA = _LLAMA | {
    "attn_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_LAYERS = {"gpt2": _GPT2, "gemma3_text": _GEMMA}


class _Stored(NamedTuple):
    """How transformers keeps one tensor."""

    key: str
    rows: int
    """The axis along which it joins several of the spec's weights."""
    is_transposed: bool
    offset: int
    """What the spec's weight has more."""


def to_spec_weights(
    family: Family, keys: Iterable[str], theirs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    weights = {}
    for stored, parts in _layout(family, keys).items():
        tensor = theirs[stored.key].t() if stored.is_transposed else theirs[stored.key]
        tensor = tensor + stored.offset if stored.offset else tensor
        for key, part in zip(parts, tensor.chunk(len(parts), stored.rows), strict=True):
            # Parts that shared their memory could not be saved with safetensors.
            own = part.clone(memory_format=torch.contiguous_format) if parts[1:] else part
            weights[key] = own.contiguous()
    return weights


def to_transformers_weights(family: Family, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Raises a `KeyError` for a layer that the family lacks."""
    weights = {}
    for stored, parts in _layout(family, ours).items():
        tensor = torch.cat([ours[key] for key in parts], stored.rows) - stored.offset
        weights[stored.key] = (tensor.t() if stored.is_transposed else tensor).contiguous()
    return weights


def _layout(family: Family, keys: Iterable[str]) -> dict[_Stored, list[str]]:
    """`keys` are in the order of the `state_dict`, which is that of the blocks, and of q, k, v."""
    is_gpt2, layers = family.model_type == "gpt2", _LAYERS.get(family.model_type, _LLAMA)
    numbers: dict[str, int] = {}
    layout = defaultdict(list)
    for key in keys:
        inner, prefix = key, ""
        if found := _IN_BLOCK.fullmatch(key):
            inner, number = found[2], numbers.setdefault(found[1], len(numbers))
            prefix = f"transformer.h.{number}." if is_gpt2 else f"model.layers.{number}."
        layer, _, name = re.sub(r"\.(gain|shift)\.", ".", inner).rpartition(".")
        is_expert = ".experts." in inner
        stored = _Stored(
            key=prefix + layers[layer] + ("" if is_expert else f".{name}"),
            rows=int(is_expert),
            is_transposed=is_gpt2 and bool(prefix),
            offset=int(layers is _GEMMA and layer.endswith("norm")),
        )
        layout[stored].append(key)
    return layout
