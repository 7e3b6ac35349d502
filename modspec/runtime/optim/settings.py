"""The hyperparameters of one parameter group."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

Base = Literal["momentum", "adam"]
Update = Literal["dualize", "normalize"]
Constraint = Literal["ball", "manifold"]

_LIMITS = {
    "lr": math.inf,
    "weight_decay": math.inf,
    "momentum": 1,
    "beta2": 1,
    "slow_momentum": math.inf,
}
_CHOICES = {
    "base": ("momentum", "adam"),
    "update": ("dualize", "normalize"),
    "constraint": ("ball", "manifold"),
}


class Settings(NamedTuple):
    """`ModularOptimizer` describes each."""

    lr: float | Tensor
    momentum: float
    nesterov: bool
    weight_decay: float
    slow_momentum: float
    base: Base
    beta2: float
    update: Update
    accurate: bool
    constraint: Constraint


def settings_of(group: Mapping[str, Any]) -> Settings:
    return Settings._make(group[name] for name in Settings._fields)


def validate(settings: Mapping[str, Any]) -> None:
    """Check those that are given."""
    for name, value in settings.items():
        if name in _LIMITS and not 0 <= value < _LIMITS[name]:
            raise ValueError(f"{name} must be at least 0 and under {_LIMITS[name]}; got {value}")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {_CHOICES[name]}; got {value!r}")
