"""The passes over a batch's entries before and after the duality map."""

import torch
from torch import Tensor

from ..linalg.scaling import peaks
from .batching import Batch
from .step import Gradients, Step, stacked

ROUNDING_ERROR = "rounding_error"
"""The state of a half-precision weight: what it lacks of its value in float32."""


def measure_rows(batch: Batch, gradients: Gradients, sizes: Tensor) -> None:
    """Write each row's largest magnitude in `sizes`, which broadcasts over this rank's stack."""
    stack = gradients.stack
    if stack.numel():
        columns = tuple(range(1 + batch.row_axes, stack.dim()))
        sizes.copy_(peaks(stack, columns) if columns else stack.abs())


def advance(step: Step) -> Tensor:
    """The local stage of every rule."""
    directions = step.gradients
    for rule in step.batch.rules:
        directions = rule.local(step, directions)
    return directions


def descend(step: Step, updates: Tensor, lengths: Tensor, rates: Tensor) -> None:
    """Subtract `updates` times each row's length, and decay each weight at its rate.

    It overwrites `updates`. A weight whose rate is zero stays bit-identical.
    """
    weights, dtype = step.weights, step.batch.dtype
    updates = updates.to(dtype).mul_(lengths)
    is_compensated = ROUNDING_ERROR in step.state
    if not (is_compensated or step.settings.weight_decay):
        torch._foreach_sub_(weights, updates.unbind())
        return
    before, rates = stacked(weights, dtype), step.each(rates)
    updates.addcmul_(before, rates, value=step.settings.weight_decay)
    if is_compensated:
        # Kahan's summation: what rounding drops is carried into the next step.
        error = step.state[ROUNDING_ERROR]
        carried = error * rates.sign()
        exact = before.sub_(updates.sub_(carried))
        rounded = exact.to(weights[0].dtype)
        error.sub_(carried).add_(exact.sub_(rounded))
        torch._foreach_copy_(weights, rounded.unbind())
    else:
        torch._foreach_sub_(weights, updates.unbind())
