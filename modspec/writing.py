"""Replaces a file or a folder all at once, so that no failure leaves a part of either."""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE, _RENAME_SWAP = -100, 2, 2


def write_file(path: Path, content: bytes) -> None:
    """A link is written through, and a file that is replaced keeps its permissions."""
    if path.exists() and not path.is_file():  # A device or a pipe cannot be replaced.
        path.write_bytes(content)
        return
    with replacing(path) as new:
        new.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_file(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write a file to, which then takes the place of `path`."""
    with staged(path) as (target, new):
        yield new
        with new.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    with staged(path) as (target, new):
        for name, content in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(content)
        if not target.exists():
            new.rename(target)
        elif not _exchange(new, target):
            old = target.rename(new.with_suffix(".old"))
            try:
                new.rename(target)
            finally:
                old.rename(new if target.exists() else target)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[tuple[Path, Path]]:
    """The real destination, and a free name beside it, which is cleared afterwards.

    A temporary folder would pass its private permissions on to the files, on Windows.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    new = target.with_name(f".modspec-{secrets.token_hex(6)}")
    try:
        yield target, new
    except OSError as failure:
        raise OSError(f"cannot write {path}: {failure.strerror or failure}") from failure
    finally:
        if new.is_dir():
            shutil.rmtree(new, ignore_errors=True)
        else:
            new.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can. Python has no call for it."""
    a, b = os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(ctypes.CDLL(None).renamex_np(a, b, _RENAME_SWAP) == 0)
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and swap(_AT_FDCWD, a, _AT_FDCWD, b, _RENAME_EXCHANGE) == 0
