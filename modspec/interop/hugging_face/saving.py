"""`save_pretrained`."""

import copy
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from modspec.diagnostics import UsageError
from modspec.interop.calls import unwrapped
from modspec.interop.hugging_face.families import FAMILIES, Family
from modspec.interop.hugging_face.keys import to_transformers_weights
from modspec.interop.hugging_face.library import has_tokenizer, load_tokenizer, transformers
from modspec.runtime.distributed.layout import whole
from modspec.writing import staged

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_TRIAL_LENGTH = 32
_NO_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None
) -> None:
    """Write a folder that `transformers` loads. A LoRA's updates are added to its weights.

    The model's spec is a shipped one, or uses one. The tokenizer is by default that of the
    checkpoint that the model came from. Raises `UsageError`, and writes nothing, if `transformers`
    would compute other logits.
    """
    if Path(folder).is_file():
        raise UsageError(f"{folder} is a file, not a folder")
    reference = _converted(unwrapped(model))
    source = reference.config.name_or_path
    if tokenizer is None and source and _has_tokenizer(source):
        tokenizer = load_tokenizer(source)
    # The weights may still be mapped from the very files that these replace.
    with staged(Path(folder, "config.json")) as (_, new):
        reference.save_pretrained(new)
        if tokenizer is not None:
            tokenizer.save_pretrained(new)
        for path in new.glob("*.safetensors"):  # These are made for their owner alone.
            shutil.copymode(new / "config.json", path)
        written = {path.replace(Path(folder, path.name)) for path in sorted(new.iterdir())}
    for path in set(Path(folder).iterdir()) - written:
        if _WEIGHT_FILE.fullmatch(path.name):
            path.unlink()  # transformers might load it in place of the new weights.


def _has_tokenizer(source: str) -> bool:
    try:
        return has_tokenizer(source)
    except OSError:  # The folder has gone since the model was loaded.
        return False


def _converted(model: Any) -> Any:
    weights = _merged({key: whole(tensor) for key, tensor in model.state_dict().items()})
    problem = "its spec is not one that ships with modspec, nor uses one"
    for number, (family, config) in enumerate(_configs(model)):
        try:
            reference = _reference(config, to_transformers_weights(family, weights))
            _compare(model, reference)
        except (KeyError, UsageError) as misfit:
            if not number:
                cause = f"it has a layer {misfit}" if isinstance(misfit, KeyError) else misfit
                problem = f"as a {family.name}, {cause}"
        else:
            if generation := getattr(model, "generation_config", None):
                reference.generation_config = generation
            return reference
    raise UsageError(f"transformers cannot run this {type(model).__name__}: {problem}")


def _configs(model: nn.Module) -> Iterator[tuple[Family, Any]]:
    """The families that it may belong to, likeliest first."""
    params, own = getattr(model, "_params", {}), getattr(model, "config", None)
    fitting = [family for family in FAMILIES if family.fits(params)]
    # A short trial cannot see a window, so a family that has none must not take such a model.
    fitting = [each for each in fitting if "window" in each.names or not params.get("window")]
    for family in sorted(fitting, key=lambda each: each.name != type(model).__name__):
        settings = family.settings(params)
        if own is not None and own.model_type == family.model_type:
            config = copy.deepcopy(own)
            config.update({k: v for k, v in settings.items() if k != "max_position_embeddings"})
        else:
            config = transformers().AutoConfig.for_model(
                family.model_type, **settings, **_NO_TOKENS
            )
        yield family, config


def _merged(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`x.base.weight + x.up.weight · x.down.weight` becomes `x.weight`."""
    for key in [key for key in weights if key.endswith(".base.weight")]:
        up, down = (key.replace(".base.", f".{name}.") for name in ("up", "down"))
        if up in weights and down in weights:
            weights[key] = torch.addmm(weights[key], weights.pop(up), weights.pop(down))
    return {key.replace(".base.", "."): tensor for key, tensor in weights.items()}


def _reference(config: Any, weights: Mapping[str, Tensor]) -> Any:
    kind = transformers().MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        expected = {key: p.shape for key, p in kind(copy.deepcopy(config)).named_parameters()}
    found = {key: tensor.shape for key, tensor in weights.items()}
    if differing := [key for key in expected | found if expected.get(key) != found.get(key)]:
        raise UsageError(f"it differs in `{differing[0]}`")
    source, dtype = config.name_or_path, next(iter(weights.values())).dtype
    reference = kind.from_pretrained(None, config=config, state_dict=dict(weights), dtype=dtype)
    reference.config.name_or_path = source
    return reference


@torch.no_grad()
def _compare(model: nn.Module, reference: Any) -> None:
    """A spec that uses a shipped one may have changed what it computes."""
    config, was_training = reference.config, model.training
    shape = 1, min(_TRIAL_LENGTH, config.max_position_embeddings)
    tokens = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    try:
        ours = model.eval()(tokens.to(next(model.parameters()).device)).float().cpu()
    finally:
        model.train(was_training)
    theirs = reference(tokens.to(reference.device)).logits.float().cpu()
    allowed = 1e-3 if reference.dtype.itemsize >= 4 else 0.1
    if ours.shape != theirs.shape or not (ours - theirs).norm() <= allowed * theirs.norm():
        raise UsageError("it gives other logits")
