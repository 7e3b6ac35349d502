"""The one way to space and indent a spec. Line breaks and comments stay where they are."""

from dataclasses import dataclass

from lark import Token, Tree

from modspec.syntax.parser import parse_tree, parser

_INDENT = 4
_ENDS_A_VALUE = {"NAME", "NUMBER", "TEXT", "TRUE", "FALSE", "RPAR", "RSQB"}


@dataclass
class _Level:
    """A declaration or an open bracket, and where lines that continue it start."""

    column: int
    closing_column: int = 0
    nested: int = 0
    """How many lines have ended in `then`, `else` or `in`."""


def formatted(source: str) -> str:
    declarations = {c.meta.start_pos for c in parse_tree(source).children if isinstance(c, Tree)}
    tokens = [token for token in parser().lex(source, dont_ignore=True) if not token.isspace()]
    lines: list[str] = []
    levels: list[_Level] = []
    comments: list[int] = []  # Lines of comment alone, which are indented like the next code.
    previous, last_line, is_tight = None, 0, False
    for token in tokens:
        line, is_comment = token.line or 0, token.startswith("#")
        starts_declaration = token.start_pos in declarations
        if line > last_line or starts_declaration:
            lines += [""] * (1 + (bool(lines) and line > last_line + 1))
        last_line = line
        if is_comment:
            comments += [] if lines[-1] else [len(lines) - 1]
            lines[-1] += ("  " if lines[-1] else "") + token.rstrip()
            continue

        if starts_declaration:
            levels = [_Level(_INDENT)]
        elif not lines[-1]:
            lines[-1] = " " * _indentation(levels, previous, token)
        elif not is_tight and _is_spaced(previous, token):
            lines[-1] += " "
        for index in comments:
            lines[index] = lines[-1] + lines[index]
        comments = []

        lines[-1] += token
        if token in ("(", "["):
            levels.append(_Level(len(lines[-1]), len(lines[-1]) - len(lines[-1].lstrip())))
        elif token in (")", "]"):
            levels.pop()
        is_sign = token == "-" and not (previous and previous.type in _ENDS_A_VALUE)
        previous, is_tight = token, is_sign or token in ("(", "[", "?")
    return "".join(f"{line}\n" for line in lines)


def _is_spaced(previous: Token | None, token: Token) -> bool:
    is_call = token in ("(", "[") and previous is not None and previous.type == "NAME"
    return not is_call and token not in (")", "]", ",", ":")


def _indentation(levels: list[_Level], previous: Token | None, token: Token) -> int:
    level = levels[-1]
    if previous in ("(", "["):
        level.column = level.closing_column + _INDENT
    elif previous in ("then", "else", "in"):
        level.nested += 1
    if token == "else" or previous == ",":
        level.nested = 0
    return level.closing_column if token in (")", "]") else level.column + _INDENT * level.nested
