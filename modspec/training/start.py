"""The weights that training starts from, if not new ones."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from modspec.analysis.report import Report
from modspec.diagnostics import UsageError
from modspec.interop.hugging_face.library import has_tokenizer
from modspec.interop.hugging_face.loading import from_pretrained
from modspec.loading import as_overrides
from modspec.training.data.encodings import Encoding, TextEncoding
from modspec.training.data.tokens import DEFAULT_CONTEXT
from modspec.training.runs.folder import RunFolder
from modspec.training.weights import read_weights

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


@dataclass(frozen=True)
class Start:
    source: Path | Mapping[str, Tensor]
    params: Mapping[str, str] = field(default_factory=dict)
    """Values for a spec that has params of these names."""
    encoding: Encoding | None = None
    configs: Mapping[str, Any] = field(default_factory=dict)
    """What `from_pretrained` gave the model for `save_pretrained`."""

    def without_weights(self) -> "Start":
        return replace(self, source={})

    def weights(self, report: Report) -> dict[str, Tensor]:
        """By the spec's keys. Those that it lacks, such as an adapter's, keep their starts."""
        if isinstance(self.source, Path):
            return read_weights(self.source, report)
        shapes = {each.key: each.weight.shape for each in report.weights} | report.buffers()
        # A LoRA keeps `q.weight` as `q.base.weight`.
        keys = {key.replace(".base.", "."): key for key in shapes} | {key: key for key in shapes}
        for key, tensor in self.source.items():
            if key not in keys:
                raise UsageError(f"the start has `{key}`, which the spec lacks")
            if tensor.shape != shapes[keys[key]]:
                found = (
                    f"{list(tensor.shape)} in the start and {list(shapes[keys[key]])} in the spec"
                )
                raise UsageError(f"`{key}` is {found}")
        return {keys[key]: tensor for key, tensor in self.source.items()}


def start_from(given: Any) -> Start:
    """A checkpoint file, a run's folder, a Hugging Face name or folder, a model or its weights."""
    if isinstance(given, Mapping):
        return Start(given)
    if isinstance(given, nn.Module):
        return _of_model(given)
    path = Path(given)
    if path.is_file() or path.suffix in _FILE_SUFFIXES:
        return Start(path)
    if (folder := RunFolder(path)).is_run:
        setup = folder.finished_setup()
        return Start(safetensors.torch.load_file(folder.weights), setup.params, folder.encoding())
    return _of_model(from_pretrained(os.fspath(given)))


def _of_model(model: nn.Module) -> Start:
    params = as_overrides(getattr(model, "_params", {}))
    configs = {
        name: x for name, x in vars(model).items() if name in ("config", "generation_config")
    }
    source = getattr(configs.get("config"), "name_or_path", "")
    is_known = source and not Path(source).is_file() and has_tokenizer(source)
    encoding = TextEncoding(context=DEFAULT_CONTEXT, tokenizer=source) if is_known else None
    return Start(model.state_dict(), params, encoding, configs)
