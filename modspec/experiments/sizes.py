"""One spec, checked and compiled at several values of its params."""

import itertools
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from modspec.analysis.report import Report
from modspec.diagnostics import SpecError, UsageError
from modspec.driver import check_source, package_files
from modspec.experiments.data import Data
from modspec.experiments.fit import check_fit, class_axis
from modspec.files import digest, read_spec
from modspec.loading import load
from modspec.syntax.parser import parse_spec


@dataclass(frozen=True, eq=False)
class Size:
    label: str
    """The varied params, as in `width=64 depth=2`."""
    report: Report
    package: ModuleType
    fingerprint: str
    """Changes when the generated model or its optimizer does."""

    @property
    def params(self) -> dict[str, str]:
        return {name: str(value).lower() for name, value in self.report.model.params}

    @property
    def weight_count(self) -> int:
        return self.report.model.body.weight_count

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


def compile_sizes(
    spec: Path, fixed: Mapping[str, str], varied: Mapping[str, Sequence[str]], data: Data
) -> list[Size]:
    """Every combination of the varied values, from the fewest weights to the most."""
    source = read_spec(spec)
    try:
        declared = {param.name.text for param in parse_spec(source).params}
    except SpecError as failure:
        raise SpecError(failure.diagnostics, str(spec), source) from None
    from_data = {name: str(value) for name, value in data.params.items() if name in declared}

    sizes: dict[str, Size] = {}
    for values in itertools.product(*varied.values()):
        chosen = dict(zip(varied, values, strict=True))
        label = " ".join(f"{name}={value}" for name, value in chosen.items())
        overrides = {**from_data, **fixed, **chosen}
        try:
            report = check_source(source, overrides, str(spec))
            check_fit(report.model, data)
        except SpecError as failure:
            name = f"{spec} ({label})" if label else str(spec)
            raise SpecError(failure.diagnostics, name, source) from None
        except UsageError as mistake:
            raise UsageError(f"at {label}: {mistake}" if label else str(mistake)) from None
        size = _compiled(spec, report, label or report.model.name)
        sizes.setdefault(size.fingerprint, size)
    return sorted(sizes.values(), key=lambda size: size.weight_count)


def _compiled(spec: Path, report: Report, label: str) -> Size:
    # The report has the spec's warnings, for the caller to show once rather than at each size.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        package = load(spec, **dict(report.model.params))
    return Size(label, report, package, digest(json.dumps(package_files(report)).encode()))
