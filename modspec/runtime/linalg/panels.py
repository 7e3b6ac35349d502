"""Symmetric products for the CPU, which compute only the blocks up to the diagonal."""

import itertools

import torch
from torch import Tensor

from ..devices import tuning_for

_PANEL = 128


def panels(side: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*range(0, side, _PANEL), side]))


def mirror_(lower: Tensor) -> Tensor:
    for start, stop in panels(lower.shape[1])[1:]:
        lower[:, :start, start:stop] = lower[:, start:stop, :start].mT
    return lower


def panel_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    count, side, _ = left.shape
    if side <= _PANEL or not tuning_for(left.device).fast_cholesky:
        return torch.bmm(left, right, out=out)
    out = left.new_empty(count, side, side) if out is None else out
    for start, stop in panels(side):
        out[:, start:stop, :stop] = left[:, start:stop] @ right[:, :, :stop]
    return mirror_(out)


def panel_gram(x: Tensor, out: Tensor | None = None) -> Tensor:
    """The smaller of xxᵀ and xᵀx."""
    wide = x.mT if x.shape[1] > x.shape[2] else x
    return panel_product(wide, wide.mT, out)
