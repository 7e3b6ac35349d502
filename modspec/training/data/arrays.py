"""Examples that are all in memory: a `.npz` file, or the user's own tensors."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modspec.analysis.report import Report
from modspec.diagnostics import UsageError
from modspec.training.data.batches import (
    Batch,
    Data,
    Interface,
    Request,
    extremes,
    fingerprint,
    shuffled,
    split,
)
from modspec.training.data.fit import Fit
from modspec.training.data.tensors import Batcher, check_alike, target_names

_HELD_OUT = "held_out_"


@dataclass(frozen=True)
class Arrays:
    """A `.npz` file of `inputs` and `targets`, and perhaps `held_out_inputs` and so on."""

    path: str | os.PathLike[str]

    def read(self, request: Request) -> Data:
        batcher, arrays = Batcher(request.model(), self.path), self._arrays()
        inputs = batcher.names(arrays)
        names = [*inputs, *(name for name in target_names(arrays) if name not in inputs)]
        held_out = None
        if any(_HELD_OUT + name in arrays for name in names):
            held_out = batcher(self._chosen(arrays, names, _HELD_OUT))
        examples = batcher(self._chosen(arrays, names, ""))
        return in_memory(examples, held_out, request, self.path, _unused(arrays, names))

    def for_judging(self, report: Report) -> tuple[Batch, list[str], list[str]]:
        """All the held-out examples, or else all the others, their arrays' names, and notes."""
        batcher, arrays = Batcher(Interface.of(report.model), self.path), self._arrays()
        prefix = _HELD_OUT * any(name.startswith(_HELD_OUT) for name in arrays)
        bare = {name.removeprefix(prefix): None for name in arrays}
        names = [*batcher.names(bare), *(target_names(bare) or ["targets"])]
        examples, fit = batcher(self._chosen(arrays, names, prefix)), Fit(report)
        fit.check_shapes(examples)
        fit.check_ranges(extremes(examples))
        return examples, [prefix + name for name in names], _unused(arrays, names)

    def _chosen(self, arrays: dict[str, Any], names: list[str], prefix: str) -> dict[str, Any]:
        if missing := [prefix + name for name in names if prefix + name not in arrays]:
            found = ", ".join(arrays)
            raise UsageError(f"{self.path} has no array called `{missing[0]}`; it has {found}")
        return {name: arrays[prefix + name] for name in names}

    def _arrays(self) -> dict[str, Any]:
        with Path(self.path).open("rb") as file:
            try:
                with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                    return dict(archive)
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as failure:
                raise UsageError(
                    f"{self.path} is not a .npz file of numbers ({failure}); "
                    "write one with numpy.savez(path, inputs=..., targets=...)"
                ) from None


def in_memory(
    examples: Batch,
    held_out: Batch | None,
    request: Request,
    origin: object,
    notes: Sequence[str] = (),
) -> Data:
    every = [examples, held_out] if held_out else [examples]
    if held_out:
        check_alike(examples, held_out, origin)
        training, chosen = shuffled(examples.size), shuffled(held_out.size)
    else:
        training, chosen = split(examples.size, origin)
    return Data(
        batches=lambda order: map(examples.select, order.among(training)),
        held_out=[(held_out or examples).select(chosen[: request.most_held_out])],
        fingerprint=fingerprint(tensor for batch in every for tensor in batch.tensors),
        extremes=extremes(*every),
        notes=notes,
    )


def _unused(arrays: dict[str, Any], names: list[str]) -> list[str]:
    unused = ", ".join(name for name in arrays if name.removeprefix(_HELD_OUT) not in names)
    expected = " and ".join(_HELD_OUT + name for name in names)
    return [f"not using {unused}; held-out arrays are called {expected}"] if unused else []
