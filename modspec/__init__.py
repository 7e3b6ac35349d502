"""Compiles `.mod` specs into well-normed PyTorch models and their optimizers."""

from modspec.diagnostics import Diagnostic, SpecError, UsageError
from modspec.loading import load

__all__ = ["Diagnostic", "SpecError", "UsageError", "load"]
