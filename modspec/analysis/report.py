"""What the check finds out about an accepted model."""

from dataclasses import dataclass
from typing import Literal

from modspec import ir
from modspec.diagnostics import Diagnostic
from modspec.primitives.base import AtomWeight
from modspec.shapes import Shape

Path = tuple[str | int, ...]
"""Labels and repeat indices."""


def pattern(path: Path, index: str) -> str:
    """The path's key, with `index` in place of each repeat index."""
    return ".".join(index if isinstance(step, int) else step for step in path)


@dataclass(frozen=True, slots=True)
class WeightReport:
    path: Path
    weight: AtomWeight
    share: float
    """Of the model's mass."""
    scale: float

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))


@dataclass(frozen=True, slots=True)
class PartReport:
    """A labelled part. Inside a repeat, only the first copy is reported."""

    path: Path
    output: Shape
    weight_count: int
    share: float
    sensitivity: float
    size: float
    """The nominal size of its output."""


@dataclass(frozen=True)
class Report:
    model: ir.Model
    sensitivity: float
    assumptions: tuple[str, ...]
    warnings: tuple[Diagnostic, ...]
    weights: tuple[WeightReport, ...]
    parts: tuple[PartReport, ...]

    @property
    def verdict(self) -> Literal["certified", "conditional"]:
        return "conditional" if self.assumptions else "certified"
