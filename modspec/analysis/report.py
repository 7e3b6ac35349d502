"""What the check finds out about an accepted model."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from modspec import ir
from modspec.analysis.circuit import Circuit, Path, Region
from modspec.diagnostics import Diagnostic, Sources, Span
from modspec.primitives.base import AtomWeight


def pattern(path: Path, index: str) -> str:
    """The path's key, with `index` in place of each repeat index."""
    return ".".join(index if isinstance(step, int) else step for step in path)


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


class Assumption(NamedTuple):
    text: str
    spans: tuple[Span, ...]
    """Where it is made."""
    underlies_bounds: bool
    """Whether even the bounds for known weights rest on it, and not just the nominal numbers."""

    def __str__(self) -> str:
        lines: dict[str, set[int]] = {}
        for span in self.spans:
            lines.setdefault(span.file, set()).add(span.line)
        places = (
            f"{file} line{'s' * (len(numbers) > 1)} {', '.join(map(str, sorted(numbers)))}".strip()
            for file, numbers in sorted(lines.items())
        )
        return f"{self.text} ({'; '.join(places)})"


@dataclass(frozen=True, slots=True)
class WeightReport:
    path: Path
    weight: AtomWeight
    share: float
    """Of the model's mass, over all its uses."""
    scale: float
    bound: float | None

    @property
    def key(self) -> str:
        return key_of(self.path)


@dataclass(frozen=True, slots=True)
class PartReport:
    """A part that has a label or a declared sensitivity, in its first copy or use."""

    path: Path
    node: ir.Wrapper
    share: float
    region: Region

    @property
    def size(self) -> float:
        """The nominal size of its output."""
        return sum(output.size for output in self.region.outputs)


@dataclass(frozen=True)
class Report:
    model: ir.Model
    sources: Sources
    sensitivity: float
    assumptions: tuple[Assumption, ...]
    warnings: tuple[Diagnostic, ...]
    weights: tuple[WeightReport, ...]
    parts: tuple[PartReport, ...]
    declared: tuple[PartReport, ...]
    circuit: Circuit
    whole: Region

    @property
    def verdict(self) -> Literal["certified", "conditional"]:
        return "conditional" if self.assumptions else "certified"
