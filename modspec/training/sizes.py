"""One spec, matched with its data and compiled at one or more values of its params."""

import contextlib
import functools
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from modspec.analysis.report import Report
from modspec.diagnostics import Sources, SpecError, UsageError
from modspec.files import SpecFile, digest
from modspec.loading import Origin, as_overrides, compiled, optimizer_for
from modspec.own_functions import source_digests
from modspec.training.data.batches import Batch, Data, Interface, Request, Source, fingerprint
from modspec.training.data.fit import Fit
from modspec.training.objective import Objective, OwnLoss

if TYPE_CHECKING:
    from modspec.training.start import Start


@dataclass(frozen=True, eq=False)
class Trainable(ABC):
    """A model at one size, with its loss: from a spec, or from a function that builds a module."""

    label: str
    """The varied params, as in `width=64 depth=2`."""
    varied: Mapping[str, float]
    objective: Objective

    @property
    @abstractmethod
    def params(self) -> dict[str, str]: ...

    @property
    @abstractmethod
    def weight_count(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the model at this size, or its optimizer's plan, does."""

    @property
    @abstractmethod
    def spec_fingerprint(self) -> str:
        """Of the source that all the sizes come from."""

    @property
    def start_fingerprint(self) -> str | None:
        return None

    @abstractmethod
    def model(self, seed: int) -> nn.Module: ...

    @abstractmethod
    def optimizer(self, model: nn.Module, **settings: Any) -> Any: ...

    @abstractmethod
    def check_batch(self, batch: Batch) -> None:
        """Raises `UsageError` if it does not suit the model."""


@dataclass(frozen=True, eq=False)
class Size(Trainable):
    overrides: Mapping[str, str]
    report: Report
    package: ModuleType
    fit: Fit
    start: Mapping[str, Tensor]

    @property
    def params(self) -> dict[str, str]:
        return as_overrides(dict(self.report.model.params))

    @property
    def weight_count(self) -> int:
        return self.report.model.weight_count

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = [self.package.__name__, *source_digests(self.report.model)]
        return digest(json.dumps(parts).encode())

    @property
    def spec_fingerprint(self) -> str:
        return digest("".join(self.report.sources.texts.values()).encode())

    @property
    def start_fingerprint(self) -> str | None:
        return fingerprint(self.start[key] for key in sorted(self.start)) if self.start else None

    def model(self, seed: int) -> nn.Module:
        """On the CPU, so that a seed means the same for every device."""
        torch.manual_seed(seed)
        model: nn.Module = getattr(self.package, self.report.model.name)()
        try:
            model.load_state_dict(self.start, strict=False)
        except ValueError as refusal:
            raise UsageError(str(refusal)) from None
        return model

    def optimizer(self, model: nn.Module, **settings: Any) -> Any:
        return optimizer_for(model, **settings)

    def check_batch(self, batch: Batch) -> None:
        self.fit.check_batch(batch)


def label_of(choice: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in choice.items())


def grid(varied: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Every combination of these values."""
    return [
        dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())
    ]


@dataclass(frozen=True)
class Task:
    """A param is set by the choice of size, else the user, else the start, else the data."""

    file: SpecFile
    fixed: Mapping[str, str] = field(default_factory=dict)
    start: "Start | None" = None
    loss: OwnLoss | None = None

    def read(self, source: Source, most_held_out: int, choice: Mapping[str, str]) -> Data:
        @functools.cache
        def model() -> Interface:
            with self._naming(choice):
                return Interface.of(self.file.elaborate({**self.overrides(None), **choice}))

        return source.read(
            Request(model, most_held_out, self.start.encoding if self.start else None)
        )

    def overrides(self, data: Data | None) -> dict[str, str]:
        offered = {**(data.params if data else {}), **(self.start.params if self.start else {})}
        declared = self.file.params()
        return {name: str(x) for name, x in offered.items() if name in declared} | dict(self.fixed)

    def sizes(self, choices: Sequence[Mapping[str, str]], data: Data | None) -> list[Size]:
        """The spec at each choice of params, from the fewest weights to the most."""
        common, sizes = self.overrides(data), dict[object, Size]()
        for choice in choices:
            with self._naming(choice) as label:
                overrides = {**common, **choice}
                report, package = compiled(Origin(self.file, overrides))
                fit = Fit(report, has_own_loss=self.loss is not None)
                if data:
                    fit.check(data)
                start = self.start.weights(report) if self.start else {}
            varied = {name: float(value) for name, value in report.model.params if name in choice}
            objective, label = (
                Objective(report.model.body.output, self.loss),
                label or report.model.name,
            )
            size = Size(label, varied, objective, overrides, report, package, fit, start)
            sizes.setdefault((size.fingerprint, *varied), size)
        return sorted(sizes.values(), key=lambda size: size.weight_count)

    @contextlib.contextmanager
    def _naming(self, choice: Mapping[str, str]) -> Iterator[str]:
        """Say in any error which size is at fault."""
        label = label_of(choice)
        try:
            yield label
        except SpecError as failure:
            name = f"{self.file.path} ({label})" if label else str(self.file.path)
            texts = failure.sources.texts if failure.sources else {}
            raise SpecError(failure.diagnostics, Sources(name, texts)) from None
        except UsageError as mistake:
            raise UsageError(f"at {label}: {mistake}" if label else str(mistake)) from None


def remarks(sizes: Sequence[Size], data: Data | None) -> list[str]:
    """What the user should hear before any training."""
    size = sizes[0]
    notes = [*data.notes, *size.fit.cautions(data)] if data else []
    new = [weight.key for weight in size.report.weights if weight.key not in size.start]
    if size.start and new:
        notes.append(f"{len(new)} weights, such as `{new[0]}`, are not in the start, and are new")
    return notes
