"""A function that builds a torch module, matched with its data and called at several sizes."""

import ast
import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from modspec.diagnostics import UsageError
from modspec.files import digest
from modspec.interop.adoption.adopting import planned
from modspec.interop.adoption.optimizer import AdoptedOptimizer
from modspec.interop.adoption.planning import Plan
from modspec.interop.adoption.summary import summary
from modspec.own_functions import import_reference
from modspec.shapes import Kind, TensorType
from modspec.training.data.batches import Batch, Data, Interface, Request, Source, extremes
from modspec.training.data.fit import check_range, check_targets
from modspec.training.feeding import Fed
from modspec.training.objective import Objective, OwnLoss, as_tuple
from modspec.training.sizes import Trainable, label_of

_EXAMPLES = 2


@dataclass(frozen=True, eq=False)
class ModuleSize(Trainable):
    build: Callable[[], Fed]
    arguments: Mapping[str, str]
    code: str
    """The text of the file that the function is in."""
    example: tuple[Tensor, ...]

    @property
    def params(self) -> dict[str, str]:
        return dict(self.arguments)

    @property
    def weight_count(self) -> int:
        return self._first[0]

    @property
    def fingerprint(self) -> str:
        return self._first[1]

    @property
    def summary(self) -> str:
        """What `adopt` would print."""
        return self._first[2]

    @property
    def spec_fingerprint(self) -> str:
        return digest(self.code.encode())

    @functools.cached_property
    def _first(self) -> tuple[int, str, str]:
        model = self.model(seed=0)
        plan = planned(model.inner, model.arguments(self.example))
        layout = [(w.key, w.shape, repr(w.norm), f"{w.scale:.3g}") for w in plan.weights]
        count = sum(parameter.numel() for parameter in model.parameters())
        return count, digest(json.dumps(layout).encode()), summary(model.inner, plan)

    def model(self, seed: int) -> Fed:
        torch.manual_seed(seed)
        return self.build()

    def plan(self, model: nn.Module) -> Plan:
        return planned(model, self.example)

    def optimizer(self, model: nn.Module, **settings: Any) -> Any:
        return AdoptedOptimizer(model, self.plan(model).weights, **settings)

    def check_batch(self, batch: Batch) -> None:
        if not self.objective.own and not all(y.is_floating_point() for y in batch.targets):
            self.check_classes(extremes(batch))

    def check_classes(self, ends: Batch) -> None:
        for output, targets in zip(self.objective.outputs, ends.targets, strict=False):
            if not targets.is_floating_point():
                check_range("targets", targets, output.channels, "output channels")


class ModuleTask:
    """An argument is set by the choice of size, else the user, else the data."""

    def __init__(self, reference: str, fixed: Mapping[str, str], loss: str | None) -> None:
        self._reference, self._fixed = reference, fixed
        self._function, self._code = import_reference(reference)
        if isinstance(self._function, nn.Module) or not callable(self._function):
            raise UsageError(f"{reference} must be a function or a class that builds a new module")
        self._signature = inspect.signature(self._function)
        self._loss = None if loss is None else OwnLoss(loss)

    def read(self, source: Source, most_held_out: int, choice: Mapping[str, str]) -> Data:
        @functools.cache
        def interface() -> Interface:
            arguments = {**self._fixed, **choice}
            if self._mismatch(arguments):  # The data may yet give it `features`, say.
                return Interface({"inputs": None})
            with _naming(choice):
                model = self._built(arguments, None)
            types = {name: _type_of(x) for name, x in model.examples.items()}
            return Interface({name: types.get(name) for name in model.inputs}, unfed=model.unfed)

        return source.read(Request(interface, most_held_out))

    def sizes(self, choices: Sequence[Mapping[str, str]], data: Data | None) -> list[ModuleSize]:
        """The module at each choice of arguments, from the fewest weights to the most."""
        offered = data.params.items() if data else ()
        common = {name: str(x) for name, x in offered if name in self._signature.parameters}
        sizes = {}
        for choice in choices:
            with _naming(choice):
                size = self._size({**common, **self._fixed, **choice}, choice, data)
                sizes[size.label] = size.weight_count, size
        return [size for _, size in sorted(sizes.values(), key=lambda pair: pair[0])]

    def _size(
        self, arguments: Mapping[str, str], choice: Mapping[str, str], data: Data | None
    ) -> ModuleSize:
        if mismatch := self._mismatch(arguments):
            raise UsageError(f"{self._reference}{self._signature}: {mismatch}; see -D and --vary")
        batch = data.held_out[0].select(slice(_EXAMPLES)) if data else None
        count = None if self._loss else len(batch.targets) if batch else 1
        build = functools.partial(self._built, arguments, count)
        model = build().eval()
        if not (example := batch.inputs if batch else tuple(model.examples.values())):
            fix = "give data, or have the function return (module, example_inputs)"
            raise UsageError(f"{self._reference} has nothing to run on; {fix}")
        with torch.no_grad(), _blamed("the module does not run on the data"):
            outputs = () if self._loss else as_tuple(model(*example))
        targets = batch.targets if batch and not self._loss else outputs
        if len(outputs) != len(targets):
            raise UsageError(f"the module gives {len(outputs)} tensors for {len(targets)} targets")
        types = tuple(map(_output_type, outputs, targets))
        for output, target in zip(types, targets, strict=True):
            check_targets(output, target, {})
        values = {name: _value(text) for name, text in choice.items()}
        size = ModuleSize(
            label_of(choice) or type(model.inner).__name__,
            {name: float(x) for name, x in values.items() if isinstance(x, int | float)},
            Objective(types, self._loss),
            build,
            arguments,
            self._code,
            example,
        )
        if data:
            size.check_classes(data.extremes or extremes(*data.held_out))
        return size

    def _mismatch(self, arguments: Mapping[str, str]) -> str | None:
        try:
            self._signature.bind(**arguments)
        except TypeError as mismatch:
            return str(mismatch)
        return None

    def _built(self, arguments: Mapping[str, str], output_count: int | None) -> Fed:
        with _blamed(f"{self._reference} failed"):
            built = self._function(**{name: _value(text) for name, text in arguments.items()})
        model = Fed(built)
        model.output_count = output_count
        return model


def _value(text: str) -> Any:
    """A Python literal, a fraction, a spec's `true` or `false`, or else the text itself."""
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.strip().title() if text in ("true", "false") else text.strip())
    with contextlib.suppress(ValueError, ZeroDivisionError):
        return float(Fraction(text))
    return text


def _type_of(x: Tensor) -> TensorType:
    kind: Kind = "index" if not x.is_floating_point() else "image" if x.dim() == 4 else "float"
    return TensorType(kind="mask" if x.dtype == torch.bool else kind, axes=tuple(x.shape[1:]))


def _output_type(output: Tensor, targets: Tensor) -> TensorType:
    """Classes lie along the last axis, or as for torch's `cross_entropy` along the second."""
    is_last = targets.is_floating_point() or output.shape[:-1] == targets.shape or output.dim() < 3
    return TensorType(kind="float" if is_last else "image", axes=tuple(output.shape[1:]) or (1,))


@contextlib.contextmanager
def _blamed(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # The user's own code may raise anything.
        reason = str(failure).strip().partition("\n")[0]
        raise UsageError(f"{problem}: {type(failure).__name__}: {reason}") from failure


@contextlib.contextmanager
def _naming(choice: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except UsageError as mistake:
        raise UsageError(f"at {label_of(choice)}: {mistake}" if choice else str(mistake)) from None
