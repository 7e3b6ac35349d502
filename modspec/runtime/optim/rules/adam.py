"""Adam's direction (arXiv 1412.6980), for `base="adam"`."""

import torch
from torch import Tensor

from ...linalg.scaling import divisor
from ...plan import Weight
from ..settings import Settings
from ..step import Step
from .base import Buffer, Rule


class Adam(Rule):
    """Divides each entry by its gradient's running RMS.

    There is no ε, so that the direction is the same at every scale of the gradient. There is no
    bias correction: it scales a whole weight, which the duality map undoes.
    """

    def suits(self, weight: Weight, settings: Settings) -> bool:
        return settings.base == "adam"

    def state(self, weight: Weight) -> dict[str, Buffer]:
        return {"gradient_rms": Buffer()}

    def local(self, step: Step, directions: Tensor) -> Tensor:
        rms = step.root_average_("gradient_rms", step.gradients, step.settings.beta2)
        return torch.nan_to_num_(directions.div_(divisor(rms)))
