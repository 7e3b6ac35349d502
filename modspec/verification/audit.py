"""Sets what a search can reach beside what a spec's numbers claim."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from tqdm import tqdm

from modspec import ir
from modspec.analysis.bounds.certificate import FIRST_ORDER, certify
from modspec.analysis.circuit import Region, Signal
from modspec.analysis.report import Report
from modspec.diagnostics import Span
from modspec.primitives.custom import Custom
from modspec.verification.adversary import DERIVATIVES, Adversary
from modspec.verification.execution import Executor, new_model, random_inputs

_EXAMPLES = 4
# What finite differences in float64 cannot resolve, as a share of the claim and of the size.
_RELATIVE_ERROR, _NOISE = 1e-5, 1e-6


class Claim(NamedTuple):
    subject: str
    span: Span
    quantity: str
    """One of `DERIVATIVES`."""
    kind: Literal["certified", "declared"]
    value: float
    nominal: float | None
    region: Region
    moving: Sequence[Signal]


class Finding(NamedTuple):
    claim: Claim
    worst: float

    @property
    def breaks_claim(self) -> bool:
        return self.worst > float(self.claim.value) * (1 + _RELATIVE_ERROR) + _NOISE


def audit(
    report: Report, package: ModuleType, *, iterations: int, restarts: int, length: int = 8
) -> list[Finding]:
    model = new_model(report, package).double().eval().requires_grad_(False)
    executor = Executor(report, package, model)
    inputs = random_inputs(report, _EXAMPLES, length)
    inputs = {s: x.double() if x.is_floating_point() else x for s, x in inputs.items()}
    with torch.no_grad():
        adversary = Adversary(executor, executor.run(report.whole, inputs), iterations, restarts)
    findings = []
    for claim in tqdm(
        [*_certified(report), *_sensitivities(report), *_own_bonds(report)],
        desc="searching",
        leave=False,
        disable=None,
    ):
        worst = adversary.worst(claim.quantity, claim.region, claim.moving)
        findings += [] if worst is None else [Finding(claim, worst)]
    return findings


def _certified(report: Report) -> Iterator[Claim]:
    true, nominal = certify(report), certify(report, nominal=True).bounds
    name, span, whole = report.model.name, report.model.span, report.whole
    nominal = nominal._replace(input=report.sensitivity, weights=1.0)
    for quantity in FIRST_ORDER if true.kinks else DERIVATIVES:
        figures = getattr(true.bounds, quantity), getattr(nominal, quantity)
        yield Claim(name, span, quantity, "certified", *figures, whole, whole.inputs)


def _sensitivities(report: Report) -> Iterator[Claim]:
    for part in report.declared:
        node, region = part.node, part.region
        assert isinstance(node, ir.WithSensitivity)
        for number, signal in enumerate(region.inputs, start=1):
            name = "`sensitivity`" + (f" to input {number}" if len(region.inputs) > 1 else "")
            yield Claim(
                name, node.span, "input", "declared", node.sensitivity, None, region, [signal]
            )


def _own_bonds(report: Report) -> Iterator[Claim]:
    seen = set()
    for step, region in report.circuit.single_steps():
        node = step.node
        if (
            isinstance(node, ir.Apply)
            and isinstance(node.primitive, Custom)
            and id(node) not in seen
        ):
            seen.add(id(node))
            size, slopes, curvature, _ = node.primitive.certified([x.operand for x in step.inputs])
            name = f"`{node.primitive.path}`"
            yield Claim(name, node.span, "size", "declared", size, None, region, step.inputs)
            for i, (signal, slope) in enumerate(zip(step.inputs, slopes, strict=True)):
                subject = name + f" in input {i + 1}" * (len(slopes) > 1)
                declared = {"input": slope} | ({"gamma": curvature[i][i]} if curvature else {})
                for quantity, value in declared.items():
                    yield Claim(
                        subject, node.span, quantity, "declared", value, None, region, [signal]
                    )
