"""What the check finds out about an accepted model."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from modspec import ir
from modspec.analysis.circuit import Circuit, Path, PlannedWeight, Region
from modspec.diagnostics import Diagnostic, Sources, Span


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
class PartReport:
    """A part that has a label or a declared sensitivity, in its first copy or use."""

    path: Path
    node: ir.Wrapper
    share: float
    region: Region

    @property
    def size(self) -> float:
        """The planned size of its output."""
        return sum(output.size for output in self.region.outputs)


@dataclass(frozen=True)
class Report:
    model: ir.Model
    sources: Sources
    sensitivity: float
    assumptions: tuple[Assumption, ...]
    warnings: tuple[Diagnostic, ...]
    weights: tuple[PlannedWeight, ...]
    parts: tuple[PartReport, ...]
    declared: tuple[PartReport, ...]
    circuit: Circuit
    whole: Region
    unmet: tuple[Assumption, ...] = ()
    """How the model, by the estimate, falls short of what else the scales would assume."""
    transfers: Mapping[str, bool] = field(default_factory=dict)
    """For each param that sets a size or a count: whether the best rate should hold."""

    @property
    def verdict(self) -> Literal["certified", "conditional"]:
        return "conditional" if self.assumptions or self.unmet else "certified"

    def summary(self) -> str:
        """The estimate for growth, and then the bound on a step. Neither implies the other."""
        name, lines = self.model.name, []
        for holds, words in ((True, "is"), (False, "is NOT")):
            if params := [param for param, found in self.transfers.items() if found == holds]:
                lines.append(
                    f"{name}: the best rate {words} expected to hold over {', '.join(params)}."
                )
        claim = f"{name}: {self.verdict}. It is well-normed, meaning that no step is too strong"
        lines.append(f"{claim}, provided that:" if self.assumptions else f"{claim}.")
        lines += [f"  - {assumption}" for assumption in self.assumptions]
        if self.unmet:
            lines.append("By the estimate it can move further, because:")
            lines += [f"  - {shortfall}" for shortfall in self.unmet]
        return "\n".join(lines)

    def buffers(self) -> dict[str, tuple[int, ...]]:
        """The shape of all that the `state_dict` has besides weights, by key."""
        return {
            f"{step.layer}.{name}": shape
            for step in self.circuit.steps(self.whole)
            if step.layer and isinstance(step.node, ir.Apply)
            for name, shape in step.node.layer.buffers(step.node.input[0]).items()
        }

    def sites(self) -> dict[Hashable, list[PlannedWeight]]:
        """The weights that learn, with the copies of each written one together."""
        found: dict[Hashable, list[PlannedWeight]] = {}
        for weight in self.weights:
            if weight.scale:
                found.setdefault(weight.site, []).append(weight)
        return found
