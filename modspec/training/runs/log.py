"""A run's log: a line of JSON for each step, and the same for TensorBoard if that is installed."""

import importlib.util
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modspec.writing import write_file

Entry = dict[str, Any]


class Log:
    def __init__(self, path: Path, first: int) -> None:
        """Steps after `first` are dropped, since they will be taken again."""
        self._path = path
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        write_file(path, b"".join(line for line in lines[:first] if line.endswith(b"\n")))
        self._board: Any = None
        if importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(path.with_name("tensorboard")), purge_step=first + 1)

    def add(self, entries: Sequence[Entry]) -> None:
        """Only the last may have more than a loss and a rate."""
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)
        if self._board:
            last, losses = (
                entries[-1],
                [each["loss"] for each in entries if each["loss"] is not None],
            )
            scalars = {"lr": last["lr"], "loss/held out": last.get("held_out_loss")}
            scalars["loss/training"] = statistics.fmean(losses) if losses else None
            for key, norms in last.get("norms", {}).items():
                scalars |= {f"{kind} norm/{key}": value for kind, value in norms.items()}
            for name, value in scalars.items():
                if value is not None:
                    self._board.add_scalar(name, value, last["step"])

    def close(self) -> None:
        if self._board:
            self._board.close()


def logged(number: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(f"{number:.6g}") if math.isfinite(number) else None


def read_log(path: Path) -> list[Entry]:
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))
