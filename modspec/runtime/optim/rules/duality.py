"""The last rule of every weight, which brings its direction to norm 1."""

from torch import Tensor

from ...plan import Weight
from ..settings import Settings
from ..step import Step
from .base import Rule


class Dualize(Rule):
    """The duality map of the weight's norm (arXiv 2410.21265)."""

    def suits(self, weight: Weight, settings: Settings) -> bool:
        return settings.update == "dualize"

    def whole(self, step: Step, directions: Tensor) -> Tensor:
        return step.batch.norm.dualize_stack_(directions, step.method)

    def needs_whole(self, weight: Weight) -> bool:
        return not weight.norm.rowwise


class Normalize(Rule):
    """Rescales the direction, and does not turn it (arXiv 2405.14813)."""

    def suits(self, weight: Weight, settings: Settings) -> bool:
        return settings.update == "normalize"

    def whole(self, step: Step, directions: Tensor) -> Tensor:
        return step.batch.norm.normalize_stack_(directions, step.method)
