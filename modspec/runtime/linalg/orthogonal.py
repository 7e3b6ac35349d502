"""Random matrices with orthonormal rows or columns."""

import math

import torch
from torch import Tensor

from ..devices import rounds_products

_BLOCK = 64
_LARGE_ELEMENTS = 2**18  # From here a QR factorisation takes several times as long as mixing.


def is_large(rows: int, columns: int) -> bool:
    return rows * columns >= _LARGE_ELEMENTS and min(rows, columns) > _BLOCK


def haar(noise: Tensor) -> Tensor:
    """From Gaussian matrices, orthogonal ones that are uniformly distributed."""
    noise = noise.cpu() if noise.is_mps else noise  # It may have no QR.
    is_tall = noise.shape[-2] > noise.shape[-1]
    # `linalg.qr` would start threads even for a tiny matrix, and a forked process then hangs.
    triangle, reflectors = torch.geqrf(noise if is_tall else noise.mT)
    basis: Tensor = torch.linalg.householder_product(triangle, reflectors)
    # With QR's own choice of signs the basis would not be uniformly distributed.
    basis = basis * torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1, 1).unsqueeze(-2)
    return basis if is_tall else basis.mT


def mixed_identity(
    rows: int, columns: int, dtype: torch.dtype, device: torch.device, random: torch.Generator
) -> Tensor:
    """An orthogonal matrix with nearly Gaussian entries, in time linear in its size.

    Each round shuffles the long side and rotates it in blocks, which spreads a column over
    `_BLOCK` times as many entries. One round more than it takes to reach them all evens them out.
    """
    short, long = sorted((rows, columns))
    dtype = torch.float64 if rounds_products(device) else dtype
    x = torch.eye(long, short, dtype=dtype, device=device)
    shuffled, whole = torch.empty_like(x), long - long % _BLOCK
    for _ in range(1 + math.ceil(math.log(long, _BLOCK))):
        order = torch.randperm(long, generator=random, device="cpu").to(device)
        noise = torch.randn(_BLOCK, _BLOCK, generator=random, dtype=dtype, device="cpu")
        rotation = haar(noise).to(device)
        torch.index_select(x, 0, order, out=shuffled)
        torch.mm(rotation, shuffled[:whole].view(_BLOCK, -1), out=x[:whole].view(_BLOCK, -1))
        x[whole:] = shuffled[whole:]
        x[-_BLOCK:] = rotation @ x[-_BLOCK:]
    return x if rows >= columns else x.T
