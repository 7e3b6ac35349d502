"""The bounds that hold for every input of size 1 or less and all weights within their bounds."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from modspec import ir
from modspec.analysis.bounds.chain_rule import Bounds, ChainRule, Range
from modspec.analysis.bounds.wide import exact, ratio
from modspec.analysis.circuit import Path, Step
from modspec.analysis.report import Report
from modspec.diagnostics import Span
from modspec.primitives.base import Bond

FIRST_ORDER = ("size", "input", "weights")
_SUSPECTS = 5


class Slack(NamedTuple):
    """A primitive whose true constants exceed its nominal ones."""

    node: ir.Apply
    factor: float
    """How much smaller a bound would be if, in all its copies, they did not."""


@dataclass(frozen=True)
class Certificate:
    bounds: Bounds
    kinks: tuple[ir.Apply, ...]
    """The bonds that are not smooth. With any, the second-order bounds mean nothing."""


def planned_ranges(report: Report) -> dict[Path, Range]:
    """A weight without a `bound` is taken to be at norm 1, or at a start above that."""
    return {w.path: Range(w.bound or w.planned_at_most, w.scale) for w in report.weights}


def model_bounds(report: Report, chain: ChainRule, input_size: float = 1.0) -> Bounds:
    whole = report.whole
    sizes = {x: input_size if x.type.kind in ("float", "image") else 1.0 for x in whole.inputs}
    return chain.run(report.circuit.steps(whole), sizes, whole.outputs)


def certify(report: Report, *, nominal: bool = False, second_order: bool = True) -> Certificate:
    """With `nominal`, the same figures from the nominal constants, which are no bounds."""
    chain = ChainRule(planned_ranges(report), lambda _: nominal, second_order=second_order)
    bounds = model_bounds(report, chain)
    kinks = {kink.span: kink for kink in chain.kinks.values()}
    return Certificate(bounds, tuple(kinks.values()))


def loosest(report: Report, bounds: Bounds) -> dict[str, Slack]:
    """For each first-order bound that any one primitive loosens, the one that does so most."""
    ranges = planned_ranges(report)
    excess, nodes = Counter[Span](), {}
    for step in report.circuit.steps(report.whole):
        if isinstance(step.node, ir.Apply) and (times := _excess(step, step.node, ranges)) > 1:
            excess[step.node.span] += math.log(times)  # type: ignore[assignment]
            nodes[step.node.span] = step.node

    worst: dict[str, Slack] = {}
    for span, _ in excess.most_common(_SUSPECTS):

        def is_suspect(step: Step, span: Span = span) -> bool:
            return step.node is not None and step.node.span == span

        without = model_bounds(report, ChainRule(ranges, is_suspect, second_order=False))
        for name in FIRST_ORDER:
            factor = ratio(getattr(bounds, name), getattr(without, name))
            least = exact(worst[name].factor if name in worst else 1.001)
            if factor.exact.is_finite() and factor.exact > least:
                worst[name] = Slack(nodes[span], factor)
    return worst


def _excess(step: Step, node: ir.Apply, ranges: Mapping[Path, Range]) -> float:
    """A quick measure of how far a step's true constants are above its nominal ones."""
    if isinstance(node.primitive, Bond):
        operands = [signal.operand for signal in step.inputs]
        true, nominal = node.primitive.certified(operands), node.primitive.nominal(operands)
        pairs = zip(
            (true.size, *true.sensitivities), (nominal.size, *nominal.sensitivities), strict=True
        )
        return max((a / b for a, b in pairs if b), default=1.0)
    norms = ((w.weight.role, ranges[w.path].norm) for w in step.weights)
    return math.prod(1 + norm if role == "adds" else max(norm, 1) for role, norm in norms)
