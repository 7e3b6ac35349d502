"""Chooses how to orthogonalise, or to bound the norm of, a stack of matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..devices import Tuning, tuning_for
from .coefficients import Quintic, best_rational, polynomial_schedule
from .damping import damp_
from .newton_schulz import SymmetricProduct, full_product, gram_of, newton_schulz
from .rational import Scratch, rational_map
from .scaling import divide_by_peak_, divisor, unit_rows_
from .working_norm import Balance, SafeNorms, to_working_norm

_TINY_SIDE = 32  # Up to here accuracy is nearly free, so it is always given.
_SMALL_SIDE = 80  # Below it a CPU does best with float32 quintics, whose calls are cheap.
_WIDE_SIDE = 640  # From here the rational function alone no longer reaches the small values.
_LONG_RATIO = 1.5  # Past this aspect ratio, iterating on the Gram matrix is less work.
_HALF_PRECISION_STEPS = {
    # Small networks fit regressions to high precision, where the smallest singular values count.
    0: ((5, 5, 5, 5), 0.015),
    128: ((5, 3, 5), 0.065),
    1100: ((5, 5, 5), 0.05),
}
"""From each shorter side on: the degrees of the steps after damping, and their floor."""


@dataclass(frozen=True)
class Method:
    accurate: bool = False
    product: SymmetricProduct = full_product
    scratch: Scratch = field(default_factory=Scratch)
    norms: SafeNorms | None = None


def orthogonalize_(stack: Tensor, method: Method, balance: Balance | None = None) -> Tensor:
    """Approximate each matrix's polar factor, with no singular value above 1. Spoils `stack`."""
    short = min(stack.shape[1:])
    if short == 1:
        return unit_rows_(stack.flatten(1)).view_as(stack)
    tuning, accurate = tuning_for(stack.device), method.accurate or short <= _TINY_SIDE
    is_small = tuning.fast_cholesky and short < _SMALL_SIDE
    if tuning.half and stack.dtype == torch.float32 and not (accurate or is_small):
        x = to_working_norm(stack, tuning.half, balance, method.norms)
        return _in_half_precision(x, method.product)
    x = to_working_norm(stack, stack.dtype, balance, None)
    if tuning.fast_cholesky and not is_small:
        return _by_rationals(x, method)
    return _in_full_precision(x, tuning, accurate=accurate)


def _in_half_precision(x: Tensor, product: SymmetricProduct) -> Tensor:
    short, long = sorted(x.shape[1:])
    degrees, floor = _HALF_PRECISION_STEPS[max(s for s in _HALF_PRECISION_STEPS if s <= short)]
    # How many steps share the first Gram matrix. The later ones take out their rounding errors.
    shared = 1 if long <= _LONG_RATIO * short else 3 if x.dtype == torch.float16 else 2
    headroom = 0.04 if shared == 2 else 0.02
    shared = min(shared, 2) if len(degrees) > 3 else shared
    # Stopping short of 1 keeps the norm under it once the result is rounded.
    steps = polynomial_schedule(degrees, floor, headroom, top=1 - 2**-8)
    return newton_schulz(damp_(x), [steps[:shared], *([each] for each in steps[shared:])], product)


def _by_rationals(x: Tensor, method: Method) -> Tensor:
    if min(x.shape[1:]) >= _WIDE_SIDE and not method.accurate:
        damp_(x)
    # A lower floor would put the least pole among the Gram matrix's rounding errors, so accuracy
    # comes from a second pass.
    x = rational_map(x, best_rational(3, floor=0.005), method.scratch, rescale=True)
    if method.accurate:
        x = rational_map(x, best_rational(3, floor=0.05), method.scratch, rescale=False)
    return x


def _in_full_precision(x: Tensor, tuning: Tuning, *, accurate: bool) -> Tensor:
    short, long = sorted(x.shape[1:])
    steps, floor = (7, 0.0005) if accurate else (5, 0.004)
    # Tensor cores may round float32's products to float16's precision.
    quintics = polynomial_schedule(
        (5,) * steps, floor, headroom=0.02 if tuning.half == torch.float16 else 0.002
    )
    passes = [[q] for q in quintics] if long <= _LONG_RATIO * short else _gram_passes(quintics)
    if tuning.cache_elements is None or x.numel() <= tuning.cache_elements:
        return newton_schulz(x, passes, full_product)
    for part in torch.split(x, max(1, tuning.cache_elements // (short * long))):
        part.copy_(newton_schulz(part, passes, full_product))
    return x


def _gram_passes(quintics: Sequence[Quintic]) -> list[Sequence[Quintic]]:
    """Restart after every two of the steep early steps; the gentler last three share a pass."""
    early = range(0, len(quintics) - 3, 2)
    return [*(quintics[start : start + 2] for start in early), quintics[-3:]]


def spectral_normalize_(stack: Tensor, method: Method) -> Tensor:
    """Divide `stack`, of shape [weights, matrices, rows, columns], by each weight's largest norm.

    Squaring the Gram matrix again and again gives a bound from above; power iteration reads low.
    """
    divide_by_peak_(stack, (1, 2, 3))
    power = gram_of(stack.flatten(0, 1))
    norms = torch.ones_like(power[:, :1, :1])
    for squarings in range(13 if method.accurate else 9):
        power = power @ power if squarings else power
        size = torch.linalg.matrix_norm(power, keepdim=True)
        power.div_(divisor(size))
        # Entries this small no longer count, and their subnormal products are slow on a CPU.
        power.masked_fill_(power.abs() < 1e-15, 0)
        norms *= size ** (0.5 ** (squarings + 1))
    return stack.div_(divisor(norms.view(len(stack), -1, 1, 1).amax(1, keepdim=True)))
