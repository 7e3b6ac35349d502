"""Lays generated code out as a person would: short calls, and no overlong lines."""

import re

_WIDTH = 100
_INDENT = " " * 4


def laid_out(code: str, classes: set[str]) -> str:
    def without_echoes(call: re.Match[str]) -> str:
        """`Block(width=width, …)` says no more than `Block(width, …)`."""
        return re.sub(r"\w+=", "", call[0]) if call[1] in classes else call[0]

    code = re.sub(r"\b(\w+)\((?:(\w+)=(?i:\2)(?:, |(?=\))))+", without_echoes, code)
    return "".join(f"{piece}\n" for line in code.splitlines() for piece in _wrapped(line))


def _wrapped(line: str) -> list[str]:
    """Break inside the longest outermost brackets, and then after the commas there."""
    spans = _outermost_brackets(line)
    if len(line) <= _WIDTH or not spans or line.lstrip().startswith('"""'):
        return [line]
    start, stop, commas = max(spans, key=lambda span: span[1] - span[0])
    indent = line[: len(line) - len(line.lstrip())]
    inner = [line[start + 1 : stop]]
    if len(indent + _INDENT + inner[0]) > _WIDTH and commas:
        ends = zip([start, *commas], [*commas, stop], strict=True)
        inner = [f"{item}," for a, b in ends if (item := line[a + 1 : b].strip())]
    pieces = [piece for item in inner for piece in _wrapped(indent + _INDENT + item)]
    return [line[: start + 1], *pieces, indent + line[stop:]]


def _outermost_brackets(line: str) -> list[tuple[int, int, list[int]]]:
    """Where each opens and closes, and its own commas. Generated strings hold none of these."""
    spans, depth, start, commas = [], 0, 0, list[int]()
    for position, character in enumerate(line):
        if character in "([":
            start, commas = (start, commas) if depth else (position, [])
            depth += 1
        elif character in ")]" and not (depth := depth - 1) and position > start + 1:
            spans.append((start, position, commas))
        elif character == "," and depth == 1:
            commas.append(position)
    return spans
