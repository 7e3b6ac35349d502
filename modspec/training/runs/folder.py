"""The folder of a run: what was set up, and what has come of it."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import filelock
from pydantic import TypeAdapter, ValidationError

from modspec.diagnostics import UsageError
from modspec.shapes import Frozen
from modspec.training.data.encodings import Encoding, TextEncoding
from modspec.writing import write_json

Content = TypeVar("Content")


class Setup(Frozen):
    """All that decides a run's weights. Later releases must go on reading format 1."""

    format: Literal[1] = 1
    spec_path: str
    spec: dict[str, str]
    """Its text under "", and that of each file that it uses."""
    params: dict[str, str]
    data: str
    encoding: Encoding | None
    held_out_examples: int
    start: str | None
    loss: str | None
    steps: int
    batch_size: int
    seed: int
    settings: dict[str, Any]

    def differences(self, other: "Setup") -> list[str]:
        """A spec or a tokenizer may move: their content is what counts."""
        ours, theirs = (
            each.model_dump(exclude={"spec_path": True, "encoding": {"tokenizer"}})
            for each in (self, other)
        )
        for values in (ours, theirs):
            values |= values.pop("settings")
        return [key.replace("_", " ") for key in ours | theirs if ours.get(key) != theirs.get(key)]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights, self.log = path / "model.safetensors", path / "log.jsonl"
        self.checkpoints, self.tokenizer = path / "checkpoints", path / "tokenizer"
        self._setup, self._result = path / "run.json", path / "result.json"

    @property
    def is_run(self) -> bool:
        return self._setup.is_file()

    def result(self) -> dict[str, Any] | None:
        """It is written last, so a run that has one is finished."""
        return _read(self._result, TypeAdapter(dict[str, Any])) if self._result.exists() else None

    def finished_setup(self) -> Setup:
        if not self.is_run:
            raise UsageError(f"{self.path} holds no run of `modspec train`")
        if self.result() is None:
            raise UsageError(f"the run in {self.path} is unfinished; its command resumes it")
        return _read(self._setup, TypeAdapter(Setup))

    def encoding(self) -> Encoding | None:
        """With the run's own copy of any tokenizer."""
        encoding = self.finished_setup().encoding
        if isinstance(encoding, TextEncoding) and encoding.tokenizer:
            return encoding.model_copy(update={"tokenizer": str(self.tokenizer)})
        return encoding

    @contextlib.contextmanager
    def claimed(self, setup: Setup) -> Iterator[None]:
        """Refuse a folder that holds anything else, or that another process is training in."""
        if self.path.is_file():
            raise self._refusal("it is a file")
        if not self.is_run and any(self.path.glob("[!.]*")):
            raise self._refusal("it holds files that are not a run's")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise self._refusal("another process is training in it") from None
        with lock:
            has_progress = self._result.exists() or any(self.checkpoints.glob("*/.metadata"))
            if not has_progress:
                write_json(self._setup, setup.model_dump(mode="json"))
            elif changed := _read(self._setup, TypeAdapter(Setup)).differences(setup):
                raise self._refusal(f"its run differs from this one in: {', '.join(changed)}")
            for stray in self.path.glob(".modspec-*"):  # What a kill cut short.
                shutil.rmtree(stray) if stray.is_dir() else stray.unlink()
            yield

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self._result, result)
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"will not write to {self.path}: {reason}; choose another with -o")


def plain(settings: dict[str, Any]) -> dict[str, Any]:
    """As they come back from JSON. A rule of the user's counts by its class."""
    written: dict[str, Any] = json.loads(json.dumps(settings, default=lambda x: type(x).__name__))
    return written


def _read(path: Path, kind: TypeAdapter[Content]) -> Content:
    try:
        return kind.validate_json(path.read_bytes())
    except ValidationError:
        raise UsageError(f"{path} is damaged, or is not from this version of modspec") from None
