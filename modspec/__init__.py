"""Compiles `.mod` specs into well-normed PyTorch models and their optimizers."""

import importlib
from typing import TYPE_CHECKING, Any

from modspec.diagnostics import Diagnostic, SpecError, UsageError
from modspec.loading import load, optimizer_for

if TYPE_CHECKING:
    from modspec.interop.adoption.adopting import adopt
    from modspec.interop.hugging_face.loading import from_pretrained
    from modspec.interop.hugging_face.saving import save_pretrained
    from modspec.interop.torch_modules.importing import from_module, to_spec
    from modspec.training.data.arrays import Arrays
    from modspec.training.data.images import Images
    from modspec.training.data.tables import Table
    from modspec.training.data.text import Text
    from modspec.training.data.tokens import Tokens
    from modspec.training.loop import minimize
    from modspec.training.runs.run import Run, load_run
    from modspec.training.runs.train import train

# These need torch, which checking and compiling do without.
_HOMES = {
    "from_pretrained": "interop.hugging_face.loading",
    "save_pretrained": "interop.hugging_face.saving",
    "adopt": "interop.adoption.adopting",
    "from_module": "interop.torch_modules.importing",
    "to_spec": "interop.torch_modules.importing",
    "Arrays": "training.data.arrays",
    "Images": "training.data.images",
    "Table": "training.data.tables",
    "Text": "training.data.text",
    "Tokens": "training.data.tokens",
    "minimize": "training.loop",
    "Run": "training.runs.run",
    "load_run": "training.runs.run",
    "train": "training.runs.train",
}

__all__ = [
    "Arrays",
    "Diagnostic",
    "Images",
    "Run",
    "SpecError",
    "Table",
    "Text",
    "Tokens",
    "UsageError",
    "adopt",
    "from_module",
    "from_pretrained",
    "load",
    "load_run",
    "minimize",
    "optimizer_for",
    "save_pretrained",
    "to_spec",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'modspec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"modspec.{_HOMES[name]}"), name)
