"""The bonds that torch has no single function for."""

from typing import cast

import torch
from torch import Tensor, nn

from .matvec import linear


def patches(image: Tensor, height: int, width: int) -> Tensor:
    """[..., channels, rows·height, columns·width] to [..., rows·columns, channels·height·width]."""
    cut = torch.unflatten(torch.unflatten(image, -1, (-1, width)), -3, (-1, height))
    return cut.movedim((-4, -2), (-5, -4)).flatten(-3).flatten(-3, -2)


def unpatches(x: Tensor, rows: int, height: int, width: int) -> Tensor:
    """Undoes `patches`."""
    cut = torch.unflatten(torch.unflatten(x, -1, (-1, height, width)), -4, (rows, -1))
    return cut.movedim((-5, -4), (-4, -2)).flatten(-2).flatten(-3, -2)


def broadcast(x: Tensor, like: Tensor, new_axes: tuple[int, ...]) -> Tensor:
    """Add these axes, counted from the end, and repeat any axis of 1 to its length in `like`."""
    for axis in reversed(new_axes):
        x = x.unsqueeze(axis)
    return x.expand(
        *(wanted if own == 1 else own for own, wanted in zip(x.shape, like.shape, strict=True))
    )


def append(*parts: Tensor) -> Tensor:
    """Join sequences in time. A vector is one position."""
    axes = max(part.dim() for part in parts)
    return torch.cat([part if part.dim() == axes else part.unsqueeze(-2) for part in parts], -2)


def similarity(a: Tensor, b: Tensor) -> Tensor:
    """The mean product of each row of `a` with each of `b`, as one channel."""
    return (a @ b.mT / a.shape[-1])[..., None]


def mix(values: Tensor, edges: Tensor) -> Tensor:
    """The sum of the values by floating-point weights, or their mean over a mask's edges."""
    if edges.is_floating_point():
        return edges[..., 0] @ values
    weights = edges.bool().to(values.dtype)
    counts = weights.sum(-1, keepdim=True, dtype=torch.promote_types(values.dtype, torch.float32))
    return (weights @ values / counts.clamp(min=1)).to(values.dtype)


def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def unembed(x: Tensor, table: nn.Module) -> Tensor:
    """The product of `x` with each row of an embedding."""
    weight = cast(Tensor, table.weight)
    if getattr(table, "sees_one_part", False):  # Under sequence parallelism.
        from torch.distributed.tensor import DTensor, Partial

        weight = cast(DTensor, weight).to_local(grad_placements=[Partial()])
    return linear(x, weight)


def full_precision(x: Tensor) -> Tensor:
    """Under autocast, keeps a residual stream in float32, so that small branches are not lost."""
    is_autocast = torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(
        x.device.type
    )
    return x.to(torch.promote_types(x.dtype, torch.float32)) if is_autocast else x


def all_channels(x: Tensor, count: int) -> Tensor:
    """For an operation that would go silently wrong on one rank's slice of the channels."""
    if x.shape[-1] != count:
        raise ValueError(
            f"an operation that mixes {count} channels was given {x.shape[-1]}; split the model "
            "with its own `parallel_plan()`"
        )
    return x
