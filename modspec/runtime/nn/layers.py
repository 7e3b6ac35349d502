"""The small layers that torch lacks. A model gives them their first values, from its plan."""

import torch
from torch import Tensor, nn


class BiasedEmbedding(nn.Embedding):
    """An embedding with one more vector, which is added to every row."""

    def __init__(self, count: int, width: int, padding_idx: int | None = None) -> None:
        super().__init__(count, width, padding_idx)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + self.bias


class Bias(nn.Module):
    """Adds a number to each channel. The channels are followed by `trailing_axes` more axes."""

    def __init__(self, channels: int, trailing_axes: int = 0) -> None:
        super().__init__()
        self.trailing_axes = trailing_axes
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias.view(-1, *[1] * self.trailing_axes)


class Gain(nn.Module):
    """Multiplies each channel by a number."""

    def __init__(self, channels: int, trailing_axes: int = 0) -> None:
        super().__init__()
        self.trailing_axes = trailing_axes
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.view(-1, *[1] * self.trailing_axes)


class Learned(nn.Module):
    """A weight that is itself the output, for each example of a batch."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor, example_axes: int) -> Tensor:
        # A copy, since FSDP2 frees the weight that a view would still point into.
        return self.weight.clone().expand(*x.shape[: x.dim() - example_axes], *self.weight.shape)
