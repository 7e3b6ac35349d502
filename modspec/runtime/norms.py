"""The norms that atoms put on their weights, with their duals and duality maps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .polar import Method, orthogonalize_, spectral_normalize_
from .scaling import divide_by_peak_, divisor, unit_rows_


class Norm(ABC):
    """A plain norm, divided by a `radius` that depends on the weight's shape.

    All other methods are in terms of the plain norm. `measure`, `dual` and `dualize` are exact and
    take one tensor. Those that end in `_stack_` serve the optimizer: they take equal-shaped
    tensors stacked on a new first axis, may overwrite them, and never return a norm above 1.
    """

    rowwise: ClassVar[bool] = False
    """Whether the duality map treats each row of a matrix by itself."""

    @abstractmethod
    def radius(self, shape: Sequence[int]) -> float: ...

    @abstractmethod
    def measure(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def dualize(self, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def dualize_stack_(self, stack: Tensor, method: Method) -> Tensor: ...

    @abstractmethod
    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor: ...


@dataclass(frozen=True)
class Spectral(Norm):
    """The most that a matrix can multiply the RMS of its input by."""

    def radius(self, shape: Sequence[int]) -> float:
        return math.sqrt(shape[0] / shape[1])

    def measure(self, weight: Tensor) -> Tensor:
        return torch.linalg.svdvals(weight.double()).max()  # type: ignore[no-any-return]

    def dual(self, gradient: Tensor) -> Tensor:
        return torch.linalg.svdvals(gradient.double()).sum()  # type: ignore[no-any-return]

    def dualize(self, gradient: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
        # Directions no stronger than the entries' rounding error are not the gradient's own.
        precision = torch.finfo(torch.promote_types(gradient.dtype, torch.float32)).eps
        noise = 8 * precision * torch.linalg.vector_norm(values)
        return (left * (values > noise)) @ right  # type: ignore[no-any-return]

    def dualize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return orthogonalize_(stack, method)

    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return spectral_normalize_(stack.unsqueeze(1), method).squeeze(1)


@dataclass(frozen=True)
class RowRMS(Norm):
    """The largest RMS of a row. A vector is one row."""

    rowwise = True

    def radius(self, shape: Sequence[int]) -> float:
        return math.sqrt(shape[-1])

    def measure(self, weight: Tensor) -> Tensor:
        return weight.double().norm(dim=-1).max()  # type: ignore[no-any-return]

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.double().norm(dim=-1).sum()  # type: ignore[no-any-return]

    def dualize(self, gradient: Tensor) -> Tensor:
        return unit_rows_(gradient.to(torch.float64, copy=True))

    def dualize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return unit_rows_(stack)

    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        rows = divide_by_peak_(stack.view(len(stack), -1, stack.shape[-1]), (1, 2))
        longest = rows.norm(dim=2, keepdim=True).amax(1, keepdim=True)
        return rows.div_(divisor(longest)).view_as(stack)
