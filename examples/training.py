"""The training loop that the examples share."""

from collections.abc import Callable

import torch
from tqdm import trange


def train(
    optimizer: torch.optim.Optimizer, batch_loss: Callable[[], torch.Tensor], steps: int
) -> None:
    """Step on a fresh batch each time, while the rate falls linearly to zero."""
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for step in (progress := trange(steps, desc="training")):
        loss = batch_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 0:
            progress.set_postfix(loss=f"{loss.item():.3f}")
