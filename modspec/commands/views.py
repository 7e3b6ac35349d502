"""A report as text and as JSON."""

import math
from collections.abc import Sequence
from typing import Any

from modspec.analysis.families import Family, families
from modspec.analysis.report import Report, pattern
from modspec.diagnostics import Diagnostic
from modspec.shapes import describe


def rejection_json(diagnostics: Sequence[Diagnostic]) -> dict[str, Any]:
    return {"verdict": "rejected", "assumptions": [], "diagnostics": _diagnostics(diagnostics)}


def check_json(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "assumptions": list(map(str, report.assumptions)),
        "diagnostics": _diagnostics(report.warnings),
    }


def explain_json(report: Report) -> dict[str, Any]:
    return check_json(report) | {
        "mass": report.model.body.mass,
        "sensitivity": report.sensitivity,
        "weights": {
            each.key: {"shape": list(each.weight.shape), "scale": each.scale, "share": each.share}
            for each in report.weights
        },
    }


def _diagnostics(diagnostics: Sequence[Diagnostic]) -> list[dict[str, Any]]:
    return [
        {
            "severity": each.severity,
            "code": each.code,
            "message": each.message,
            "line": each.span.line,
            "column": each.span.column,
            "file": each.span.file or None,
            "help": each.help,
            "notes": [
                {"message": text, "line": span.line, "column": span.column}
                for span, text in each.notes
            ],
        }
        for each in diagnostics
    ]


def verdict(report: Report) -> str:
    heading = f"{report.model.name}: {report.verdict}. It is well-normed"
    if not report.assumptions:
        return f"{heading}."
    return "\n".join([f"{heading} provided that:", *(f"  - {a}" for a in report.assumptions)])


def explanation(report: Report) -> str:
    model = report.model
    inputs = tuple(tensor for _, tensor in model.inputs)
    summary = (
        f"{model.name}: {describe(inputs)} -> {describe(model.body.output)}\n"
        f"{model.weight_count:,} weights, mass {model.body.mass:g}, "
        f"nominal sensitivity {report.sensitivity:.4g}"
    )
    parts = [
        (
            pattern(part.path, "0"),
            describe(part.node.output),
            f"{part.node.body.weight_count:,}",
            f"{part.share:.2%}",
            f"{report.circuit.sensitivity(part.region):.4g}",
            f"{part.size:.4g}",
        )
        for part in report.parts
    ]
    weights = [_weight_row(family) for family in families(report.weights)]
    return "\n\n".join(
        [
            summary,
            table(("part", "output", "weights", "mass share", "sensitivity", "size"), parts, 2),
            table(("weight", "shape", "norm", "scale"), weights, 3),
        ]
    )


def _weight_row(family: Family) -> tuple[str, ...]:
    indices = (f"{{{r[0]}..{r[-1]}}}" if len(r) > 1 else r[0] for r in family.indices)
    weight, low, high = family.members[0].weight, min(family.scales), max(family.scales)
    scale = f"{low:.4g}" if math.isclose(low, high) else f"{low:.4g} to {high:.4g}"
    return (
        family.pattern.format(*indices),
        str(list(weight.shape)),
        weight.norm.removesuffix("()"),
        scale if high else "frozen",
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first `text_columns` are aligned left, and the numbers after them right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in (header, *rows)
    )
