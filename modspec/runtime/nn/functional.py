"""The bonds that torch has no single function for."""

from typing import cast

import torch
from torch import Tensor, nn

from .matvec import linear


def patches(image: Tensor, height: int, width: int) -> Tensor:
    """[..., channels, rows·height, columns·width] to [..., rows·columns, channels·height·width]."""
    cut = torch.unflatten(torch.unflatten(image, -1, (-1, width)), -3, (-1, height))
    return cut.movedim((-4, -2), (-5, -4)).flatten(-3).flatten(-3, -2)


def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def unembed(x: Tensor, table: nn.Module) -> Tensor:
    """The mean product of `x` with each row of an embedding."""
    weight = cast(Tensor, table.weight)
    if getattr(table, "sees_one_part", False):  # Under sequence parallelism.
        from torch.distributed.tensor import DTensor, Partial

        weight = cast(DTensor, weight).to_local(grad_placements=[Partial()])
    return linear(x / x.shape[-1], weight)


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
