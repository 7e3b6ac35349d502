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
    columns = tuple(range(batch.row_axes - len(batch.shape), 0))
    if not gradients.parts[0].numel():
        return
    if not columns:
        sizes.copy_(gradients.stack.abs())
    elif batch.is_large:
        sizes.copy_(torch.stack([peaks(part, columns) for part in gradients.parts]))
    else:
        sizes.copy_(peaks(gradients.stack, columns))


def advance(step: Step) -> Tensor:
    """The local stage of every rule."""
    directions = step.unclipped
    for rule in step.batch.rules:
        directions = rule.local(step, directions)
    return directions


def descend(step: Step, updates: Tensor, lengths: Tensor, rates: Tensor) -> None:
    """Subtract `updates` times each row's length, and decay each weight at its rate.

    It overwrites `updates`. A weight whose rate is zero stays bit-identical.
    """
    weights, decay = step.weights, step.settings.weight_decay
    is_compensated = ROUNDING_ERROR in step.state
    if step.batch.is_large and not is_compensated:
        for weight, update, length, rate in zip(
            weights, updates, lengths, step.each(rates), strict=True
        ):
            if decay:
                weight.addcmul_(weight, rate, value=-decay)
            weight.addcmul_(update, length, value=-1)
        return
    updates = updates.to(step.batch.dtype).mul_(lengths)
    if decay or is_compensated:
        before, rates = stacked(weights, updates.dtype), step.each(rates)
        updates.addcmul_(before, rates, value=decay)
    if not is_compensated:
        torch._foreach_sub_(weights, updates.unbind())
        return
    # Kahan's summation: what rounding drops is carried into the next step.
    error = step.state[ROUNDING_ERROR]
    carried = error * rates.sign()
    exact = before.sub_(updates.sub_(carried))
    rounded = exact.to(weights[0].dtype)
    error.sub_(carried).add_(exact.sub_(rounded))
    torch._foreach_copy_(weights, rounded.unbind())
