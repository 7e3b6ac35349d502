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


def validate(group: Mapping[str, Any]) -> None:
    for name, limit in _LIMITS.items():
        if not 0 <= group[name] < limit:
            raise ValueError(f"{name} must be at least 0 and under {limit}; got {group[name]}")
    for name, choices in _CHOICES.items():
        if group[name] not in choices:
            raise ValueError(f"{name} must be one of {choices}; got {group[name]!r}")
