"""One spec, checked and compiled at several values of its params."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from modspec.analysis.report import Report
from modspec.diagnostics import Sources, SpecError, UsageError
from modspec.experiments.data import Data
from modspec.experiments.fit import check_fit, class_axis
from modspec.files import SpecFile, digest
from modspec.loading import import_package
from modspec.own_functions import source_digests


@dataclass(frozen=True, eq=False)
class Size:
    label: str
    """The varied params, as in `width=64 depth=2`."""
    varied: Mapping[str, float]
    report: Report
    package: ModuleType
    fingerprint: str
    """Changes when the generated model, its optimizer or a `Custom` function does."""

    @property
    def params(self) -> dict[str, str]:
        return {name: str(value).lower() for name, value in self.report.model.params}

    @property
    def weight_count(self) -> int:
        return self.report.model.weight_count

    @property
    def class_axis(self) -> int:
        return class_axis(self.report.model.body.output[0])

    def model(self, seed: int, device: torch.device) -> nn.Module:
        """Initialised on the CPU, so that a seed means the same on every device."""
        torch.manual_seed(seed)
        model: nn.Module = getattr(self.package, self.report.model.name)()
        return model.to(device)

    def optimizer(self, model: nn.Module, **settings: Any) -> torch.optim.Optimizer:
        kind = getattr(self.package, f"{self.report.model.name}Optimizer")
        optimizer: torch.optim.Optimizer = kind(model, **settings)
        return optimizer


def grid(varied: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Every combination of these values."""
    return [
        dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())
    ]


def params_from_data(file: SpecFile, data: Data | None) -> dict[str, str]:
    declared, offered = file.params(), data.params if data else {}
    return {name: str(value) for name, value in offered.items() if name in declared}


def compile_sizes(
    spec: Path, fixed: Mapping[str, str], choices: Sequence[Mapping[str, str]], data: Data | None
) -> list[Size]:
    """The spec at each choice of params, from the fewest weights to the most."""
    file = SpecFile(spec)
    from_data = params_from_data(file, data)
    sizes: dict[object, Size] = {}
    for chosen in choices:
        label = " ".join(f"{name}={value}" for name, value in chosen.items())
        overrides = {**from_data, **fixed, **chosen}
        try:
            report = file.check(overrides)
            if data:
                check_fit(report.model, data)
        except SpecError as failure:
            name = f"{spec} ({label})" if label else str(spec)
            texts = failure.sources.texts if failure.sources else {}
            raise SpecError(failure.diagnostics, Sources(name, texts)) from None
        except UsageError as mistake:
            raise UsageError(f"at {label}: {mistake}" if label else str(mistake)) from None
        package = import_package(report, spec)
        fingerprint = digest(json.dumps([package.__name__, *source_digests(report.model)]).encode())
        varied = {name: float(value) for name, value in report.model.params if name in chosen}
        size = Size(label or report.model.name, varied, report, package, fingerprint)
        sizes.setdefault((fingerprint, *varied), size)
    return sorted(sizes.values(), key=lambda size: size.weight_count)
