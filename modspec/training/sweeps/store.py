"""The folder of a sweep: what was set up, and a file for each finished run."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from modspec.diagnostics import UsageError
from modspec.files import digest
from modspec.shapes import Frozen
from modspec.training.data.batches import Data
from modspec.training.sizes import Trainable
from modspec.training.sweeps.trial import Outcome, Trial
from modspec.writing import write_json

Content = TypeVar("Content")


class Run(Frozen):
    params: dict[str, str]
    package: str
    """The fingerprint of the code."""
    trial: Trial
    outcome: Outcome


class Store:
    """Holds the runs of one setup only, and never removes any."""

    def __init__(self, folder: Path, setup: Mapping[str, Any], sizes: Sequence[Trainable]) -> None:
        self.folder = folder
        self._claim(setup)
        runs = [_read(path, TypeAdapter(Run)) for path in sorted(folder.glob("runs/*.json"))]
        self._runs = {_key(run.params, run.trial): run for run in runs}
        for size in sizes:
            if any(run.params == size.params and run.package != size.fingerprint for run in runs):
                code = "other generated code, other `Custom` functions or another module"
                raise self._refusal(f"its runs at {size.label} used {code}")

    def find(self, size: Trainable, trial: Trial) -> Run | None:
        return self._runs.get(_key(size.params, trial))

    def add(self, size: Trainable, trial: Trial, outcome: Outcome) -> None:
        key = _key(size.params, trial)
        run = Run(params=size.params, package=size.fingerprint, trial=trial, outcome=outcome)
        write_json(self.folder / f"runs/{key}.json", run.model_dump())
        self._runs[key] = run

    def _claim(self, setup: Mapping[str, Any]) -> None:
        path = self.folder / "setup.json"
        if path.exists():
            earlier = _read(path, TypeAdapter(dict[str, Any]))
            if earlier.keys() != setup.keys():
                raise self._refusal("its setup.json is not that of a sweep by this version")
            changed = [name.replace("_", " ") for name in setup if earlier[name] != setup[name]]
            if changed and any(self.folder.glob("runs/*.json")):
                raise self._refusal(f"its runs differ from these in: {', '.join(changed)}")
        elif self.folder.is_file():
            raise self._refusal("it is a file")
        elif any(self.folder.glob("[!.]*")):
            raise self._refusal("it holds files that are not a sweep's")
        write_json(path, setup)

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"will not write to {self.folder}: {reason}; choose another with -o")


def setup_of(size: Trainable, data: Data, settings: Mapping[str, float]) -> dict[str, Any]:
    """What all the runs in one folder have in common."""
    return {
        "spec": size.spec_fingerprint,
        "data": data.fingerprint,
        "context": getattr(data.encoding, "context", None),
        "held_out_examples": data.held_out_count,
        "start": size.start_fingerprint,
        "loss": size.objective.own and size.objective.own.identity,
        "settings": dict(settings),
    }


def _key(params: Mapping[str, str], trial: Trial) -> str:
    return digest(json.dumps([params, trial.model_dump()], sort_keys=True).encode())[:16]


def _read(path: Path, kind: TypeAdapter[Content]) -> Content:
    try:
        return kind.validate_json(path.read_bytes())
    except ValidationError:
        raise UsageError(
            f"{path} is damaged; remove it, or choose another folder with -o"
        ) from None
