"""The defaults of training, and a check of the optimizer's settings that needs no model."""

import inspect
from collections.abc import Mapping
from typing import Any

from modspec.diagnostics import UsageError, suggestion
from modspec.runtime.optim.optimizer import ModularOptimizer
from modspec.runtime.optim.settings import validate

_ARGUMENTS = inspect.signature(ModularOptimizer).parameters
DEFAULT_RATE: float = _ARGUMENTS["lr"].default
DEFAULT_BATCH_SIZE = 32


def check_settings(settings: Mapping[str, Any]) -> None:
    for name in settings.keys() - _ARGUMENTS.keys():
        hint = suggestion(name, _ARGUMENTS, "a spec's params go in `params`")
        raise UsageError(f"neither `train` nor the optimizer takes `{name}`; {hint}")
    try:
        validate(settings)
    except ValueError as problem:
        raise UsageError(str(problem)) from None
