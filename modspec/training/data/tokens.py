"""Files of tokens, which are read a window at a time, so that memory does not grow with them."""

import hashlib
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from modspec.diagnostics import UsageError
from modspec.interop.hugging_face.library import load_tokenizer
from modspec.training.data.batches import Batch, Data, Order, Request, fingerprint, seeded
from modspec.training.data.encodings import TextEncoding, inherited

DEFAULT_CONTEXT = 64
_CHUNK = 2**22
_TYPES = ("uint8", "uint16", "uint32", "int32", "int64")
# llm.c and modded-nanogpt start a file with 256 int32s, of which the first tells the type.
_HEADER_BYTES, _HEADER_TYPES = 1024, {20240520: "uint16", 20240801: "uint32"}
_MOST_TOKENS = 2**24


class TokenFile:
    def __init__(self, file: IO[bytes], dtype: Any, offset: int = 0) -> None:
        self._file, self._dtype, self._offset = file, np.dtype(dtype), offset
        weakref.finalize(self, file.close)
        self.count, self.spare_bytes = divmod(file.seek(0, 2) - offset, self._dtype.itemsize)

    def read(self, starts: Sequence[int], length: int) -> Any:
        """A mapping would keep every page that it has touched resident."""
        rows = np.empty((len(starts), length), self._dtype)
        for start, row in zip(starts, rows, strict=True):
            self._file.seek(self._offset + start * self._dtype.itemsize)
            if self._file.readinto(row) != row.nbytes:  # type: ignore[attr-defined]
                raise UsageError(f"{self._file.name} has been cut short while in use")
        return rows

    def windows(self, starts: Sequence[int], context: int) -> Batch:
        rows = torch.from_numpy(self.read(starts, context + 1).astype(np.int64))
        return Batch((rows[:, :-1],), (rows[:, 1:],))

    def survey(self) -> tuple[int, int, str]:
        """The least and the greatest token, and a digest of all."""
        hashed, ends = hashlib.sha256(), []
        for start in range(0, self.count, _CHUNK):
            chunk = self.read([start], min(_CHUNK, self.count - start))
            hashed.update(chunk)
            ends += [int(chunk.min()), int(chunk.max())]
        return min(ends), max(ends), hashed.hexdigest()


@dataclass(frozen=True)
class Tokens:
    """A `.bin` file as nanoGPT or llm.c writes it, or a `.npy` file. Predict each next token.

    A `val.bin` beside a `train.bin` is held out, and otherwise the last tenth.
    """

    path: str | os.PathLike[str]
    context: int | None = None
    tokenizer: str | None = None
    """It sets the vocabulary's size, and lets the run write text."""
    dtype: str = "uint16"
    """Of a `.bin` file without a header."""

    def read(self, request: Request) -> Data:
        path = Path(self.path)
        path = path / "train.bin" if path.is_dir() else path
        held_out = path.with_stem("val")
        files = [path, held_out] if path.stem == "train" and held_out.exists() else [path]
        encoding = text_encoding(request, self.context, self.tokenizer)
        vocab = len(load_tokenizer(encoding.tokenizer)) if encoding.tokenizer else 0
        return from_token_files(list(map(self._opened, files)), encoding, vocab, request, path)

    def _opened(self, path: Path) -> TokenFile:
        if self.dtype not in _TYPES:
            raise UsageError(f"the type of a token is one of {', '.join(_TYPES)}, not {self.dtype}")
        with path.open("rb") as file:
            head = file.read(4096)
        dtype: Any = _HEADER_TYPES.get(int.from_bytes(head[:4], "little"))
        offset = _HEADER_BYTES if dtype else 0
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            dtype, offset = _npy_layout(path)
        elif not dtype:
            _check_bare(path, head, dtype := self.dtype)
        tokens = TokenFile(path.open("rb", buffering=0), dtype, offset)
        if tokens.spare_bytes:
            raise UsageError(f"{path} is cut short, or does not hold tokens of type {dtype}")
        return tokens


def _npy_layout(path: Path) -> tuple[Any, int]:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as failure:
        raise UsageError(f"{path} is damaged, or not an array of numbers: {failure}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UsageError(f"{path} must hold integers in row order; it has {array.dtype.name}")
    return array.dtype, array.offset


def _check_bare(path: Path, head: bytes, dtype: str) -> None:
    """A file without a header reads as any type, and only one gives its tokens."""
    if dtype != "uint16" or len(head) < 64:
        return
    if "".join(head.decode(errors="surrogateescape")[:-3].split()).isprintable():
        raise UsageError(f"{path} is text, not tokens; give it with --text")
    halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2")
    if halves[1::2].max() < 4 <= halves[::2].max():
        raise UsageError(f"{path} seems to hold tokens wider than 16 bits; give its --token-type")


def text_encoding(request: Request, context: int | None, tokenizer: str | None) -> TextEncoding:
    """What is not given is as the run that training starts from had it."""
    if context is not None and context < 1:
        raise UsageError(f"the context must be 1 or more; got {context}")
    earlier = inherited(request.encoding, TextEncoding) or TextEncoding(context=DEFAULT_CONTEXT)
    if tokenizer and earlier.alphabet:
        raise UsageError("the start was trained on characters, so it cannot take a tokenizer")
    return TextEncoding(
        context=context or earlier.context,
        alphabet=earlier.alphabet,
        tokenizer=os.fspath(tokenizer) if tokenizer else earlier.tokenizer,
    )


def from_token_files(
    files: Sequence[TokenFile], encoding: TextEncoding, vocab: int, request: Request, origin: object
) -> Data:
    """The second file is held out, or else the last tenth of the first."""
    training, held_out, context = files[0], files[-1], encoding.context
    stop, start = (training.count, 0) if files[1:] else (training.count * 9 // 10,) * 2
    needed = (context + 1) * (1 if files[1:] else 10)
    if (count := min(training.count, held_out.count)) < needed:
        unit = "tokens" if encoding.alphabet is None else "characters"
        raise UsageError(
            f"{origin} has {count} {unit}, and a context of {context} needs {needed} or more"
        )
    lows, highs, digests = zip(*(file.survey() for file in files), strict=True)
    if min(lows) < 0 or max(highs) >= (vocab or _MOST_TOKENS):
        raise UsageError(
            f"the tokens of {origin} run from {min(lows)} to {max(highs)}, and "
            + (f"the tokenizer has {vocab}" if vocab else "so cannot be of that type")
        )

    def batches(order: Order) -> Iterator[Batch]:
        for generator in order.generators():
            starts = torch.randint(stop - context, (order.size,), generator=generator)
            yield training.windows(starts.tolist()[order.own], context)

    windows = range(start, held_out.count - context, context)
    windows = windows[:: max(1, len(windows) // (16 * request.most_held_out))]
    chosen = torch.randperm(len(windows), generator=seeded(0))[: request.most_held_out]
    ends = torch.tensor([min(lows), max(highs)])
    return Data(
        batches=batches,
        held_out=[held_out.windows([windows[i] for i in chosen.tolist()], context)],
        fingerprint=fingerprint([*digests, encoding.alphabet or ""]),
        extremes=Batch((ends,), (ends,)),
        params={"vocab": vocab or max(highs) + 1},
        encoding=encoding,
    )
