"""Reads data from a text file, a file of arrays, or the user's own function."""

import importlib
import inspect
import runpy
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modspec.diagnostics import UsageError
from modspec.experiments.data import Batch, Data, extremes, fingerprint

_TRAINING_ARRAYS = ("inputs", "targets")
_HELD_OUT_ARRAYS = ("held_out_inputs", "held_out_targets")


def from_text(path: Path, context: int, most_held_out: int) -> Data:
    """Predict each next character. The last tenth of the text is held out."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) < (needed := 10 * (context + 1)):
        raise UsageError(
            f"{path} has {len(text)} characters, and a context of {context} needs {needed} or more"
        )
    alphabet, codes = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    tokens = torch.from_numpy(codes).long()
    training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])

    def windows(tokens: Tensor, stride: int) -> Batch:
        rows = tokens.unfold(0, context + 1, stride)
        return Batch(rows[:, :-1], rows[:, 1:])

    return Data(
        draw=_sampler(windows(training, 1)),
        held_out=_shuffled(windows(held_out, context), most_held_out),
        extremes=extremes(Batch(tokens, tokens)),
        fingerprint=fingerprint(text),
        params={"vocab": len(alphabet)},
    )


def from_arrays(path: Path, most_held_out: int) -> Data:
    """Unless the file has held-out arrays, a fixed random tenth of the examples is held out."""
    arrays = _read_arrays(path)
    training = _examples(arrays, _TRAINING_ARRAYS, path)
    if arrays.keys() & _HELD_OUT_ARRAYS:
        held_out = _examples(arrays, _HELD_OUT_ARRAYS, path)
        _check_alike(training, held_out, str(path))
    elif (count := len(training.inputs)) < 10:
        raise UsageError(f"{path} has {count} examples, and needs 10 or more to hold out a tenth")
    else:
        mixed = _shuffled(training, count)
        held_out, training = (
            mixed.select(slice(count // 10)),
            mixed.select(slice(count // 10, None)),
        )
    return Data(
        draw=_sampler(training),
        held_out=_shuffled(held_out, most_held_out),
        extremes=extremes(training, held_out),
        fingerprint=fingerprint(*training, *held_out),
    )


def all_of_arrays(path: Path) -> tuple[Data, tuple[str, str]]:
    """For judging a trained model: the held-out arrays, or else the others, with their names."""
    arrays = _read_arrays(path)
    names = _HELD_OUT_ARRAYS if arrays.keys() & _HELD_OUT_ARRAYS else _TRAINING_ARRAYS
    examples = _examples(arrays, names, path)
    return Data(_sampler(examples), examples, extremes(examples), fingerprint(*examples)), names


def _examples(arrays: dict[str, Any], names: tuple[str, str], path: Path) -> Batch:
    if missing := [name for name in names if name not in arrays]:
        found = ", ".join(arrays) or "none"
        raise UsageError(f"{path} has no array called `{missing[0]}`; it has {found}")
    return _as_batch([arrays[name] for name in names], str(path))


def from_function(reference: str, most_held_out: int) -> Data:
    """`function(size, generator, held_out)` returns inputs and targets."""
    function, source = _import_function(reference)

    def call(size: int, generator: torch.Generator, held_out: bool) -> Batch:
        return _as_batch(function(size, generator, held_out), reference)

    def draw(size: int, generator: torch.Generator) -> Batch:
        batch = call(size, generator, False)
        _check_alike(batch, held_out, reference)
        return batch

    # Training takes the seeds from 0 up, so even a function that ignores `held_out` gives new data.
    held_out, again = (call(most_held_out, _generator(2**32 - 1), True) for _ in range(2))
    if fingerprint(*held_out) != fingerprint(*again):
        raise UsageError(
            f"{reference} gave different examples for the same seed, so runs could not be compared;"
            " take all of its randomness from the generator that it is passed"
        )
    sample = draw(most_held_out, _generator(0))
    return Data(
        draw=draw,
        held_out=held_out.select(slice(most_held_out)),
        extremes=extremes(sample, held_out),
        fingerprint=fingerprint(source, *sample, *held_out),
    )


def _read_arrays(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as failure:
            raise UsageError(
                f"{path} is not a .npz file of numbers ({failure}); "
                "write one with numpy.savez(path, inputs=..., targets=...)"
            ) from None
    unused = ", ".join(name for name in arrays if name not in _TRAINING_ARRAYS + _HELD_OUT_ARRAYS)
    if unused:
        names = " and ".join(_HELD_OUT_ARRAYS)
        print(f"{path}: not using {unused}; held-out arrays are called {names}", file=sys.stderr)
    return arrays


def _import_function(reference: str) -> tuple[Callable[..., object], str]:
    """The function, and the text of the file that holds it."""
    place, _, name = reference.rpartition(":")
    if not place or (place.startswith(".") and not place.endswith(".py")):
        raise UsageError(f"expected FILE.py:FUNCTION or MODULE:FUNCTION; got {reference!r}")
    is_file = place.endswith(".py")
    # As `python FILE.py` and `python -m MODULE` do, so that the user's own imports work.
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    except (ImportError, SyntaxError) as failure:
        raise UsageError(f"cannot import {place}: {failure}") from None
    if not callable(function := names.get(name)):
        raise UsageError(f"{place} has no function called `{name}`")
    try:
        inspect.signature(function).bind("size", "generator", "held_out")
    except TypeError:
        raise UsageError(f"{reference} must take (size, generator, held_out)") from None
    return function, Path(names["__file__"]).read_text(encoding="utf-8-sig")


def _as_batch(pair: object, origin: str) -> Batch:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"{origin} must return a pair: inputs and targets")
    inputs = _as_tensor(pair[0], f"the inputs of {origin}")
    targets = _as_tensor(pair[1], f"the targets of {origin}")
    if len(inputs) != len(targets):
        raise UsageError(f"{origin} has {len(inputs)} inputs but {len(targets)} targets")
    return Batch(inputs, targets)


def _as_tensor(values: object, name: str) -> Tensor:
    array = np.asarray(values.numpy(force=True) if isinstance(values, Tensor) else values)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} must be real numbers, not {array.dtype.name}")
    if not array.ndim or not array.size:
        raise UsageError(f"{name} have shape {list(array.shape)}, and so hold no examples")
    tensor = torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
    if not tensor.isfinite().all():
        example = int((~tensor.isfinite()).nonzero()[0, 0])
        raise UsageError(f"{name} hold NaN or infinity, first at index {example}")
    return tensor


def _check_alike(training: Batch, held_out: Batch, origin: str) -> None:
    for name, *tensors in zip(Batch._fields, training, held_out, strict=True):
        first, second = (f"{tensor.dtype} {list(tensor.shape[1:])}" for tensor in tensors)
        if first != second:
            raise UsageError(f"the {name} of {origin} are {first} in training, {second} held out")


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _sampler(examples: Batch) -> Callable[[int, torch.Generator], Batch]:
    count = len(examples.inputs)
    return lambda size, order: examples.select(torch.randint(count, (size,), generator=order))


def _shuffled(examples: Batch, most: int) -> Batch:
    return examples.select(torch.randperm(len(examples.inputs), generator=_generator(0))[:most])
