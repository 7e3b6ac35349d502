"""Breaks a long declaration into lines. The formatter then indents them."""

import re

LINE = 100
# From the loosest binding to the tightest, with what ends a line there and what starts the next.
_BREAKS = ((" in ", " in", ""), (", ", ",", ""), (" >> ", "", ">> "), (" + ", "", "+ "))
_INDENT = 4


def wrapped(declaration: str) -> str:
    if len(declaration) <= LINE:
        return declaration
    heading, body = _split(declaration, " = ", most=1)
    return f"{heading} =\n{_broken(body, _INDENT)}"


def _broken(text: str, column: int) -> str:
    """Break where the brackets are fewest, and go inside only what is still too long."""
    if column + len(text) <= LINE - 1:
        return text
    for separator, ending, start in _BREAKS:
        if len(parts := _split(text, separator)) > 1:
            lines = [_broken(parts[0], column)]
            for part in parts[1:]:
                is_short = (
                    column + len(lines[-1] + separator + part) < LINE and "\n" not in lines[-1]
                )
                if is_short and start:
                    lines[-1] += separator + part
                else:
                    lines[-1] += ending
                    lines.append(start + _broken(part, column + len(start)))
            return "\n".join(lines)
    if found := re.fullmatch(r"([^(]*\()(.*)(\))", text):
        head, inner, _ = found.groups()
        if min(_depths(inner), default=0) >= 0:
            return f"{head}{_broken(inner, column + len(head))})"
    return text


def _depths(text: str) -> list[int]:
    depths, depth = [], 0
    for character in text:
        depths.append(depth := depth + (character == "(") - (character == ")"))
    return depths


def _split(text: str, separator: str, most: int | None = None) -> list[str]:
    """At each separator that is outside all brackets."""
    depths = _depths(text)
    found = re.finditer(re.escape(separator), text)
    cuts = [each.start() for each in found if not depths[each.start()]][:most]
    starts = [0, *(cut + len(separator) for cut in cuts)]
    return [text[start:stop] for start, stop in zip(starts, [*cuts, None], strict=True)]
