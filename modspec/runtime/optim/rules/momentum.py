"""A running average of the gradient, with Nesterov's look-ahead."""

from torch import Tensor

from ...plan import Weight
from ..settings import Settings
from ..step import Step
from .base import Buffer, Rule


class Momentum(Rule):
    """m ← β·m + (1 - β)·g. The direction is m, or with `nesterov` β·m + (1 - β)·g.

    It comes first, and gives the later rules a tensor of their own in place of the gradient.
    """

    def suits(self, weight: Weight, settings: Settings) -> bool:
        return True

    def state(self, weight: Weight) -> dict[str, Buffer]:
        return {"momentum_buffer": Buffer()}

    def local(self, step: Step, directions: Tensor) -> Tensor:
        share = step.gradient_share(step.settings.momentum)
        average = step.state["momentum_buffer"].lerp_(directions, share)
        return average.lerp(directions, share) if step.settings.nesterov else average.clone()
