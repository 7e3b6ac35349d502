"""Imports the user's own Python: what `Custom` bonds name, and what the command line does."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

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


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with so many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def import_reference(reference: str) -> tuple[Any, str]:
    """What `FILE.py:NAME` or `MODULE:NAME` names, and the text of the file that holds it."""
    place, _, name = reference.rpartition(":")
    if not place or (place.startswith(".") and not place.endswith(".py")):
        raise UsageError(f"expected FILE.py:NAME or MODULE:NAME; got {reference!r}")
    is_file = place.endswith(".py")
    # As `python FILE.py` and `python -m MODULE` do, so that the user's own imports work.
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    try:
        module = _run_file(Path(place)) if is_file else importlib.import_module(place)
    except (ImportError, SyntaxError) as failure:
        raise UsageError(f"cannot import {place}: {failure}") from None
    if not hasattr(module, name):
        raise UsageError(f"{place} has no function, class or object called `{name}`")
    return getattr(module, name), Path(module.__file__ or place).read_text(encoding="utf-8-sig")


def _run_file(path: Path) -> ModuleType:
    """Under its own name if that is free, so that a loader's workers can unpickle its classes."""
    module = ModuleType(path.stem if path.stem.isidentifier() else "script")
    module.__file__ = str(path)
    found = (
        importlib.util.find_spec(module.__name__) if module.__name__ not in sys.modules else None
    )
    if not (found and found.origin and path.samefile(found.origin)):
        module.__name__ = f"{module.__name__}_{digest(os.fsencode(path.resolve()))[:8]}"
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # noqa: S102
    return module
