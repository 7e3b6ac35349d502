"""Chooses how to orthogonalise, or to bound the norm of, a stack of matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..devices import tuning_for
from .coefficients import Quintic, best_rational, quintic_schedule
from .newton_schulz import SymmetricProduct, full_product, gram_of, newton_schulz
from .rational import Scratch, rational_map
from .scaling import divide_by_peak_, divisor, unit_rows_

_TINY_SIDE = 32  # Up to here accuracy is nearly free, so it is always given.
_RATIONAL_SIDE = 80  # From here Cholesky factorisations beat the quintics on a CPU.
_BFLOAT16_SIDES = range(80, 512)  # Below, each call costs too much; above, Cholesky is as fast.
_UNDER_ROUNDING = 1 - 2**-8  # Keeps the norm under 1 once the result is rounded to bfloat16.
_LONG_RATIO = 1.5  # Past this aspect ratio, iterating on the Gram matrix is less work.


@dataclass(frozen=True)
class Method:
    accurate: bool = False
    product: SymmetricProduct = full_product
    scratch: Scratch = field(default_factory=Scratch)


def orthogonalize_(stack: Tensor, method: Method) -> Tensor:
    """Approximate each matrix's polar factor, with no singular value above 1. Spoils `stack`."""
    short, long = sorted(stack.shape[1:])
    if short == 1:
        return unit_rows_(stack.flatten(1)).view_as(stack)
    tuning = tuning_for(stack.device)
    divide_by_peak_(stack, (1, 2))
    is_squarish = long <= _LONG_RATIO * short
    if tuning.fast_bfloat16 and short in _BFLOAT16_SIDES and is_squarish and not method.accurate:
        *early, last = quintic_schedule(5, 0.004, headroom=0.02)
        last = Quintic(*(_UNDER_ROUNDING * coefficient for coefficient in last))
        return newton_schulz(stack, [[q] for q in (*early, last)], torch.bfloat16, full_product)
    if tuning.fast_cholesky and short >= _RATIONAL_SIDE:
        # A lower floor would put the least pole among the Gram matrix's rounding errors, so
        # accuracy comes from a second pass.
        stack = rational_map(stack, best_rational(3, floor=0.005), method.scratch, rescale=True)
        if method.accurate:
            stack = rational_map(stack, best_rational(3, floor=0.05), method.scratch, rescale=False)
        return stack

    accurate = method.accurate or short <= _TINY_SIDE
    steps, floor = (7, 0.0005) if accurate else (5, 0.004)
    quintics = quintic_schedule(steps, floor, headroom=0.02 if tuning.tensor_cores else 0.002)
    passes = [[q] for q in quintics] if is_squarish else _gram_passes(quintics)
    if tuning.tensor_cores and not accurate:
        return newton_schulz(stack, passes, torch.float16, method.product)
    if tuning.cache_elements is None:
        return newton_schulz(stack, passes, stack.dtype, full_product)
    for part in torch.split(stack, max(1, tuning.cache_elements // (short * long))):
        part.copy_(newton_schulz(part, passes, stack.dtype, full_product))
    return stack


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
