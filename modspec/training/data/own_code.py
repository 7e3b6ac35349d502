"""Data and losses that the command line names in the user's Python files."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset, TensorDataset

from modspec.diagnostics import UsageError
from modspec.own_functions import import_reference, takes
from modspec.training.data.arrays import in_memory
from modspec.training.data.batches import Data, Request
from modspec.training.data.datasets import from_dataset
from modspec.training.data.functions import from_function
from modspec.training.data.tensors import Batcher


@dataclass(frozen=True)
class Objects:
    """A function that draws batches, a `Dataset`, a `DataLoader`, or tensors."""

    training: Any
    held_out: Any = None
    origin: str = "the data"

    def read(self, request: Request) -> Data:
        training, held_out = (
            each.tensors if type(each) is TensorDataset else each
            for each in (self.training, self.held_out)
        )
        if isinstance(training, tuple | dict) and isinstance(held_out, tuple | dict | None):
            batcher = Batcher(request.model(), self.origin)
            return in_memory(
                batcher(training), batcher(held_out) if held_out else None, request, self.origin
            )
        if not callable(training) or isinstance(training, Dataset):
            return from_dataset(self.training, self.held_out, request, self.origin)
        if held_out is not None:
            raise UsageError("a function gives its own held-out examples")
        return from_function(training, request, self.origin)


@dataclass(frozen=True)
class NamedFunction:
    reference: str

    def read(self, request: Request) -> Data:
        function, code = import_reference(self.reference)
        if not callable(function):
            raise UsageError(f"{self.reference} is not a function")
        return from_function(function, request, self.reference, code)


@dataclass(frozen=True)
class NamedDataset:
    """A dataset or a loader, a pair of them, or a function without arguments that gives either."""

    reference: str

    def read(self, request: Request) -> Data:
        found, _ = import_reference(self.reference)
        if inspect.isfunction(found) or inspect.isclass(found):
            if not takes(found, 0):
                raise UsageError(f"{self.reference} must take no arguments")
            found = found()
        is_pair = isinstance(found, tuple) and isinstance(found[0], Dataset | DataLoader)
        training, held_out = found[:2] if is_pair else (found, None)
        return Objects(training, held_out, self.reference).read(request)
