"""`adopt`: the optimizer of a module's spec, on the module's own parameters."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from modspec.diagnostics import UsageError
from modspec.interop.torch_modules.importing import Imported, imported, unwrapped
from modspec.interop.torch_modules.tracing import Stored
from modspec.interop.torch_modules.values import Value
from modspec.loading import optimizer_for
from modspec.runtime import norms
from modspec.runtime.distributed.layout import Group
from modspec.runtime.optim.binding import Binding
from modspec.runtime.optim.optimizer import ModularOptimizer
from modspec.runtime.plan import Weight

_Parts = Sequence[tuple[Weight, Stored]]


@dataclass(frozen=True)
class _OwnWeight(Weight):
    adds: bool = False
    """Its name is the user's, and so does not tell."""

    @property
    def is_bias(self) -> bool:
        return self.adds


class AdoptedOptimizer(ModularOptimizer):
    """A `ModularOptimizer` for a module that was not generated. `spec` is the text behind it."""

    def __init__(
        self, model: nn.Module, spec: str, weight_plan: Sequence[Weight], **settings: Any
    ) -> None:
        self.spec, self.weight_plan = spec, weight_plan
        super().__init__(model, **settings)

    def _bound(self, wrapped: nn.Module, replicas: Group) -> Binding:
        return Binding(wrapped, unwrapped(wrapped), self.weight_plan, replicas)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"spec": self.spec, "weight_plan": self.weight_plan}


def adopt(module: nn.Module, example_inputs: Sequence[Any], **settings: Any) -> ModularOptimizer:
    """The matching optimizer for a module's own parameters, which it leaves as they are.

    It prints the verdict. `settings` are those of a generated optimizer, and it raises what
    `to_spec` does.
    """
    if hasattr(unwrapped(module), "weight_plan"):  # It was generated, and has a spec of its own.
        own: ModularOptimizer = optimizer_for(module, **settings)
        return own
    found = imported(module, example_inputs)
    found = found.with_starts(_gains(found, unwrapped(module)))
    report = found.report
    for warning in report.warnings:
        print(warning.render(report.sources), end="\n\n", file=sys.stderr)
    print(report.summary(), file=sys.stderr)
    return AdoptedOptimizer(module, found.text, _own_plan(found), **settings)


def _gains(found: Imported, module: nn.Module) -> dict[Value, float]:
    """The norm that each gain starts at.

    The compiler would start some below 1, as before a tied head. It must plan round the module's.
    """
    starts = {}
    for layer in found.writer.layers:
        if layer.name == "Gain" and (stored := layer.state["weight"]).learns and stored.name:
            gain = stored.taken_from(module.get_parameter(stored.name).cpu()).float()
            starts[layer] = float(gain.square().mean().sqrt())
    return starts


def _own_plan(found: Imported) -> list[Weight]:
    """The generated plan, weight by weight, as it falls on the module's parameters."""
    parts = defaultdict(list)
    for theirs in found.package.plan.WEIGHTS:
        stored = found.sources[theirs.key]
        if isinstance(stored.whole, nn.Parameter):
            # The package has its own copy of the runtime's classes.
            norm = getattr(norms, type(theirs.norm).__name__)(**asdict(theirs.norm))
            weight = _OwnWeight(**vars(theirs) | {"norm": norm}, adds=theirs.is_bias)
            parts[stored.name].append((weight, stored))
    return [_merged(str(name), each) for name, each in parts.items()]


def _merged(name: str, parts: _Parts) -> Weight:
    """One weight whose step is no longer, in any of these parts, than that part's own."""
    (first, stored), shape = parts[0], tuple(parts[0][1].whole.shape)
    if len(parts) == 1 and stored.entries is None:
        return replace(first, key=name)
    weight = replace(first, key=name, shape=shape, scale=min(each.scale for each, _ in parts))
    if not isinstance(first.norm, norms.Spectral):
        widths = [each.shape[-1] for each, _ in parts]
        if first.norm != norms.RowRMS() or not shape or shape[-1] != sum(widths):
            return replace(weight, norm=norms.MaxAbs())
        # All of a step in joined biases may fall on one.
        return replace(weight, scale=weight.scale * math.sqrt(min(widths) / sum(widths)))
    if len(shape) == 1:  # A matrix of one row or column.
        scale = weight.scale * first.radius / norms.RowRMS().radius(shape)
        return replace(weight, norm=norms.RowRMS(), scale=scale)
    for axis in (0, 1):
        if all(spans := [_span(each, axis) for _, each in parts]):
            return _sliced(weight, axis, parts, list(filter(None, spans)))
    raise UsageError(f"the rows of `{name}` are rearranged in a way that its norm cannot follow")


def _sliced(weight: Weight, axis: int, parts: _Parts, spans: Sequence[range]) -> Weight:
    """Cut into equal matrices, of which each part has one or more."""
    rows = weight.shape[axis]
    unit = math.gcd(rows, *(end for span in spans for end in (span.start, span.stop)))
    norm = (norms.Transposed if axis else norms.Spectral)(slices=rows // unit)
    scales = [0.0] * norm.slices
    for span, (part, _) in zip(spans, parts, strict=True):
        count = len(span) // unit  # So many matrices have at most √count times the norm of one.
        scale = part.scale * part.radius / (norm.radius(weight.shape) * math.sqrt(count))
        scales[span.start // unit : span.stop // unit] = [scale] * count
    if axis or math.isclose(min(scales), max(scales)):  # Only rows can have their own shares.
        return replace(weight, norm=norm, scale=min(filter(None, scales), default=0.0))
    shares = tuple(scale / max(scales) for scale in scales)
    return replace(weight, norm=norm, scale=max(scales), shares=shares)


def _span(stored: Stored, axis: int) -> range | None:
    """Where its rows lie on that axis of the parameter, if each is a whole one there."""
    shape = stored.whole.shape
    places = stored.numbers.flatten(1) // shape[axis + 1 :].numel() % shape[axis]
    if (places != places[:, :1]).any() or places.shape[1] * shape[axis] != shape.numel():
        return None
    return range(int(places.min()), int(places.max()) + 1)
