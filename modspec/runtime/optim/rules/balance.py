"""Second moments along a matrix's long side, which its polar factor leaves uneven."""

import math

from torch import Tensor

from ...linalg.scaling import divisor
from ...norms import Spectral
from ...plan import Weight
from ..settings import Settings
from ..step import Step
from .base import Buffer, Rule

BETA = 0.99
_LEAST = 1e-12  # Of the largest RMS, so that the factors and their squares are finite.


class BalancedDualize(Rule):
    """Divides each row of a tall matrix, or column of a wide one, by its running RMS, and dualizes.

    NorMuon (arXiv 2510.05491) does so after the polar factor, which lengthens the step past its
    bound. Here it comes before. The divisor is raised to the power `step.ramp`, so a first step
    is the duality map of the gradient. One rule does both so that they share their passes.
    """

    def suits(self, weight: Weight, settings: Settings) -> bool:
        if not isinstance(weight.norm, Spectral):
            return False
        short, long = sorted(weight.norm.sides(weight.shape))
        return 1 < short < long and (settings.base, settings.update) == ("momentum", "dualize")

    def state(self, weight: Weight) -> dict[str, Buffer]:
        assert isinstance(weight.norm, Spectral)
        rows, columns = weight.norm.sides(weight.shape)
        count = math.prod(weight.shape) // (rows * columns)
        return {
            "long_side_rms": Buffer((count, rows, 1) if rows > columns else (count, 1, columns))
        }

    def whole(self, step: Step, directions: Tensor) -> Tensor:
        def factors(rms: Tensor) -> Tensor:
            state = step.state["long_side_rms"]
            usual = step.root_average_("long_side_rms", rms.view_as(state), BETA)
            relative = (usual / divisor(usual.amax((2, 3), keepdim=True))).clamp_(min=_LEAST)
            power = step.ramp.view(-1, 1, 1, 1) * (-1 if step.settings.momentum else 0)
            return relative.pow_(power).view_as(rms)

        norm = step.batch.norm
        assert isinstance(norm, Spectral)
        return norm.dualize_stack_(directions, step.method, factors)
