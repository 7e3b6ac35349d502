"""Imports the Python functions that a spec's `Custom` bonds name."""

import importlib
import importlib.machinery
import inspect
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from modspec import ir
from modspec.diagnostics import UsageError
from modspec.files import digest
from modspec.primitives.custom import Custom


def _paths(model: ir.Model) -> list[str]:
    applied = (node.primitive for node in model.body.walk() if isinstance(node, ir.Apply))
    return sorted({each.path for each in applied if isinstance(each, Custom)})


def import_functions(model: ir.Model, folder: Path) -> None:
    """Modules are found as Python finds them, or else in the spec's `folder`."""
    paths = _paths(model)
    if paths and str(folder) not in sys.path:
        sys.path.append(str(folder))
    for path in paths:
        _import(path, folder)


def _import(path: str, folder: Path) -> None:
    place, _, name = path.rpartition(".")
    importlib.invalidate_caches()
    try:
        function = getattr(importlib.import_module(place), name, None)
    except (ImportError, SyntaxError) as failure:
        raise UsageError(f"cannot import `{path}`, which `Custom` names: {failure}") from None
    top = path.partition(".")[0]
    beside = importlib.machinery.PathFinder.find_spec(top, [str(folder)])
    found = getattr(sys.modules[top], "__file__", None)
    if beside and beside.origin and not (found and Path(found).samefile(beside.origin)):
        raise UsageError(f"`{top}` is {found} to Python, and not {beside.origin}; rename one")
    if not callable(function):
        raise UsageError(f"{place} has no function called `{name}`, which `Custom` names")


def source_digests(model: ir.Model) -> list[str]:
    """Of the user's own files that those functions are in, or that these import."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    found: dict[Path, str] = {}
    waiting: list[ModuleType | None] = [sys.modules[p.rpartition(".")[0]] for p in _paths(model)]
    while waiting:
        module = waiting.pop()
        file = Path(getattr(module, "__file__", None) or libraries[0])
        if file not in found and not any(map(file.is_relative_to, libraries)):
            found[file] = digest(file.read_bytes())
            waiting += map(inspect.getmodule, vars(module).values())
    return sorted(found.values())
