"""Follows an elementwise function, however it is written, by running it on a grid of numbers."""

import math

import torch
from torch import Tensor

from modspec.interop.adoption.functions import Curve, Opaque
from modspec.primitives.base import Function

_REACH, _POINTS = 8, 1024
GRID = torch.linspace(-_REACH, _REACH, _POINTS, dtype=torch.float64, device="cpu")
"""The curve of the identity. It has an even number of points, so that none is zero."""
_SPACING = 2 * _REACH / (_POINTS - 1)
_INNER, _UNIT = GRID.abs() <= _REACH / 2, GRID.abs() <= 1
_ONE = int(_UNIT.nonzero().max())
_ROUNDING = 1.05


def at_one(curve: Tensor) -> float:
    return abs(float(curve[_ONE]))


def is_divisor(curve: Tensor) -> bool:
    """Whether it falls as its argument grows, as 1 / RMS does."""
    return abs(float(curve[-1])) * _ROUNDING < at_one(curve)


def normalized_size(numerator: Tensor, divisor: Tensor) -> float:
    """The RMS that their product has: 1 for an RMS norm, and 1/√n for a Euclidean one."""
    size = float(f"{at_one(numerator) * at_one(divisor):.2g}")
    return size if 0 < size < math.inf else 1.0


def as_operation(curve: Tensor) -> float | Function:
    """The factor, if the curve is linear, or else what the planner needs to know of it."""
    if curve is GRID:
        return 1.0
    factor = float(curve[-1]) / _REACH
    if factor and math.isfinite(factor) and torch.allclose(curve, GRID * factor):
        return float(f"{factor:.9g}")
    slopes = curve.diff().abs() / _SPACING
    slope, on_half_the_grid = (
        float(slopes.max()),
        float(curve[::2].diff().abs().max()) / _SPACING / 2,
    )
    # At a jump or a pole, the slope depends on the grid.
    if not 0 < slope < 1.5 * on_half_the_grid < math.inf:
        return Opaque()
    if slope > _ROUNDING * float(slopes[_INNER[1:]].max()):  # As a square or an exponential does.
        slope = float(slopes[_UNIT[1:]].max()) or 1.0
        return Curve(slope=slope, is_lipschitz=False)
    below, above = curve.abs().chunk(2)
    peaks = torch.maximum(below.flip(0), above).cummax(0).values
    # The grid has no zero, so what a slope accounts for between its middle points is no offset.
    offset = float(peaks[0]) if peaks[0] > slope * _SPACING else 0.0
    gain = float(((curve.abs() - offset) / GRID.abs()).max())
    is_bounded = peaks[-1] <= _ROUNDING * peaks[len(peaks) // 2]
    ceilings = tuple(peaks.tolist()) if is_bounded else (math.inf,)
    return Curve(slope=slope, gain=gain, offset=offset, ceilings=ceilings, spacing=_SPACING)
