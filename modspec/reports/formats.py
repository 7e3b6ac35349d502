"""Tables, JSON and places in a spec, as every report writes them."""

import json
from collections.abc import Sequence

from modspec.analysis.bounds.wide import Wide, exact, show
from modspec.diagnostics import Span


def place(span: Span) -> str:
    return f"{span.file} line {span.line}".strip()


def to_json(document: object) -> str:
    """JSON's numbers have no limit, so bounds past a float's are written out. Infinity is null."""

    def encoded(value: object, indent: str) -> str:
        if isinstance(value, dict) and value:
            items = (
                f"{indent} {json.dumps(k)}: {encoded(v, indent + ' ')}" for k, v in value.items()
            )
            return "{\n" + ",\n".join(items) + f"\n{indent}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(encoded(item, indent) for item in value)}]"
        if isinstance(value, float) and not exact(value).is_finite():
            return "null"
        return show(value, digits=12) if isinstance(value, Wide) else json.dumps(value)

    return encoded(document, "")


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
