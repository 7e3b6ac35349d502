"""Text, which is turned into a temporary file of tokens a piece at a time."""

import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modspec.diagnostics import UsageError
from modspec.interop.hugging_face.library import load_tokenizer
from modspec.training.data.batches import Data, Request
from modspec.training.data.encodings import TextEncoding
from modspec.training.data.tokens import TokenFile, from_token_files, text_encoding

_PIECE, _PIECES_AT_ONCE = 2**16, 16
# Tokenizers start a new token at a space that comes between two words.
_LAST_WORD_BREAK = re.compile(r"(?s).*\w(?= \w)")
_SUFFIXES = (".txt", ".md")


@dataclass(frozen=True)
class Text:
    """A UTF-8 file, or a folder of `.txt` and `.md` files. Predict each next character or token.

    The last tenth is held out.
    """

    path: str | os.PathLike[str]
    context: int | None = None
    tokenizer: str | None = None
    """A Hugging Face tokenizer's name, folder or file."""

    def read(self, request: Request) -> Data:
        encoding = text_encoding(request, self.context, self.tokenizer)
        if not encoding.tokenizer and not encoding.alphabet:
            seen = np.zeros(sys.maxunicode + 1, bool)
            for piece in self._pieces():
                seen[_code_points(piece)] = True
            alphabet = "".join(map(chr, np.flatnonzero(seen)))
            encoding = encoding.model_copy(update={"alphabet": alphabet})
        codec = Codec(encoding)
        dtype = np.min_scalar_type(codec.vocab)
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        try:
            for tokens in codec.encoded(self._pieces()):
                file.write(np.asarray(tokens, dtype).data)
        finally:
            stored = TokenFile(file, dtype)  # It closes the file.
        return from_token_files([stored], encoding, codec.vocab, request, self.path)

    def _pieces(self) -> Iterator[str]:
        paths = [path := Path(self.path)]
        if path.is_dir():
            paths = sorted(each for each in path.rglob("[!.]*") if each.suffix.lower() in _SUFFIXES)
            if not paths:
                raise UsageError(f"{path} has no {' or '.join(_SUFFIXES)} file")
        for each in paths:
            with each.open(encoding="utf-8-sig") as file:
                rest = ""
                try:
                    while text := file.read(_PIECE):
                        found = _LAST_WORD_BREAK.match(text)
                        cut = found.end() if found else len(text)
                        yield rest + text[:cut]
                        rest = text[cut:]
                except UnicodeDecodeError:
                    raise UsageError(f"{each} is not UTF-8 text; save it as UTF-8") from None
                yield rest


class Codec:
    """Between text and tokens."""

    def __init__(self, encoding: TextEncoding) -> None:
        self._alphabet = encoding.alphabet or ""
        self.tokenizer = load_tokenizer(encoding.tokenizer) if encoding.tokenizer else None
        self.vocab = len(self._alphabet if self.tokenizer is None else self.tokenizer)

    def encoded(self, pieces: Iterable[str]) -> Iterator[Any]:
        remaining = iter(pieces)
        if self.tokenizer is not None:
            while some := list(itertools.islice(remaining, _PIECES_AT_ONCE)):
                yield from self.tokenizer(some, add_special_tokens=False, verbose=False).input_ids
            return
        table = np.full(sys.maxunicode + 1, -1, np.int32)
        table[_code_points(self._alphabet)] = np.arange(self.vocab)
        for piece in remaining:
            tokens = table[_code_points(piece)]
            if tokens.min(initial=0) < 0:
                raise UsageError(f"the model was not trained with {piece[tokens.argmin()]!r}")
            yield tokens

    def decoded(self, tokens: list[int]) -> str:
        if self.tokenizer is None:
            return "".join(self._alphabet[token] for token in tokens)
        return str(self.tokenizer.decode(tokens))


def _code_points(text: str) -> Any:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
