"""A Triton kernel for the lengths of rows or columns, whose float64 sums need no scaling."""

# Triton may be absent, and its language has no static types.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .product import reachable

_TILE = 64


@triton.jit
def norms_kernel(
    stack,
    out,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
    OF_ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    TILES: tl.constexpr = (KEPT + TILE - 1) // TILE
    matrix = (tl.program_id(0) // TILES).to(tl.int64)
    kept = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    stack += matrix * (KEPT * SUMMED)
    total = tl.full((TILE, TILE), 0, tl.float64)
    for start in range(0, SUMMED, TILE):
        summed = start + tl.arange(0, TILE)[None, :]
        places = kept[:, None] * SUMMED + summed if OF_ROWS else summed * KEPT + kept[:, None]
        inside = (kept[:, None] < KEPT) & (summed < SUMMED)
        entries = tl.load(stack + places, inside, 0.0).to(tl.float64)
        total += entries * entries
    tl.store(out + matrix * KEPT + kept, tl.sqrt(tl.sum(total, 1)), kept < KEPT)


def safe_norms(stack: Tensor, axis: int) -> Tensor | None:
    """A `SafeNorms`."""
    count, rows, columns = stack.shape
    # Offsets inside a matrix have 32 bits.
    if not (reachable(stack) and stack.is_contiguous() and rows * columns < 2**31):
        return None
    kept, summed = (rows, columns) if axis == -1 else (columns, rows)
    out = stack.new_empty(count, kept, dtype=torch.float64)
    with torch.cuda.device(stack.get_device()):
        norms_kernel[count * triton.cdiv(kept, _TILE),](
            stack, out, KEPT=kept, SUMMED=summed, OF_ROWS=axis == -1, TILE=_TILE
        )
    return out.unsqueeze(axis)
