"""Second moments along a matrix's long side, which its polar factor leaves uneven."""

import math

import torch
from torch import Tensor

from ...linalg.scaling import divisor
from ...norms import Spectral
from ...plan import Weight
from ..settings import Settings
from ..step import Step
from .base import Buffer, Rule

BETA = 0.99


class Balance(Rule):
    """Divides each row of a tall matrix, or each column of a wide one, by its running RMS.

    NorMuon (arXiv 2510.05491) does so after the polar factor, which lengthens the step past its
    bound. Here it comes before. The divisor is raised to the power `step.ramp`, so a first step
    is the duality map of the gradient.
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
        norm = step.batch.norm
        assert isinstance(norm, Spectral)
        matrices = norm.matrices(directions)
        rows, columns = matrices.shape[2:]
        # Squares are safe to take in units of the gradient's usual size.
        unit = step.gradient_size.view(-1, 1, 1, 1)
        matrices.div_(divisor(unit))
        rms = torch.mean(matrices.square(), 3 if rows > columns else 2, keepdim=True).sqrt_()
        rms = step.root_average_("long_side_rms", rms.mul_(unit), BETA)
        if step.settings.momentum:
            matrices.div_(divisor(rms / divisor(unit)).pow_(step.ramp.view(-1, 1, 1, 1)))
        return norm.from_matrices(matrices, directions.shape)
