"""A second, longer average of the gradient, as in AdEMAMix (arXiv 2409.03137)."""

from torch import Tensor

from ...norms import Spectral
from ...plan import Weight
from ..settings import Settings
from ..step import Step
from .base import Buffer, Rule

BETA = 0.98


class SlowMomentum(Rule):
    """Adds `slow_momentum` times the long average to a matrix's direction.

    Early gradients soon go stale, so that factor grows from zero with `step.ramp`.
    """

    def suits(self, weight: Weight, settings: Settings) -> bool:
        is_wanted = settings.base == "momentum" and settings.slow_momentum > 0
        return is_wanted and isinstance(weight.norm, Spectral)

    def state(self, weight: Weight) -> dict[str, Buffer]:
        return {"slow_momentum_buffer": Buffer()}

    def local(self, step: Step, directions: Tensor) -> Tensor:
        average = step.state["slow_momentum_buffer"].lerp_(
            step.unclipped, step.gradient_share(BETA)
        )
        factor = step.ramp * slow_factor(step.settings)
        # The mean has the sum's direction, and cannot overflow.
        return directions.lerp_(average, factor / (1 + factor))


def slow_factor(settings: Settings) -> float:
    """`momentum=0` asks for no average of any length."""
    return settings.slow_momentum if settings.momentum else 0.0
