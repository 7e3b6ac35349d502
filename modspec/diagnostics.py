"""Errors and warnings about a spec, and how they are shown."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

_EXCERPT_WIDTH = 120


class Span(NamedTuple):
    """A stretch of source. Lines and columns count from 1, and the end is exclusive."""

    line: int
    column: int
    end_line: int
    end_column: int


START = Span(1, 1, 1, 2)


class Note(NamedTuple):
    span: Span
    text: str


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    help: str
    notes: tuple[Note, ...] = ()
    """Other places that bear on it."""
    severity: Literal["error", "warning"] = "error"

    def render(self, name: str, source: str) -> str:
        """The message, the source lines with their marks, and the fix."""
        lines = source.split("\n")
        marks = sorted([(self.span, "^", ""), *((span, "-", text) for span, text in self.notes)])
        gutter = " " * len(str(marks[-1][0].line))
        shown = [
            f"{self.severity}[{self.code}]: {self.message}",
            f"{gutter}--> {name}:{self.span.line}:{self.span.column}",
            f"{gutter} |",
        ]
        for span, mark, text in marks:
            excerpt, underline = _excerpt(lines[span.line - 1], span, mark)
            numbered = f"{span.line:>{len(gutter)}} | {excerpt}"
            if shown[-2] != numbered:
                shown.append(numbered)
            shown.append(f"{gutter} | {underline} {text}")
        shown.append(f"{gutter} = help: {self.help}")
        return "\n".join(line.rstrip() for line in shown)


def _excerpt(line: str, span: Span, mark: str) -> tuple[str, str]:
    start = span.column - 1
    stop = span.end_column - 1 if span.end_line == span.line else len(line.rstrip())
    skipped = max(0, start - _EXCERPT_WIDTH + 20)
    # Tabs would shift the marks, and control characters could drive the terminal.
    visible = "".join(c if c.isprintable() else " " for c in line[skipped:][:_EXCERPT_WIDTH])
    length = max(1, min(stop, skipped + _EXCERPT_WIDTH) - start)
    return visible, " " * (start - skipped) + mark * length


class SpecError(Exception):
    """The spec has errors. Once its `source` is known, the message shows them in place."""

    def __init__(self, diagnostics: Sequence[Diagnostic], name: str = "", source: str = "") -> None:
        super().__init__(diagnostics, name, source)
        self.diagnostics = tuple(diagnostics)
        self.name, self.source = name, source

    def __str__(self) -> str:
        if not self.name:
            return "\n".join(diagnostic.message for diagnostic in self.diagnostics)
        return "\n\n".join(each.render(self.name, self.source) for each in self.diagnostics)


class UsageError(ValueError):
    """The call is at fault rather than the spec: a wrong param, path or output folder."""


def error(code: str, message: str, span: Span, help: str, *notes: Note) -> SpecError:
    return SpecError([Diagnostic(code, message, span, help, notes)])


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    """Offer the known name that `name` most resembles, if any does."""
    by_lowercase = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7)
    return f"did you mean `{by_lowercase[close[0]]}`?" if close else otherwise
