"""One run of a sweep, by a protocol that is the same for every size and rate."""

import math
import time
import warnings
from collections.abc import Mapping
from typing import Literal

import torch
from tqdm import tqdm

from modspec.shapes import Frozen
from modspec.training.data.batches import Data
from modspec.training.execution import Execution
from modspec.training.learner import Learner
from modspec.training.loop import descend, linear_decay
from modspec.training.sizes import Trainable

OptimizerName = Literal["modspec", "AdamW"]

_ADAMW_WARM_UP_SHARE = 0.05
# Reading a loss makes the host wait for the device.
_STEPS_BETWEEN_CHECKS = 20
# A run can blow up and yet stay finite. A small sample is enough to tell.
_BLOW_UP_FACTOR = 2
_UNTRAINED_SAMPLE = 128


class Trial(Frozen):
    optimizer: OptimizerName = "modspec"
    rate: float
    steps: int
    batch_size: int
    seed: int = 0


class Outcome(Frozen):
    loss: float | None = None
    """On held-out data. A run that diverged has none."""
    diverged: str | None = None
    """The reason, if it did."""
    seconds: float
    device: str


def try_out(
    size: Trainable, trial: Trial, data: Data, settings: Mapping[str, float], execution: Execution
) -> Outcome:
    learner = Learner(size, size.model(trial.seed), data, trial.batch_size, execution)
    untrained, device = learner.scores(_UNTRAINED_SAMPLE).loss, str(execution.device)

    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skipped a step")  # The outcome says so.
        diverged = _train(learner, size, trial, settings)
    seconds = round(time.perf_counter() - start, 3)

    if not diverged:
        final = learner.scores().loss
        if math.isfinite(final) and final - untrained <= (_BLOW_UP_FACTOR - 1) * abs(untrained):
            return Outcome(loss=final, seconds=seconds, device=device)
        diverged = f"the held-out loss rose from {untrained:.4g} to {final:.4g}"
    return Outcome(diverged=diverged, seconds=seconds, device=device)


def _train(
    learner: Learner, size: Trainable, trial: Trial, settings: Mapping[str, float]
) -> str | None:
    """Return the reason for stopping early, if there is one."""
    model, is_ours = learner.model, trial.optimizer == "modspec"
    optimizer = (
        size.optimizer(model, lr=trial.rate, **settings)
        if is_ours
        else torch.optim.AdamW(model.parameters(), trial.rate, (0.9, 0.99), weight_decay=0.1)
    )
    schedule = linear_decay if is_ours else _warm_up_and_decay
    taken = descend(optimizer, learner.backward(trial.seed), trial.steps, schedule=schedule)
    title = f"{size.label}, {trial.optimizer} at {trial.rate:g}"
    with tqdm(taken, title, trial.steps, leave=False, disable=None, unit="step") as progress:
        for done, loss in progress:
            if done % _STEPS_BETWEEN_CHECKS == 1 or done == trial.steps:
                if getattr(optimizer, "skipped_steps", 0) or not loss.isfinite():
                    return f"the loss or a gradient was not finite by step {done}"
                progress.set_postfix(loss=f"{loss.item():.4g}", refresh=False)
    return None


def _warm_up_and_decay(step: int, steps: int) -> float:
    return linear_decay(step, steps) * min(1, (step + 1) / math.ceil(_ADAMW_WARM_UP_SHARE * steps))
