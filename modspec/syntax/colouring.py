"""Syntax colouring for Pygments, which finds this through an entry point."""

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from modspec.syntax.parser import keywords, parser

_PATTERNS = {terminal.name: terminal.pattern.value for terminal in parser().terminals}
KEYWORDS = keywords()


class ModspecLexer(RegexLexer):  # type: ignore[misc]
    name = "modspec"
    aliases: ClassVar = ["modspec"]
    filenames: ClassVar = ["[!g]*.mod", "g.mod", "g[!o]*.mod", "go?*.mod"]  # All but go.mod.
    priority = 1  # Modula-2 claims *.mod too.
    tokens: ClassVar[Any] = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (_PATTERNS["TEXT"], String),
            (_PATTERNS["NUMBER"], Number),
            (_PATTERNS["NAME"] + r"(?=\s*:)", Name.Label),
            (words(KEYWORDS, suffix=r"\b"), Keyword),
            (r"[A-Z]\w*", Name.Class),
            (_PATTERNS["NAME"], Name),
            (r"[-+*/%<>=!?]+", Operator),
            (r"[()\[\],:]", Punctuation),
        ]
    }
