"""A bond of the user's own."""

import keyword
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from modspec.primitives.base import Bond, Constants, Count, Decoding, NonNegative, Operand
from modspec.shapes import Shape, TensorType


def _import_path(path: str) -> str:
    is_dotted = re.fullmatch(r"[A-Za-z]\w*(\.[A-Za-z_]\w*)+", path, re.ASCII)
    if not is_dotted or any(map(keyword.iskeyword, path.split("."))):
        raise ValueError(path)
    return path


class Custom(Bond):
    """Calls the Python function at `path` on one tensor. You declare its Lipschitz constant, that
    it takes size R to at most `gain`·R + `offset` (`gain` is `lipschitz` unless given), a bound on
    its second derivative if it has one, and its output's `channels` if they change."""

    mixes_channels = True
    path: Annotated[
        str, AfterValidator(_import_path), Field(description='a path such as "package.function"')
    ]
    lipschitz: NonNegative
    gain: NonNegative | None = Field(None, description="a number that is 0 or more")
    offset: NonNegative = 0.0
    curvature: NonNegative | None = Field(None, description="a number that is 0 or more")
    channels: Count | None = Field(None, description="a whole number above 0")

    def output(self, inputs: Shape) -> TensorType:
        return inputs[0].with_channels(self.channels or inputs[0].channels)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    def true(self, inputs: Sequence[Operand]) -> Constants:
        gain = self.lipschitz if self.gain is None else self.gain
        curvature = None if self.curvature is None else [[self.curvature]]
        return Constants(
            (gain and gain * inputs[0].size) + self.offset, (self.lipschitz,), curvature
        )

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return (f"the constants declared for `{self.path}` are right",)

    def imports(self) -> tuple[str, ...]:
        module, _, function = self.path.rpartition(".")
        return (f"from {module} import {function} as {self._alias}",)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"{self._alias}({arguments[0]})"

    @property
    def _alias(self) -> str:
        """No name in a spec starts with `_`, and no two paths give the same alias."""
        return "_" + self.path.replace("_", "_0").replace(".", "_")
