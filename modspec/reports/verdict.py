"""A spec's verdict and diagnostics, as text and as JSON."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from modspec.analysis.report import Report
from modspec.diagnostics import Diagnostic, Sources


def rejection_json(diagnostics: Sequence[Diagnostic]) -> dict[str, Any]:
    return {"verdict": "rejected", "assumptions": [], "diagnostics": _diagnostics(diagnostics)}


def check_json(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "transfers": dict(report.transfers),
        "assumptions": list(map(str, report.assumptions)),
        "unmet": list(map(str, report.unmet)),
        "diagnostics": _diagnostics(report.warnings),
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
    """The estimate for growth, and then the upper bound on a step. Neither implies the other."""
    name, lines = report.model.name, []
    for holds, words in ((True, "is"), (False, "is NOT")):
        if params := [param for param, found in report.transfers.items() if found == holds]:
            lines.append(
                f"{name}: the best rate {words} expected to hold over {', '.join(params)}."
            )
    claim = f"{name}: {report.verdict}. It is well-normed, meaning that no step is too strong"
    lines.append(f"{claim}, provided that:" if report.assumptions else f"{claim}.")
    lines += [f"  - {assumption}" for assumption in report.assumptions]
    if report.unmet:
        lines.append("By the estimate it can move further, because:")
        lines += [f"  - {shortfall}" for shortfall in report.unmet]
    return "\n".join(lines)


def print_diagnostics(diagnostics: Iterable[Diagnostic], sources: Sources) -> None:
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    for diagnostic in diagnostics:
        print(diagnostic.render(sources, colour=colour), end="\n\n", file=sys.stderr)
