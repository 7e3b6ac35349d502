"""Probes a module that has no spec, with the optimizer that `adopt` gives it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from modspec.interop.adoption.optimizer import AdoptedOptimizer
from modspec.training.modules import ModuleSize
from modspec.verification.probe.readings import Probe, Protocol, Site


class ModuleProbe(Probe):
    def __init__(self, size: ModuleSize, protocol: Protocol, seed: int) -> None:
        self._given = size.example
        super().__init__(size, protocol, seed)
        self._plan = size.plan(self._model).weights

    def _example(self) -> Sequence[Tensor]:
        return self._given

    def _planned_output(self) -> tuple[None, float]:
        return None, 1.0

    def _optimizer(self, *, is_measured: bool, **settings: Any) -> torch.optim.Optimizer:
        return AdoptedOptimizer(self._model, self._plan, **settings)

    def _sites(self) -> Iterator[Site]:
        """Weights of one role whose names differ only in their numbers are read together."""
        sites = defaultdict(list)
        for weight in AdoptedOptimizer(self._model, self._plan).weight_plan:
            if weight.mass and self._model.get_parameter(weight.key).requires_grad:
                name = re.sub(r"\b\d+\b", "*", weight.key.partition(".")[2])
                sites[name, weight.role].append(weight)
        total = sum(weight.mass for copies in sites.values() for weight in copies)
        names = Counter(name for name, _ in sites)
        for (name, role), copies in sites.items():
            yield Site(
                (name, role),
                name if names[name] == 1 else f"{name} ({role})",
                None,
                [weight.key for weight in copies],
                share=sum(weight.mass for weight in copies) / total,
                room=min((weight.planned or 1) / weight.scale for weight in copies),
                is_bias=copies[0].is_bias,
            )
