"""torch's layers, started at their planned norms, and the few that torch lacks."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import stated_precision, working_dtype
from ..distributed.layout import assign_whole_, is_source_of
from ..linalg.orthogonal import haar, is_large, mixed_identity
from ..linalg.scaling import unit_rows_
from ..norms import PerTap, Spectral


def _gaussian_like(weight: Tensor) -> Tensor:
    return torch.randn(weight.shape, dtype=working_dtype(weight), device=weight.device)


class Started(nn.Module):
    """A layer whose `weight` starts at a norm that the model's plan may lower."""

    weight: Tensor
    start = 1.0


def _start_orthogonal_(weight: Tensor, bias: Tensor | None, norm: Spectral, start: float) -> None:
    if weight.is_meta:
        return
    matrices = norm.matrices(torch.empty(1, *weight.shape, device="meta"))
    if is_large(*matrices.shape[2:]):
        basis = _mixed(weight, *matrices.shape[1:])
    else:
        basis = haar(norm.matrices(_gaussian_like(weight)[None]))
    unit = norm.from_matrices(basis, (1, *weight.shape))[0]
    assign_whole_(weight, unit.mul_(start * norm.radius(weight.shape)))
    if bias is not None:
        nn.init.zeros_(bias)


def _mixed(weight: Tensor, count: int, rows: int, columns: int) -> Tensor:
    # Every rank draws the seed, which keeps their generators in step, but only one does the work.
    random = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
    dtype, device = working_dtype(weight), weight.device
    if not is_source_of(weight):
        return torch.empty(1, count, rows, columns, dtype=dtype, device=device)
    with stated_precision(device):
        drawn = [mixed_identity(rows, columns, dtype, device, random) for _ in range(count)]
    return (torch.stack(drawn) if count > 1 else drawn[0][None])[None].to(dtype)


class Linear(Started, nn.Linear):
    """Starts with each head's rows orthogonal, and scaled so that they can keep an input's RMS."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, heads: int = 1) -> None:
        self._norm = Spectral(heads)
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        _start_orthogonal_(self.weight, self.bias, self._norm, self.start)


class _OrthogonalKernel(Started, nn.modules.conv._ConvNd):
    def __init__(self, *sizes: Any, per_tap: bool = False, **rest: Any) -> None:
        self._norm = (PerTap if per_tap else Spectral)(rest.get("groups", 1))
        super().__init__(*sizes, **rest)

    def reset_parameters(self) -> None:
        _start_orthogonal_(self.weight, self.bias, self._norm, self.start)


class Conv1d(_OrthogonalKernel, nn.Conv1d):
    pass


class Conv2d(_OrthogonalKernel, nn.Conv2d):
    pass


class Embedding(Started, nn.Embedding):
    """Starts with rows of RMS `start`."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__(count, width, _weight=torch.empty(count, width))
        self._add_parameters()
        self.reset_parameters()

    def _add_parameters(self) -> None:
        pass

    def reset_parameters(self) -> None:
        rows = unit_rows_(_gaussian_like(self.weight))
        assign_whole_(self.weight, rows.mul_(self.start * math.sqrt(self.embedding_dim)))


class BiasedEmbedding(Embedding):
    """An embedding with one more vector, which is added to every row."""

    def _add_parameters(self) -> None:
        self.bias = nn.Parameter(torch.empty(self.embedding_dim))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + self.bias


class Bias(nn.Module):
    """Adds a number to each channel. The channels are followed by `trailing_axes` more axes."""

    def __init__(self, channels: int, trailing_axes: int = 0) -> None:
        super().__init__()
        self.trailing_axes = trailing_axes
        self.bias = nn.Parameter(torch.zeros(channels))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias.view(-1, *[1] * self.trailing_axes)


class Gain(Started):
    """Multiplies each channel by a number."""

    def __init__(self, channels: int, trailing_axes: int = 0) -> None:
        super().__init__()
        self.trailing_axes = trailing_axes
        self.weight = nn.Parameter(torch.ones(channels))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.start)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.view(-1, *[1] * self.trailing_axes)
