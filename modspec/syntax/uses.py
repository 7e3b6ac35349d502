"""Joins the files that a spec uses to the spec itself."""

import posixpath
from collections.abc import Callable

from modspec import limits
from modspec.diagnostics import START, Span, error
from modspec.resources import SHIPPED
from modspec.syntax import tree
from modspec.syntax.parser import parse_spec

Reader = Callable[[str], str]
"""Gives a file's text, from its path relative to the spec. Raises `OSError` or `ValueError`."""


def parse_with_uses(texts: dict[str, str], read: Reader) -> tree.Spec:
    """Parse `texts[""]`, adding to `texts` each file that is read on the way.

    A used file brings all of its declarations but its model. Where the file that uses it declares
    one of those names again, the new declaration replaces the old one everywhere.
    """
    finished: dict[str, list[tree.Declaration]] = {}

    def declarations(file: str, blame: Span) -> list[tree.Declaration]:
        check_length(sum(map(len, texts.values())), blame)
        spec = parse_spec(texts[file], file)
        inherited = dict.fromkeys(each for use in spec.uses for each in used(file, use))
        own = [each for each in spec.declarations if not (file and isinstance(each, tree.Model))]
        replacements = {each.name.text: each for each in own if not isinstance(each, tree.Model)}
        merged = [replacements.get(each.name.text, each) for each in inherited]
        return list(dict.fromkeys([*merged, *own]))

    def used(user: str, use: tree.Word) -> list[tree.Declaration]:
        folder = "" if use.text.startswith(SHIPPED) else posixpath.dirname(user)
        file = posixpath.normpath(posixpath.join(folder, use.text))
        if file not in finished:
            if file in texts:
                fix = "move what both files need into a third"
                raise error("use", f"{use.text!r} ends up using itself", use.span, fix)
            if len(texts) > limits.USED_FILES:
                message = f"the spec uses more than {limits.USED_FILES} files"
                raise error("too-large", message, use.span, "join some of them")
            texts[file] = _text_of(file, use, read)
            finished[file] = declarations(file, use.span)
        return finished[file]

    return tree.Spec((), tuple(declarations("", START)))


def check_length(characters: int, blame: Span) -> None:
    if characters > limits.SOURCE_CHARACTERS:
        message = f"the spec is longer than {limits.SOURCE_CHARACTERS:,} characters"
        raise error("too-large", message, blame, "write repeated parts once, as modules")


def _text_of(file: str, use: tree.Word, read: Reader) -> str:
    fix = "give the path of a UTF-8 .mod file, from this file's folder, with `/` between folders"
    if not file.endswith(".mod"):
        raise error("use", f"{use.text!r} is not a .mod file", use.span, fix)
    try:
        return read(file)
    except (OSError, ValueError) as failure:
        cause = failure.strerror if isinstance(failure, OSError) else "it is not UTF-8 text"
        raise error("use", f"cannot read {use.text!r}: {cause}", use.span, fix) from None
