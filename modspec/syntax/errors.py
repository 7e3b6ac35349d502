"""Puts the parser's complaints into the language's own words."""

import unicodedata

from lark import Lark, Token, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from modspec.diagnostics import START, Diagnostic, Span

_CHARACTER_HINTS = {
    "@": "join stages with `>>`, in the order that data flows: `b @ a` is `a >> b`",
    "'": "text goes in double quotes",
    '"': "close the quotes on the same line",
    "!": "write `not`, or `!=`",
    ".": "names have no prefix: write `ReLU`, not `nn.ReLU()`",
    "^": "a power is written `**`",
    "_": "a name starts with a letter",
    ";": "declarations need no separator",
    "×": "write `*`",
    **dict.fromkeys("−–—‐", "write the keyboard's minus, `-`"),
}


def span_of(token: Token, file: str) -> Span:
    if token.line and token.column and token.end_line and token.end_column:
        return Span(token.line, token.column, token.end_line, token.end_column, file)
    return START._replace(file=file)


def explain(unexpected: UnexpectedInput, parser: Lark, file: str, parsed: str) -> Diagnostic:
    if isinstance(unexpected, UnexpectedCharacters):
        return _stray_character(unexpected, file)
    assert isinstance(unexpected, UnexpectedToken)
    token, expected = unexpected.token, unexpected.accepts
    span = span_of(token, file)
    found = f"the end of {parsed}" if token.type == "$END" else f"`{token}`"

    is_keyword = token.isalpha() and token.type != "NAME"
    if expected == {"TEXT"}:
        wanted, fix = "a file's path in double quotes", 'write `use "blocks.mod"`'
    elif "NUMBER" in expected:
        wanted, fix = "a module or a number", "complete the expression that comes before"
        if token == "if":
            fix = "put brackets around `if … then … else …`"
        elif is_keyword:
            fix += f"; `{token}` is a keyword, and cannot be a name"
    elif "NAME" in expected:
        wanted, fix = "a name", "a name is a letter, then letters, digits and `_`"
        if is_keyword:
            fix = f"`{token}` is a keyword; choose another name"
    else:
        signs = {parser.get_terminal(name).pattern.value for name in expected if name != "$END"}
        wanted, fix = _between_words(signs, token)
    return Diagnostic("syntax", f"expected {wanted}, but found {found}", span, fix)


def _between_words(signs: set[str], token: Token) -> tuple[str, str]:
    """What was wanted and the fix, given the signs and keywords that could have come next."""
    closer = next((sign for sign in (")", "]", "then", "else", "in") if sign in signs), None)
    if "model" in signs and ">>" not in signs and token.type == "NAME":
        return "a declaration", "start it with param, input, module, model, let, shared or use"
    if not closer and "model" not in signs:
        return " or ".join(f"`{sign}`" for sign in sorted(signs)), (
            "declarations look like `param n = 4`, `input x: float[8]`, `module M(a) = …` "
            "and `model M = …`"
        )
    wanted = f"an operator or `{closer}`" if closer else "an operator"
    if closer and closer.isalpha():
        return wanted, "write `if a then b else c`, or `let name = a in b`"
    if token == ":":
        return wanted, "a label inside a sum or a product needs brackets: `a + (name: b)`"
    if token.type in ("NAME", "NUMBER", "LPAR"):
        return wanted, "join stages with `>>`" + (", and list things with `,`" if closer else "")
    if closer:
        return wanted, f"close the open bracket with `{closer}`"
    return wanted, f"remove `{token}`, or put brackets around what it belongs to"


def _stray_character(unexpected: UnexpectedCharacters, file: str) -> Diagnostic:
    character, line, column = unexpected.char, unexpected.line, unexpected.column
    shown = f"`{character}`"
    if not (character.isascii() and character.isprintable()):
        shown = f"U+{ord(character):04X} ({unicodedata.name(character, 'a control code').lower()})"
    fix = _CHARACTER_HINTS.get(character, "outside `#` comments, use ASCII names and operators")
    span = Span(line, column, line, column + 1, file)
    return Diagnostic("syntax", f"the character {shown} has no meaning here", span, fix)
