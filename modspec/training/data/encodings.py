"""How a run turns text, rows and pictures into tensors. It is saved, to be used again."""

from typing import Annotated, Literal, TypeVar

from pydantic import Field

from modspec.diagnostics import UsageError
from modspec.shapes import Frozen


class TextEncoding(Frozen):
    kind: Literal["text"] = "text"
    context: int
    alphabet: str | None = None
    tokenizer: str | None = None
    """A name on the hub, or a path. A token file may have neither this nor an alphabet."""


class Column(Frozen):
    """Numbers, which are standardised, or else categories."""

    name: str
    categories: tuple[str, ...] | None = None
    mean: float = 0.0
    deviation: float = 1.0

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


class TableEncoding(Frozen):
    kind: Literal["table"] = "table"
    features: tuple[Column, ...]
    targets: tuple[Column, ...]


class ImageEncoding(Frozen):
    kind: Literal["images"] = "images"
    classes: tuple[str, ...]
    height: int
    width: int
    mean: tuple[float, ...]
    """Of each channel, from 0 to 255."""
    deviation: tuple[float, ...]


Encoding = Annotated[TextEncoding | TableEncoding | ImageEncoding, Field(discriminator="kind")]
Kind = TypeVar("Kind", TextEncoding, TableEncoding, ImageEncoding)


def inherited(encoding: Encoding | None, kind: type[Kind]) -> Kind | None:
    if encoding is None or isinstance(encoding, kind):
        return encoding
    wanted = kind.model_fields["kind"].default
    raise UsageError(f"the start was trained on {encoding.kind}, and this data is {wanted}")
