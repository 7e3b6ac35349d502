"""`transformers`, which is optional."""

import contextlib
from collections.abc import Iterator
from typing import Any

from modspec.diagnostics import UsageError


def transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise UsageError("this needs transformers: pip install 'transformers>=5'") from None
    return transformers


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """transformers and the hub's client have a different error for each way to fail."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as failure:
        raise UsageError(f"cannot load {what}: {failure}") from failure


def has_file(source: str, *names: str) -> bool:
    """Whether a folder, or a model on the hub, has any of these."""
    find = transformers().utils.cached_file
    return any(find(source, name, _raise_exceptions_for_missing_entries=False) for name in names)


def has_tokenizer(source: str) -> bool:
    return has_file(source, "tokenizer.json", "tokenizer_config.json", "vocab.json")


def load_tokenizer(source: str) -> Any:
    """From a name on the hub, a folder, or a `tokenizer.json`."""
    with reading(f"the tokenizer of {source}"):
        if source.endswith(".json"):
            return transformers().PreTrainedTokenizerFast(tokenizer_file=source)
        if not has_tokenizer(source):  # transformers would make up an empty one.
            raise UsageError(f"{source} has no tokenizer")
        return transformers().AutoTokenizer.from_pretrained(source)
