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


def print_diagnostics(diagnostics: Iterable[Diagnostic], sources: Sources) -> None:
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    for diagnostic in diagnostics:
        print(diagnostic.render(sources, colour=colour), end="\n\n", file=sys.stderr)
