"""torch's layers, started at their planned norms, and the few that torch lacks."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import working_dtype
from ..distributed.layout import assign_whole_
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
    noise = norm.matrices(_gaussian_like(weight)[None])
    noise = noise.cpu() if noise.is_mps else noise  # It may have no QR.
    tall = noise.shape[-2] > noise.shape[-1]
    # `linalg.qr` would start threads even for a tiny matrix, and a forked process then hangs.
    triangle, reflectors = torch.geqrf(noise if tall else noise.mT)
    basis = torch.linalg.householder_product(triangle, reflectors)
    # With QR's own choice of signs the basis would not be uniformly distributed.
    basis = basis * torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1, 1).unsqueeze(-2)
    unit = norm.from_matrices(basis if tall else basis.mT, (1, *weight.shape))[0]
    assign_whole_(weight, start * (norm.radius(weight.shape) * unit))
    if bias is not None:
        nn.init.zeros_(bias)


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
        assign_whole_(self.weight, self.start * (math.sqrt(self.embedding_dim) * rows))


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
