"""`from_pretrained`."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modspec.diagnostics import UsageError
from modspec.files import SpecFile
from modspec.interop.hugging_face.families import family_of
from modspec.interop.hugging_face.keys import to_spec_weights
from modspec.interop.hugging_face.library import reading, transformers
from modspec.loading import Origin, as_overrides, compiled

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.index.json")


def from_pretrained(
    source: str | os.PathLike[str] | Any, *, dtype: torch.dtype = torch.float32, **settings: Any
) -> nn.Module:
    """A generated model with a Hugging Face checkpoint's weights, in evaluation mode.

    Args:
        source: A name on the hub, a folder, or a `transformers` model. A config, or its file,
            gives a model to train from scratch.
        dtype: Of the weights.
        settings: Values that replace the config's.

    Raises `UsageError`, with the name of any setting that the family's spec cannot follow.
    """
    whole = _config(source)
    config = whole.get_text_config() if whole.model_type == "gemma3" else whole
    config.update({"name_or_path": whole.name_or_path, **settings})
    family = family_of(config)
    origin = Origin(SpecFile(Path(family.spec)), as_overrides(family.params(config)))
    kind: type[nn.Module] = getattr(compiled(origin)[1], family.name)
    if is_bare(source):
        model, reference = kind().to(dtype), None
        if isinstance(source, str | os.PathLike) and Path(source).is_dir():
            warnings.warn(f"{source} has no weights, so the model is untrained", stacklevel=2)
    else:
        reference = source if isinstance(source, nn.Module) else _reference(source, whole, dtype)
        theirs = {
            key.replace(".language_model.", "."): tensor.to(dtype, copy=reference is source)
            for key, tensor in reference.state_dict().items()
        }
        with torch.device("meta"):
            model = kind().eval()
        model.load_state_dict(to_spec_weights(family, model.state_dict(), theirs), assign=True)
    # `save_pretrained` writes these back.
    vars(model).update(
        config=config, generation_config=getattr(reference, "generation_config", None)
    )
    return model


def is_bare(source: object) -> bool:
    """Whether it is a config without weights."""
    if not isinstance(source, str | os.PathLike):
        return not isinstance(source, nn.Module)
    path = Path(source)
    return path.exists() and not any(any(path.glob(pattern)) for pattern in _WEIGHT_FILES)


def _config(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        with reading(f"the config of {source}"):
            config = transformers().AutoConfig.from_pretrained(source, trust_remote_code=False)
    elif isinstance(config := getattr(source, "config", source), transformers().PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        kind = type(source).__name__
        raise UsageError(f"expected a name, a folder, a config or a model; got a {kind}")
    return config


def _reference(source: str | os.PathLike[str], config: Any, dtype: torch.dtype) -> Any:
    with reading(f"the weights of {source}"):
        reference, found = transformers().AutoModelForCausalLM.from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    if missing := found["missing_keys"]:  # transformers would draw them at random.
        raise UsageError(f"{source} lacks {len(missing)} weights, such as `{min(missing)}`")
    return reference
