"""Reads a model's weights from a file, without ever running code from it."""

import os
import pickle
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from modspec.analysis.report import Report
from modspec.diagnostics import UsageError

_DAMAGE = (RuntimeError, EOFError, LookupError, OSError, ValueError, struct.error)
_WRAPPER_NAMES = ("_orig_mod.", "_checkpoint_wrapped_module.")


def read_weights(path: Path, report: Report) -> dict[str, Tensor]:
    """A `.safetensors` file, or a `state_dict` saved by torch, alone or as an entry of a dict."""
    with path.open("rb") as file:
        start, length = file.read(2), file.seek(0, os.SEEK_END)
    try:
        if path.suffix == ".safetensors":
            saved = safetensors.torch.load_file(path)
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, *_DAMAGE):
        is_cut = start == b"PK" and not zipfile.is_zipfile(path)
        if is_cut or path.suffix == ".safetensors" or not length:
            problem = f"is cut short or damaged, at {length:,} bytes"
            raise UsageError(f"{path} {problem}; save or copy it again") from None
        raise UsageError(
            f"{path} is damaged, or not a checkpoint of tensors alone; save `model.state_dict()` "
            "with torch.save, or as a .safetensors file"
        ) from None

    expected = {each.key: each.weight.shape for each in report.weights}
    buffers = report.buffers()
    expected |= buffers
    entries = [saved, *saved.values()] if isinstance(saved, Mapping) else []
    candidates = [_unwrapped(each, expected) for each in entries if isinstance(each, Mapping)]
    matches = [each for each in candidates if each.keys() == expected.keys()]
    if len(matches) > 1:
        raise UsageError(
            f"{path} holds {len(matches)} sets of weights; save the one that you mean alone"
        )
    if not matches:
        nearest = max(candidates, key=lambda each: len(each.keys() & expected), default={})
        missing, extra = expected.keys() - nearest, nearest.keys() - expected
        problem = (
            f"has no `{min(missing)}`" if missing else f"has `{min(extra)}`, which the spec lacks"
        )
        raise UsageError(
            f"{path} {problem}; give the spec, and the -D values, that it was made with"
        )
    for key, tensor in matches[0].items():
        if tensor.shape != expected[key]:
            shapes = f"{list(tensor.shape)} in {path} and {list(expected[key])} in the spec"
            raise UsageError(f"`{key}` is {shapes}; give the -D values that it was made with")
        if not (
            (tensor.is_floating_point() or key in buffers) and tensor.double().isfinite().all()
        ):
            raise UsageError(f"`{key}` in {path} is not all finite floating-point numbers")
    return matches[0]


def _unwrapped(state: Mapping[object, object], expected: Mapping[str, object]) -> dict[str, Tensor]:
    """The tensors, without the names that DDP, `torch.compile` and checkpointing add."""
    weights = {}
    for name, value in state.items():
        key = str(name)
        for wrapper in _WRAPPER_NAMES:
            key = key.replace(wrapper, "")
        if isinstance(value, Tensor):
            weights[key if key in expected else key.removeprefix("module.")] = value.detach()
    return weights
