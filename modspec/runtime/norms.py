"""The norms that atoms put on their weights, with their duals and duality maps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .devices import in_float64, working_dtype
from .linalg.bounds import Confinement, confine_, power_iteration
from .linalg.polar import Method, orthogonalize_, spectral_normalize_
from .linalg.scaling import divide_by_peak_, divisor, unit_rows_
from .linalg.working_norm import Balance


class Norm(ABC):
    """A plain norm, divided by a `radius` that depends on the weight's shape.

    All other methods are in terms of the plain norm. `measure`, `dual` and `dualize` are exact and
    take one tensor. Those that end in `_stack_` serve the optimizer: they take equal-shaped
    tensors stacked on a new first axis, and may overwrite them. Their errors are always towards
    a smaller norm.
    """

    rowwise: ClassVar[bool] = False
    """Whether the duality map treats each row by itself."""

    @property
    def output_axis(self) -> int:
        """The axis of a weight that numbers its layer's outputs."""
        return 0

    @abstractmethod
    def row_axes(self, shape: Sequence[int]) -> int:
        """How many leading axes pick out a row. The others are its columns."""

    @abstractmethod
    def radius(self, shape: Sequence[int]) -> float: ...

    @abstractmethod
    def measure(self, weight: Tensor) -> Tensor: ...

    def estimate(self, weight: Tensor) -> Tensor:
        """`measure`, in a few passes over the weight."""
        return self.measure(weight)

    def rank(self, shape: Sequence[int]) -> int:
        """The sum of squares of a weight whose rows, or singular values, all have plain norm 1."""
        return math.prod(shape[: self.row_axes(shape)])

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def dualize(self, gradient: Tensor) -> Tensor: ...

    @abstractmethod
    def dualize_stack_(self, stack: Tensor, method: Method) -> Tensor: ...

    @abstractmethod
    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor: ...

    @abstractmethod
    def confine_stack_(self, stack: Tensor, confinement: Confinement) -> Tensor: ...


@dataclass(frozen=True)
class Spectral(Norm):
    """The most that a matrix can multiply the RMS of its input by.

    A weight's axes are `batch_axes` that stack separate matrices, one for rows, and the rest for
    columns. The rows are cut into `slices` matrices too. The largest norm of any matrix counts.
    """

    slices: int = 1
    batch_axes: int = 0

    @property
    def output_axis(self) -> int:
        return self.batch_axes

    def row_axes(self, shape: Sequence[int]) -> int:
        return self.batch_axes + 1

    def sides(self, shape: Sequence[int]) -> tuple[int, int]:
        """The rows and the columns of one matrix."""
        rows, *columns = shape[self.batch_axes :]
        return rows // self.slices, math.prod(columns)

    def matrices(self, stack: Tensor) -> Tensor:
        """From a stack of weights to [weights, matrices, rows, columns]."""
        return stack.reshape(stack.shape[0], -1, *self.sides(stack.shape[1:]))

    def from_matrices(self, matrices: Tensor, shape: Sequence[int]) -> Tensor:
        """Back to a stack of this `shape`."""
        return matrices.reshape(*shape)

    def radius(self, shape: Sequence[int]) -> float:
        rows, columns = self.sides(shape)
        return math.sqrt(rows / columns)

    def measure(self, weight: Tensor) -> Tensor:
        return self._singular_values(weight).max()

    def estimate(self, weight: Tensor) -> Tensor:
        return power_iteration(self.matrices(weight.to(working_dtype(weight))[None])[0]).max()

    def rank(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // max(self.sides(shape))

    def dual(self, gradient: Tensor) -> Tensor:
        return self._singular_values(gradient).sum()

    def dualize(self, gradient: Tensor) -> Tensor:
        matrices = self.matrices(in_float64(gradient)[None])
        left, values, right = torch.linalg.svd(matrices, full_matrices=False)
        # Directions no stronger than the entries' rounding error are not the gradient's own.
        precision = torch.finfo(torch.promote_types(gradient.dtype, torch.float32)).eps
        noise = 8 * precision * torch.linalg.vector_norm(values, dim=-1, keepdim=True)
        polar = (left * (values > noise)[..., None, :]) @ right
        return self.from_matrices(polar, (1, *gradient.shape))[0]

    def dualize_stack_(
        self, stack: Tensor, method: Method, balance: Balance | None = None
    ) -> Tensor:
        polar = orthogonalize_(self.matrices(stack).flatten(0, 1), method, balance)
        return self.from_matrices(polar, stack.shape)

    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return self.from_matrices(spectral_normalize_(self.matrices(stack), method), stack.shape)

    def confine_stack_(self, stack: Tensor, confinement: Confinement) -> Tensor:
        confined = confine_(self.matrices(stack), confinement)
        return self.from_matrices(confined.to(stack.dtype), stack.shape)

    def _singular_values(self, weight: Tensor) -> Tensor:
        values: Tensor = torch.linalg.svdvals(self.matrices(in_float64(weight)[None]))
        return values


@dataclass(frozen=True)
class PerTap(Spectral):
    """For a kernel: the number of its taps, times the largest spectral norm of one."""

    def sides(self, shape: Sequence[int]) -> tuple[int, int]:
        return super().sides(shape[: self.batch_axes + 2])

    def matrices(self, stack: Tensor) -> Tensor:
        shape = stack.shape[1:]
        taps = stack.reshape(len(stack), -1, *self.sides(shape), self._taps(shape)).movedim(-1, 2)
        return taps.flatten(1, 2).contiguous()

    def from_matrices(self, matrices: Tensor, shape: Sequence[int]) -> Tensor:
        taps = matrices.reshape(-1, self._taps(shape[1:]), *matrices.shape[-2:])
        return taps.movedim(1, -1).reshape(*shape)

    def radius(self, shape: Sequence[int]) -> float:
        return super().radius(shape) / self._taps(shape)

    def _taps(self, shape: Sequence[int]) -> int:
        return math.prod(shape[self.batch_axes + 2 :])


@dataclass(frozen=True)
class Transposed(Spectral):
    """For a weight whose second axis is the rows, as a transposed convolution's kernel is.

    Each output of that reads `overlap` of the taps, and so only some of the columns.
    """

    overlap: int = 1

    @property
    def output_axis(self) -> int:
        return 1

    def sides(self, shape: Sequence[int]) -> tuple[int, int]:
        return shape[1] // self.slices, math.prod(shape) // shape[1]

    def matrices(self, stack: Tensor) -> Tensor:
        rows_first = stack.transpose(1, 2).contiguous()
        return rows_first.view(len(stack), -1, *self.sides(stack.shape[1:]))

    def from_matrices(self, matrices: Tensor, shape: Sequence[int]) -> Tensor:
        rows_first = matrices.reshape(shape[0], shape[2], shape[1], *shape[3:])
        return rows_first.transpose(1, 2).contiguous()

    def radius(self, shape: Sequence[int]) -> float:
        return math.sqrt(self.sides(shape)[0] / (shape[0] * self.overlap))


@dataclass(frozen=True)
class RowRMS(Norm):
    """The largest RMS of a row. A vector is one row. `batch_axes` are those of experts."""

    batch_axes: int = 0
    rowwise = True

    def row_axes(self, shape: Sequence[int]) -> int:
        return len(shape) - 1

    def radius(self, shape: Sequence[int]) -> float:
        return math.sqrt(shape[-1])

    def measure(self, weight: Tensor) -> Tensor:
        return in_float64(weight).norm(dim=-1).max()  # type: ignore[no-any-return]

    def dual(self, gradient: Tensor) -> Tensor:
        return in_float64(gradient).norm(dim=-1).sum()  # type: ignore[no-any-return]

    def dualize(self, gradient: Tensor) -> Tensor:
        return unit_rows_(in_float64(gradient))

    def dualize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return unit_rows_(stack)

    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        rows = divide_by_peak_(stack.view(len(stack), -1, stack.shape[-1]), (1, 2))
        longest = rows.norm(dim=2, keepdim=True).amax(1, keepdim=True)
        return rows.div_(divisor(longest)).view_as(stack)

    def confine_stack_(self, stack: Tensor, confinement: Confinement) -> Tensor:
        limits = confinement.limits.view(-1, *[1] * (stack.dim() - 1))
        return stack.div_((stack.norm(dim=-1, keepdim=True) / limits).clamp_(min=1))


@dataclass(frozen=True)
class SlicedRMS(RowRMS):
    """For fused biases: the largest RMS of any of a vector's equal `slices`."""

    slices: int = 1

    def radius(self, shape: Sequence[int]) -> float:
        return math.sqrt(shape[-1] / self.slices)

    def rank(self, shape: Sequence[int]) -> int:
        return self.slices

    def measure(self, weight: Tensor) -> Tensor:
        return super().measure(self._rows(weight))

    def dual(self, gradient: Tensor) -> Tensor:
        return super().dual(self._rows(gradient))

    def dualize(self, gradient: Tensor) -> Tensor:
        return super().dualize(self._rows(gradient)).flatten(-2)

    def dualize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return super().dualize_stack_(self._rows(stack), method).flatten(-2)

    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return super().normalize_stack_(self._rows(stack), method).flatten(-2)

    def confine_stack_(self, stack: Tensor, confinement: Confinement) -> Tensor:
        return super().confine_stack_(self._rows(stack), confinement).flatten(-2)

    def _rows(self, vectors: Tensor) -> Tensor:
        return torch.unflatten(vectors, -1, (self.slices, -1))


@dataclass(frozen=True)
class MaxAbs(Norm):
    """The largest magnitude of an entry. Each entry is a row."""

    rowwise = True

    def row_axes(self, shape: Sequence[int]) -> int:
        return len(shape)

    def radius(self, shape: Sequence[int]) -> float:
        return 1.0

    def measure(self, weight: Tensor) -> Tensor:
        return in_float64(weight).abs().max()

    def dual(self, gradient: Tensor) -> Tensor:
        return in_float64(gradient).abs().sum()

    def dualize(self, gradient: Tensor) -> Tensor:
        return in_float64(gradient).sign()

    def dualize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return stack.div_(divisor(stack.abs()))

    def normalize_stack_(self, stack: Tensor, method: Method) -> Tensor:
        return divide_by_peak_(stack.view(len(stack), -1), 1).view_as(stack)

    def confine_stack_(self, stack: Tensor, confinement: Confinement) -> Tensor:
        limits = confinement.limits.view(-1, *[1] * (stack.dim() - 1))
        return stack.clamp_(-limits, limits)
