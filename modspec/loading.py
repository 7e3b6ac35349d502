"""Compiles a spec and imports the result."""

import atexit
import functools
import importlib
import json
import os
import sys
import tempfile
import threading
import warnings
import zlib
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from modspec.analysis.report import Report
from modspec.diagnostics import UsageError
from modspec.driver import package_files
from modspec.files import SpecFile, digest, write_package
from modspec.own_functions import import_functions

ParamValue = bool | float | Fraction

_importing = threading.RLock()
_imported: dict[bytes, ModuleType] = {}


class Origin(NamedTuple):
    """What a package is compiled from."""

    file: SpecFile
    overrides: Mapping[str, str]


_origins: dict[str, Origin] = {}


def load(spec: str | os.PathLike[str], /, **params: ParamValue) -> ModuleType:
    """The package that `modspec compile` would write, as an imported module.

    Raises `SpecError` if the spec is rejected, and `UsageError` if it has no such param.
    """
    report, package = compiled(Origin(SpecFile(Path(spec)), as_overrides(params)))
    for warning in report.warnings:
        warnings.warn(warning.render(report.sources), stacklevel=2)
    return package


def as_overrides(params: Mapping[str, ParamValue | str]) -> dict[str, str]:
    return {name: str(value).lower() for name, value in params.items()}


def compiled(origin: Origin) -> tuple[Report, ModuleType]:
    report = origin.file.check(origin.overrides)
    package = import_package(report, origin.file.path)
    _origins[package.__name__] = origin._replace(
        file=SpecFile(origin.file.path, report.sources.texts)
    )
    return report, package


def optimizer_for(model: Any, /, **settings: Any) -> Any:
    """The optimizer of a generated model, which may be wrapped or be part of a larger module."""
    for module in model.modules():
        for kind in type(module).__mro__:
            if "weight_plan" in vars(kind):
                package = sys.modules[kind.__module__.rpartition(".")[0]]
                return getattr(package, f"{kind.__name__}Optimizer")(model, **settings)
    raise UsageError(f"this {type(model).__name__} was not generated; use `modspec.adopt`")


def origin_of(model: object) -> Origin:
    if not (origin := _origins.get(type(model).__module__.partition(".")[0])):
        raise UsageError(
            f"this {type(model).__name__} did not come from `modspec.load` or `from_pretrained`, "
            "so its spec is unknown; give the spec, and the model as `start`"
        )
    return origin


def import_package(report: Report, spec: Path | None = None) -> ModuleType:
    import_functions(report.model, spec.resolve().parent if spec else Path.cwd())
    return _import(zlib.compress(json.dumps(package_files(report)).encode(), level=1))


def blank_instance(archive: bytes, module: str, name: str) -> object:
    """Pickles call this by name. They carry their package, so that any process can open them."""
    return object.__new__(getattr(sys.modules[_import(archive).__name__ + module], name))


def _import(archive: bytes) -> ModuleType:
    with _importing:
        if archive not in _imported:
            text = zlib.decompress(archive)
            # Named for its content, so that equal specs share their classes.
            name = f"modspec_{digest(text)[:16]}"
            if name not in sys.modules:
                write_package(json.loads(text), _packages() / name)
                # Processes that multiprocessing spawns inherit this path, and so find the classes.
                if str(_packages()) not in sys.path:
                    sys.path.insert(0, str(_packages()))
                importlib.invalidate_caches()
            _imported[archive] = importlib.import_module(name)
            _make_portable(name, archive)
        return _imported[archive]


def _make_portable(package: str, archive: bytes) -> None:
    """Let models, their layers, optimizers and caches be unpickled without the spec."""

    def reduce(instance: Any, protocol: int) -> Any:
        kind = type(instance)
        if kind.__module__.partition(".")[0] != package:  # A subclass, as FSDP2 makes.
            return object.__reduce_ex__(instance, protocol)
        arguments = archive, kind.__module__.removeprefix(package), kind.__name__
        return blank_instance, arguments, instance.__getstate__()

    for name, module in list(sys.modules.items()):
        if (
            name in (f"{package}.model", f"{package}.optimizer")
            or f"{package}._runtime.nn." in name
        ):
            for member in vars(module).values():
                if type(member) is type and member.__module__ == name and member.__dictoffset__:
                    member.__reduce_ex__ = reduce  # type: ignore[assignment, method-assign]


@functools.cache
def _packages() -> Path:
    """Real files, kept until exit, because tracebacks and Triton read the source."""
    folder = tempfile.TemporaryDirectory(prefix="modspec-")
    atexit.register(folder.cleanup)
    return Path(folder.name)
