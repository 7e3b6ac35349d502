"""Compiles a spec and imports the result."""

import atexit
import functools
import importlib.util
import json
import os
import sys
import tempfile
import warnings
from fractions import Fraction
from pathlib import Path
from types import ModuleType

from modspec.analysis.report import Report
from modspec.driver import package_files
from modspec.files import SpecFile, digest, write_package


def load(spec: str | os.PathLike[str], /, **params: bool | float | Fraction) -> ModuleType:
    """The package that `modspec compile` would write, as an imported module.

    Raises `SpecError` if the spec is rejected, and `UsageError` if it has no such param.
    """
    overrides = {name: str(value).lower() for name, value in params.items()}
    report = SpecFile(Path(spec)).check(overrides)
    for warning in report.warnings:
        warnings.warn(warning.render(report.sources), stacklevel=2)
    return import_package(report)


def import_package(report: Report) -> ModuleType:
    files = package_files(report)

    # Named for its content: equal specs share their classes, and pickles find them again.
    name = f"modspec_{digest(json.dumps(files).encode())[:16]}"
    if name not in sys.modules:
        folder = Path(_packages().name, name)
        write_package(files, folder)
        found = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        assert found is not None
        assert found.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(found)
        try:
            found.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@functools.cache
def _packages() -> tempfile.TemporaryDirectory[str]:
    """Real files, kept until exit, because tracebacks and Triton read the source."""
    folder = tempfile.TemporaryDirectory(prefix="modspec-")
    atexit.register(folder.cleanup)
    return folder
