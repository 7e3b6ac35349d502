"""torch's layers, started at norm 1."""

import math

import torch
from torch import Tensor, nn

from .layout import assign_whole_
from .scaling import unit_rows_
from .tuning import working_dtype


def _gaussian_like(weight: Tensor) -> Tensor:
    return torch.randn(weight.shape, dtype=working_dtype(weight), device=weight.device)


class Linear(nn.Linear):
    """Starts as an orthogonal matrix, scaled so that it can keep its input's RMS."""

    def reset_parameters(self) -> None:
        tall = self.out_features > self.in_features
        noise = _gaussian_like(self.weight)
        basis, triangle = torch.linalg.qr(noise if tall else noise.T)
        # With QR's own choice of signs the basis would not be uniformly distributed.
        basis = basis * torch.where(triangle.diagonal() < 0, -1, 1)
        radius = math.sqrt(self.out_features / self.in_features)
        assign_whole_(self.weight, radius * (basis if tall else basis.T))
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    """Starts with rows of RMS 1."""

    def reset_parameters(self) -> None:
        rows = unit_rows_(_gaussian_like(self.weight))
        assign_whole_(self.weight, math.sqrt(self.embedding_dim) * rows)


class BiasedEmbedding(Embedding):
    """An embedding with one more vector, which is added to every row."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__(count, width, _weight=torch.empty(count, width))
        self.bias = nn.Parameter(torch.empty(width))
        self.reset_parameters()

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
