"""The bonds that torch has no single function for."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean over the times that `mask` keeps, or zero if it keeps none."""
    kept = mask.bool().unsqueeze(-1)
    return torch.where(kept, x, 0).sum(-2) / kept.sum(-2).clamp(min=1)


def patches(image: Tensor, height: int, width: int) -> Tensor:
    """[..., channels, rows·height, columns·width] to [..., rows·columns, channels·height·width]."""
    cut = torch.unflatten(torch.unflatten(image, -1, (-1, width)), -3, (-1, height))
    return cut.movedim((-4, -2), (-5, -4)).flatten(-3).flatten(-3, -2)


def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def unembed(x: Tensor, table: nn.Module) -> Tensor:
    """The mean product of `x` with each row of an embedding."""
    return F.linear(x / x.shape[-1], cast(Tensor, table.weight))
