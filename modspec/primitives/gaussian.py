"""What an elementwise function does to normally distributed entries, by quadrature."""

import functools
import itertools
import math
from collections.abc import Callable

from modspec.primitives.base import Response

# In standard deviations. Cells shrink towards 0, where a large input meets all of tanh's slope.
_EDGES = (0.0, *(2.0**-n for n in range(12, 2, -1)), *(n / 4 for n in range(1, 17)), 8.0)
_TINY = 1e-6


def _cell(low: float, high: float) -> tuple[float, float, float, float]:
    """Its edges, its share of the entries of one sign, and their RMS."""
    share = math.erf(high / math.sqrt(2)) - math.erf(low / math.sqrt(2))
    ends = low * math.exp(-low * low / 2) - high * math.exp(-high * high / 2)
    return low, high, share, math.sqrt(1 + math.sqrt(2 / math.pi) * ends / share)


_CELLS = tuple(itertools.starmap(_cell, itertools.pairwise(_EDGES)))


def gaussian_response(function: Callable[[float], float], size: float, negative: float) -> Response:
    """For entries of RMS `size`, with the share `negative` of their mean square below 0."""
    # Rounded so that a deep stack, whose sizes barely change, is integrated only a few times.
    near = float(f"{min(max(size, _TINY), 1 / _TINY):.3g}")
    found = _integrated(function, near, float(f"{negative:.2g}"))
    if offset := abs(function(0.0)):
        return found if size else found._replace(size=offset)
    return found._replace(size=found.size * (size / near))


@functools.lru_cache(maxsize=4096)
def _integrated(function: Callable[[float], float], size: float, negative: float) -> Response:
    square = slope = below = 0.0
    for side, weight in ((size, 1 - negative), (-size, negative)):
        for low, high, share, middle in _CELLS:
            value = function(side * middle)
            secant = (function(side * high) - function(side * low)) / (size * (high - low))
            square += weight * share * value * value
            below += weight * share * value * value * (value < 0)
            slope += weight * share * secant * secant
    return Response(math.sqrt(square), (math.sqrt(slope),), square and below / square)
