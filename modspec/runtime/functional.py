"""The bonds that torch has no single function for."""

import torch
from torch import Tensor


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[..., time, heads·width] to [..., heads, time, width]."""
    return torch.unflatten(x, -1, (heads, -1)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    """[..., heads, time, width] to [..., time, heads·width]."""
    return x.transpose(-3, -2).flatten(-2)


def rope(x: Tensor, base: float = 10000) -> Tensor:
    """Rotate channel i with channel i + width/2, by position · base^(-2i/width) radians."""
    # No table is kept: a buffer would hold garbage after `to_empty`, and be rounded by `half`.
    dtype = torch.promote_types(x.dtype, torch.float32)
    half = x.shape[-1] // 2
    frequencies = base ** (torch.arange(half, dtype=dtype, device=x.device) / -half)
    angles = torch.arange(x.shape[-2], dtype=dtype, device=x.device)[:, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return x * torch.cat([cos, cos], -1) + x.roll(half, -1) * torch.cat([-sin, sin], -1)
