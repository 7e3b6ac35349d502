"""Reads specs, and writes packages without ever losing a file of the user's."""

import codecs
import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from modspec import ir, limits
from modspec.analysis.report import Report
from modspec.diagnostics import START, Diagnostic, Sources, SpecError, UsageError
from modspec.driver import check_source, declared_params, elaborate_source, format_source
from modspec.resources import SHIPPED, shipped_spec
from modspec.writing import write_file, write_folder

MANIFEST = "modspec.json"
_DISPOSABLE = {"__pycache__", ".mypy_cache", ".ruff_cache", ".DS_Store"}


class SpecFile:
    """A spec's text, and the files that it uses from beside it."""

    def __init__(self, path: Path, texts: Mapping[str, str] | None = None) -> None:
        """`texts`, as a report's sources have them, take the place of the files."""
        self.path, self._texts = path, texts or {}
        self._links = {path.name: path} if path.is_symlink() else {}
        try:
            self.source = self._texts[""] if self._texts else _read(path)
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
        """It keeps its byte-order mark, and the ending of its first line for every line."""
        saved = self.path.read_bytes()
        ending = next(iter(re.findall(rb"\r\n?|\n", saved)), b"\n")
        mark = codecs.BOM_UTF8 if saved.startswith(codecs.BOM_UTF8) else b""
        write_file(self.path, mark + text.encode().replace(b"\n", ending))

    def _read_used(self, path: str) -> str:
        """A link's target uses the files beside it, unless the link has its own."""
        if path in self._texts:
            return self._texts[path]
        found = Path(path) if path.startswith(SHIPPED) else self.path.parent / path
        for name, link in reversed(self._links.items()):
            if not found.exists():
                found = link.resolve().parent / posixpath.relpath(
                    path, posixpath.dirname(name) or "."
                )
        if found.is_symlink():
            self._links[path] = found
        return _read(found)


def beside(spec: Path, ending: str) -> Path:
    """Where an output goes by default. For a shipped spec, that is the current folder."""
    stem = spec.name.replace(".py:", "-") if names_python(spec) else spec.stem
    return spec.with_name(stem.removeprefix(SHIPPED) + ending)


def names_python(spec: Path) -> bool:
    """Whether it is `FILE.py:NAME`, or a Python file whose `:NAME` has been forgotten."""
    return spec.name.partition(":")[0].endswith(".py")


def _read(path: Path) -> str:
    if str(path).startswith(SHIPPED):
        return shipped_spec(str(path))
    with path.open(encoding="utf-8-sig") as file:
        return file.read(limits.SOURCE_CHARACTERS + 1)


def write_package(files: Mapping[str, str], folder: Path) -> None:
    if folder.exists():
        _check_replaceable(folder.resolve())
    digests = {name: digest(text.encode()) for name, text in files.items()}
    manifest = json.dumps({"sha256": digests}, indent=1) + "\n"
    write_folder(
        folder, {name: text.encode() for name, text in {**files, MANIFEST: manifest}.items()}
    )


def check_picture(path: Path, signature: str) -> None:
    """Refuse to replace a picture that lacks the `signature` which modspec puts in its own."""
    if path.is_dir() or (path.is_file() and signature.encode() not in path.read_bytes()):
        raise UsageError(
            f"will not replace {path}, which modspec did not draw; name another with -o"
        )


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
