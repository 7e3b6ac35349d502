"""The one training loop."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from tqdm import tqdm

Schedule = Callable[[int, int], float]
"""The share of the full rate at a step, counted from 0, of so many steps."""

_STEPS_BETWEEN_READINGS = 20  # Reading a loss makes the host wait for the device.


def linear_decay(step: int, steps: int) -> float:
    return 1 - step / steps


def descend(
    optimizer: torch.optim.Optimizer,
    backward: Callable[[int], Tensor],
    steps: int,
    first: int = 0,
    schedule: Schedule = linear_decay,
) -> Iterator[tuple[int, Tensor]]:
    """Take the steps from `first` on. After each, give how many are done, and the last one's loss.

    `backward(step)` puts gradients on the weights, and returns the loss. The optimizer's rates
    are the full ones at the start, and again at the end.
    """
    groups = optimizer.param_groups
    rates = [float(group["lr"]) for group in groups]
    weights = [weight for group in groups for weight in group["params"]]

    def set_rates(share: float) -> None:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * share

    try:
        for step in range(first, steps):
            set_rates(schedule(step, steps))
            for weight in weights:
                weight.grad = None
            loss = backward(step)
            optimizer.step()
            yield step + 1, loss.detach()
    finally:
        set_rates(1)


def minimize(
    optimizer: torch.optim.Optimizer, batch_loss: Callable[[], Tensor], steps: int
) -> None:
    """Step on the loss of a fresh batch each time, while the rate falls linearly to zero."""

    def backward(step: int) -> Tensor:
        torch.autograd.backward(loss := batch_loss())
        return loss

    taken = descend(optimizer, backward, steps)
    for done, loss in (progress := tqdm(taken, "training", steps, leave=False, disable=None)):
        if done % _STEPS_BETWEEN_READINGS == 0:
            progress.set_postfix(loss=f"{loss.item():.4g}", refresh=False)
