"""Errors and warnings about a spec, and how they are shown."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

_EXCERPT_WIDTH = 120
_STYLES = {"error": "1;31", "warning": "1;33", "note": "1;36"}
MOST_ERRORS = 20

Item = TypeVar("Item")
Result = TypeVar("Result")


class Span(NamedTuple):
    """A stretch of source. Lines and columns count from 1, and the end is exclusive."""

    line: int
    column: int
    end_line: int
    end_column: int
    file: str = ""
    """The path of a used file; empty in the spec itself."""


START = Span(1, 1, 1, 2)


class Note(NamedTuple):
    span: Span
    text: str


@dataclass(frozen=True)
class Sources:
    """The spec's name, and the text of each file by its `Span.file`."""

    name: str
    texts: dict[str, str]


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    help: str
    notes: tuple[Note, ...] = ()
    """Other places that bear on it."""
    severity: Literal["error", "warning"] = "error"

    def render(self, sources: Sources, *, colour: bool = False) -> str:
        """The message, the source lines with their marks, and the fix."""
        marks = [(self.span, "^", ""), *((span, "-", text) for span, text in self.notes)]
        marks.sort(key=lambda mark: (mark[0].file != self.span.file, mark[0].file, mark[0]))
        gutter = " " * len(str(max(span.line for span, _, _ in marks)))

        def painted(text: str, style: str) -> str:
            plain = _printable(text).rstrip()
            return f"\x1b[{_STYLES[style]}m{plain}\x1b[0m" if colour else plain

        heading = painted(f"{self.severity}[{self.code}]", self.severity)
        shown, file = [f"{heading}: {_printable(self.message)}"], None
        for span, mark, text in marks:
            if span.file != file:
                file, at = span.file, self.span if span.file == self.span.file else span
                shown.append(
                    _printable(f"{gutter}--> {file or sources.name}:{at.line}:{at.column}")
                )
                shown.append(f"{gutter} |")
            line = sources.texts.get(span.file, "").split("\n")[span.line - 1]
            excerpt, underline = _excerpt(line, span, mark)
            numbered = f"{span.line:>{len(gutter)}} | {_printable(excerpt)}".rstrip()
            if shown[-2] != numbered:
                shown.append(numbered)
            style = self.severity if mark == "^" else "note"
            shown.append(f"{gutter} | {painted(f'{underline} {text}', style)}")
        shown.append(f"{gutter} = {painted('help', 'note')}: {_printable(self.help)}")
        return "\n".join(shown)


def _printable(text: str) -> str:
    """Tabs would shift the marks, and control characters could drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _excerpt(line: str, span: Span, mark: str) -> tuple[str, str]:
    start = span.column - 1
    stop = span.end_column - 1 if span.end_line == span.line else len(line.rstrip())
    skipped = max(0, start - _EXCERPT_WIDTH + 20)
    length = max(1, min(stop, skipped + _EXCERPT_WIDTH) - start)
    return line[skipped:][:_EXCERPT_WIDTH], " " * (start - skipped) + mark * length


class SpecError(Exception):
    """The spec has errors. Once its `sources` are known, the message shows them in place."""

    def __init__(self, diagnostics: Sequence[Diagnostic], sources: Sources | None = None) -> None:
        super().__init__(diagnostics, sources)
        self.diagnostics, self.sources = tuple(diagnostics), sources

    def __str__(self) -> str:
        if not self.sources:
            return "\n".join(diagnostic.message for diagnostic in self.diagnostics)
        return "\n\n".join(each.render(self.sources) for each in self.diagnostics)


class UsageError(ValueError):
    """The call is at fault rather than the spec: a wrong param, path or output folder."""


def error(code: str, message: str, span: Span, help: str, *notes: Note) -> SpecError:
    return SpecError([Diagnostic(code, message, span, help, notes)])


def each_of(items: Iterable[Item], work: Callable[[Item], Result]) -> list[Result]:
    """Do independent pieces of work, and raise the errors of all that fail."""
    results: list[Result] = []
    failures: dict[tuple[str, Span], Diagnostic] = {}
    for item in items:
        try:
            results.append(work(item))
        except SpecError as failure:
            if failure.diagnostics[0].code == "too-large":
                raise
            for diagnostic in failure.diagnostics:
                failures.setdefault((diagnostic.code, diagnostic.span), diagnostic)
            if len(failures) >= MOST_ERRORS:
                break
    if failures:
        raise SpecError(list(failures.values()))
    return results


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    """Offer the known name that `name` most resembles, if any does."""
    by_lowercase = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7)
    return f"did you mean `{by_lowercase[close[0]]}`?" if close else otherwise


@contextlib.contextmanager
def memory_named(advice: str) -> Iterator[None]:
    """Turn running out of memory into a `UsageError`. On a CPU, torch has no class for it."""
    try:
        yield
    except (MemoryError, RuntimeError) as failure:
        signs = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
        is_named = type(failure).__name__ == "OutOfMemoryError" or isinstance(failure, MemoryError)
        if is_named or any(sign in str(failure) for sign in signs):
            raise UsageError(f"ran out of memory; {advice}") from None
        raise
