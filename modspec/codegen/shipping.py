"""Finds the files of the runtime that a package imports, directly or through one another."""

import functools
import posixpath
import re
from collections.abc import Iterator, Mapping

from modspec.resources import PACKAGE

# The runtime and the templates reach their own modules only by relative imports. Parsing every
# file would double the time that `compile` takes.
_RELATIVE_IMPORT = re.compile(r"^ *from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def runtime_files(generated: Mapping[str, str]) -> dict[str, str]:
    """The text of each, by its path in the package."""
    found: dict[str, str] = {}
    waiting = list(generated.items())
    while waiting:
        for path in _imported(*waiting.pop()):
            if path not in found and (text := _source(path)) is not None:
                found[path] = text
                waiting.append((path, text))
    return dict(sorted(found.items()))


def _imported(path: str, text: str) -> Iterator[str]:
    """Every path that importing this file may run. An imported name may be a module too."""
    yield posixpath.join(posixpath.dirname(path), "__init__.py")
    for dots, module, names in _RELATIVE_IMPORT.findall(text):
        base = path.split("/")[: -len(dots)] + [part for part in module.split(".") if part]
        for parts in [base, *([*base, name] for name in re.findall(r"\w+", names))]:
            yield "/".join(parts) + ".py"
            yield "/".join([*parts, "__init__.py"])


@functools.cache
def _source(path: str) -> str | None:
    # Where case is ignored, the class `Cache` would otherwise match cache.py.
    if not path.startswith("_runtime/") or not path.islower():
        return None
    source = PACKAGE / path.removeprefix("_")
    return source.read_text(encoding="utf-8") if source.is_file() else None
