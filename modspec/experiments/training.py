"""One training run, by a protocol that is the same for every size and rate."""

import math
import time
import warnings
from typing import Literal

import torch
from torch import nn
from tqdm import tqdm

from modspec.experiments.data import Data, evaluate, loss
from modspec.experiments.sizes import Size
from modspec.shapes import Frozen

OptimizerName = Literal["modspec", "AdamW"]

_ADAMW_WARM_UP_SHARE = 0.05
# Reading a loss makes the host wait for the device.
_STEPS_BETWEEN_CHECKS = 20
# A run can blow up and yet stay finite. A small sample is enough to tell.
_BLOW_UP_FACTOR = 2
_UNTRAINED_SAMPLE = 128


class Protocol(Frozen):
    steps: int
    batch_size: int
    settings: dict[str, float]
    """Keywords for the spec's optimizer."""


class Trial(Frozen):
    optimizer: OptimizerName
    rate: float
    seed: int


class Outcome(Frozen):
    loss: float | None = None
    """On held-out data. A run that diverged has none."""
    diverged: str | None = None
    """The reason, if it did."""
    seconds: float
    device: str


def train(
    size: Size, trial: Trial, data: Data, protocol: Protocol, device: torch.device
) -> Outcome:
    model = size.model(trial.seed, device)
    held_out = data.held_out.to(device)
    # Without gradients to keep, a larger batch fits in the same memory.
    at_once = 4 * protocol.batch_size
    sample = held_out.select(slice(_UNTRAINED_SAMPLE))
    untrained = evaluate(model, sample, at_once, size.class_axis)

    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skipped a step")  # The outcome says so.
        diverged = _descend(model, size, trial, data, protocol, device)
    seconds = round(time.perf_counter() - start, 3)

    if not diverged:
        final = evaluate(model, held_out, at_once, size.class_axis)
        if math.isfinite(final) and final <= _BLOW_UP_FACTOR * untrained:
            return Outcome(loss=final, seconds=seconds, device=str(device))
        diverged = f"the held-out loss rose from {untrained:.4g} to {final:.4g}"
    return Outcome(diverged=diverged, seconds=seconds, device=str(device))


def _descend(
    model: nn.Module, size: Size, trial: Trial, data: Data, protocol: Protocol, device: torch.device
) -> str | None:
    """Train, and return the reason for stopping early, if there is one."""
    optimizer, warm_up = _optimizer(model, size, trial, protocol)
    order = torch.Generator().manual_seed(trial.seed)
    title = f"{size.label}, {trial.optimizer} at {trial.rate:g}"
    with tqdm(range(protocol.steps), title, leave=False, disable=None, unit="step") as steps:
        for step in steps:
            decay = (1 - step / protocol.steps) * min(1, (step + 1) / warm_up)
            optimizer.param_groups[0]["lr"] = trial.rate * decay
            error = loss(model, data.draw(protocol.batch_size, order).to(device), size.class_axis)
            torch.autograd.backward(error)
            optimizer.step()
            model.zero_grad()
            if step % _STEPS_BETWEEN_CHECKS == 0 or step == protocol.steps - 1:
                skipped = getattr(optimizer, "skipped_steps", 0)
                if skipped or not error.isfinite():
                    return f"the loss or a gradient was not finite by step {step + 1}"
                steps.set_postfix(loss=f"{error.item():.4g}", refresh=False)
    return None


def _optimizer(
    model: nn.Module, size: Size, trial: Trial, protocol: Protocol
) -> tuple[torch.optim.Optimizer, int]:
    """The optimizer, and the step at which it reaches its full rate."""
    if trial.optimizer == "modspec":
        return size.optimizer(model, lr=trial.rate, **protocol.settings), 1
    adamw = torch.optim.AdamW(model.parameters(), trial.rate, (0.9, 0.99), weight_decay=0.1)
    return adamw, math.ceil(_ADAMW_WARM_UP_SHARE * protocol.steps)
