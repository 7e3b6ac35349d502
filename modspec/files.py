"""Reads specs, and writes packages without ever losing a file of the user's."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from modspec import ir, limits
from modspec.analysis.report import Report
from modspec.diagnostics import START, Diagnostic, Sources, SpecError, UsageError
from modspec.driver import check_source, declared_params, elaborate_source, format_source

MANIFEST = "modspec.json"
_DISPOSABLE = {"__pycache__", ".mypy_cache", ".ruff_cache", ".DS_Store"}


class SpecFile:
    """A spec's text, and the files that it uses from beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.source = _read(path)
        except UnicodeDecodeError:
            problem = Diagnostic(
                "encoding", "the file is not UTF-8 text", START, "save it as UTF-8"
            )
            raise SpecError([problem], Sources(str(path), {})) from None

    def check(self, overrides: Mapping[str, str]) -> Report:
        return check_source(self.source, overrides, str(self.path), self._read_used)

    def elaborate(self, overrides: Mapping[str, str]) -> ir.Model:
        return elaborate_source(self.source, overrides, str(self.path), self._read_used)

    def params(self) -> list[str]:
        return declared_params(self.source, str(self.path), self._read_used)

    def formatted(self) -> str:
        return format_source(self.source, str(self.path))

    def replace(self, text: str) -> None:
        """All at once, so that an interruption cannot leave half a spec."""
        target = self.path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".modspec-") as staging:
            new = Path(shutil.copy(target, staging))
            new.write_text(text, encoding="utf-8")
            new.replace(target)

    def _read_used(self, path: str) -> str:
        return _read(self.path.parent / path)


def _read(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        return file.read(limits.SOURCE_CHARACTERS + 1)


def write_package(files: Mapping[str, str], folder: Path) -> None:
    """Build the package beside `folder`, then swap it in: no one sees a mix of old and new."""
    folder = folder.resolve()
    if folder.exists():
        _check_replaceable(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    digests = {name: digest(text.encode()) for name, text in files.items()}
    manifest = json.dumps({"sha256": digests}, indent=1) + "\n"

    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".modspec-") as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        for name, text in {**files, MANIFEST: manifest}.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_text(text, encoding="utf-8", newline="\n")
        try:
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


def stale_files(files: Mapping[str, str], folder: Path) -> list[str]:
    """The package's files that are missing from `folder`, or differ there."""
    return [
        name
        for name, text in files.items()
        if not (folder / name).is_file()
        or digest((folder / name).read_bytes()) != digest(text.encode())
    ]


def digest(content: bytes) -> str:
    """Blind to line endings, which git may convert on checkout."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _check_replaceable(folder: Path) -> None:
    def refusal(reason: str) -> UsageError:
        return UsageError(f"will not replace {folder}: {reason}; choose another folder with -o")

    if not folder.is_dir():
        raise refusal("it is a file")
    if Path.cwd().is_relative_to(folder):
        raise refusal("it holds the current directory")
    try:
        written = dict(json.loads((folder / MANIFEST).read_bytes())["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        written = None

    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder or _DISPOSABLE.intersection(name.split("/")) or (written and name == MANIFEST):
            continue
        if not written or name not in written or path.is_symlink():
            raise refusal(f"modspec did not write {name}")
        if digest(path.read_bytes()) != written[name]:
            raise refusal(f"{name} has been edited since modspec wrote it")
