"""A Triton kernel for symmetric products, which computes one triangle and mirrors it."""

# Triton may be absent, and its language has no static types.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..linalg.newton_schulz import full_product

_INTERPRETED = triton.knobs.runtime.interpret


def reachable(tensor: Tensor) -> bool:
    """Whether a kernel can run where `tensor` is. Triton's interpreter runs on the CPU."""
    return tensor.is_cpu if _INTERPRETED else tensor.is_cuda


@triton.jit
def symmetric_kernel(
    left,
    right,
    addend,
    out,
    alpha,
    beta,
    SIDE: tl.constexpr,
    INNER: tl.constexpr,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    TILES: tl.constexpr = (SIDE + TILE - 1) // TILE
    program = tl.program_id(0)
    tile_row, tile_column = program // TILES % TILES, program % TILES
    if tile_column > tile_row:
        return
    matrix = (program // (TILES * TILES)).to(tl.int64)
    rows = tile_row * TILE + tl.arange(0, TILE)[:, None]
    columns = tile_column * TILE + tl.arange(0, TILE)[None, :]
    left += matrix * (SIDE * INNER)
    right += matrix * (SIDE * INNER)

    total = tl.full((TILE, TILE), 0, tl.float32)
    for start in range(0, INNER, DEPTH):
        across = start + tl.arange(0, DEPTH)[None, :]
        down = start + tl.arange(0, DEPTH)[:, None]
        in_left = across * SIDE + rows if LEFT_TRANSPOSED else rows * INNER + across
        in_right = columns * INNER + down if RIGHT_TRANSPOSED else down * SIDE + columns
        a = tl.load(left + in_left, (rows < SIDE) & (across < INNER), 0)
        b = tl.load(right + in_right, (down < INNER) & (columns < SIDE), 0)
        total = tl.dot(a, b, total)

    inside = (rows < SIDE) & (columns < SIDE)
    origin = matrix * (SIDE * SIDE)
    total *= alpha
    if ADD:
        total += beta * tl.load(addend + origin + (rows * SIDE + columns), inside, 0).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    if tile_row == tile_column:
        result = tl.where(rows >= columns, result, tl.trans(result))
    else:
        tl.store(out + origin + (columns * SIDE + rows), result, inside)
    tl.store(out + origin + (rows * SIDE + columns), result, inside)


def symmetric_product(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
) -> Tensor:
    """A `SymmetricProduct` at about half the arithmetic, for float16."""
    count, side, inner = left.shape
    if not (
        reachable(left)
        and left.dtype == torch.float16
        and side * max(side, inner) < 2**31  # Offsets inside a matrix have 32 bits.
        and all(each.is_contiguous() or each.mT.is_contiguous() for each in (left, right))
    ):
        return full_product(left, right, addend, beta=beta, alpha=alpha)

    out = left.new_empty(count, side, side)
    tile = 128 if side > 256 else 64
    with torch.cuda.device(left.get_device()):  # Triton launches on the current device.
        symmetric_kernel[count * triton.cdiv(side, tile) ** 2,](
            left,
            right,
            out if addend is None else addend.contiguous(),
            out,
            float(alpha),
            float(beta),
            SIDE=side,
            INNER=inner,
            LEFT_TRANSPOSED=not left.is_contiguous(),
            RIGHT_TRANSPOSED=not right.is_contiguous(),
            ADD=addend is not None,
            TILE=tile,
            DEPTH=64,
            num_warps=tile // 16,
            num_stages=3,
        )
    return out
