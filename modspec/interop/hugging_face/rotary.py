"""A config's `rope_parameters`, as the params of llama.mod and back."""

from collections.abc import Mapping
from typing import Any

from modspec.diagnostics import UsageError

ROPE_PARAMS = ("rope_base", "rope_factor", "rope_context", "rope_slow", "rope_fast", "yarn")

_BASE = {"rope_base": "rope_theta"}
_FACTOR = _BASE | {"rope_factor": "factor"}
_CONTEXT = _FACTOR | {"rope_context": "original_max_position_embeddings"}
_NAMES = {
    "default": _BASE,
    "linear": _FACTOR,
    "llama3": _CONTEXT | {"rope_slow": "low_freq_factor", "rope_fast": "high_freq_factor"},
    "yarn": _CONTEXT | {"rope_slow": "beta_slow", "rope_fast": "beta_fast"},
}
_HARMLESS = {"partial_rotary_factor": 1, "truncate": True}


def rope_params(rope: Mapping[str, Any], longest: int) -> dict[str, Any]:
    left = {name: value for name, value in rope.items() if value is not None and name != "type"}
    if (kind := left.pop("rope_type", "default")) not in _NAMES:
        raise UsageError(f"the config has rope_type = {kind!r}; modspec has {', '.join(_NAMES)}")
    if kind == "yarn":
        factor = longest / left[_CONTEXT["rope_context"]]
        left = {"factor": factor, "beta_slow": 1, "beta_fast": 32} | left
    params = {param: left.pop(setting) for param, setting in _NAMES[kind].items()}
    for name, value in left.items():
        if value != _HARMLESS.get(name):
            raise UsageError(
                f"the config's rope_parameters have {name} = {value!r}, and modspec has nothing "
                "for it"
            )
    return params | ({"yarn": True} if kind == "yarn" else {})


def rope_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    if params["rope_factor"] == 1:
        kind = "default"
    else:
        kind = ("yarn" if params["yarn"] else "llama3") if params["rope_context"] else "linear"
    return {"rope_type": kind} | {
        setting: params[param] if param == "rope_context" else float(params[param])
        for param, setting in _NAMES[kind].items()
    }
