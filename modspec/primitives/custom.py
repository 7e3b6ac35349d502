"""A bond of the user's own."""

import keyword
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, Field

from modspec.primitives.base import Bond, Constants, Count, Decoding, Misfit, NonNegative, Operand
from modspec.shapes import Shape, TensorType

ForEach = NonNegative | tuple[NonNegative, ...]
_FOR_EACH = "a number that is 0 or more, or one for each input"


def _import_path(path: str) -> str:
    is_dotted = re.fullmatch(r"[A-Za-z]\w*(\.[A-Za-z_]\w*)+", path, re.ASCII)
    if not is_dotted or any(map(keyword.iskeyword, path.split("."))):
        raise ValueError(path)
    return path


class Custom(Bond):
    """Calls the Python function at `path` on a tensor, or on a tuple's. You declare its Lipschitz
    constant, or one for each input; that it takes sizes R to at most Σ `gain`·R + `offset` (`gain`
    is `lipschitz` unless given); a bound on its second derivative if it has one; and its output's
    `channels` if they are not its first input's."""

    mixes_channels = True
    is_trusted = True
    arity = None
    least_arity = 1
    kinds = ("float", "image", "index", "mask")
    path: Annotated[
        str, AfterValidator(_import_path), Field(description='a path such as "package.function"')
    ]
    lipschitz: Annotated[ForEach, Field(description=_FOR_EACH)]
    gain: ForEach | None = Field(None, description=_FOR_EACH)
    offset: NonNegative = 0.0
    curvature: NonNegative | None = Field(None, description="a number that is 0 or more")
    channels: Count | None = Field(None, description="a whole number above 0")

    def output(self, inputs: Shape) -> TensorType:
        if inputs[0].kind not in ("float", "image"):
            raise Misfit(
                "takes a float or image tensor first", "put any integers or masks after it"
            )
        for declared in (self.lipschitz, self.gain):
            if isinstance(declared, tuple) and len(declared) != len(inputs):
                fix = f"give it one number, or {len(inputs)}"
                raise Misfit(f"has constants for {len(declared)} inputs", fix)
        return inputs[0].with_channels(self.channels or inputs[0].channels)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "acausal"

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        def each(declared: float | tuple[float, ...]) -> tuple[float, ...]:
            if isinstance(declared, tuple):
                return declared
            return tuple(declared * (x.type.kind in ("float", "image")) for x in inputs)

        gains = each(self.lipschitz if self.gain is None else self.gain)
        size = sum(gain and gain * x.size for gain, x in zip(gains, inputs, strict=True))
        curvature = None if self.curvature is None else [each(c) for c in each(self.curvature)]
        return Constants(size + self.offset, each(self.lipschitz), curvature)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return (f"the constants declared for `{self.path}` are right",)

    def imports(self) -> tuple[str, ...]:
        module, _, function = self.path.rpartition(".")
        return (f"from {module} import {function} as {self._alias}",)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"{self._alias}({', '.join(arguments)})"

    @property
    def _alias(self) -> str:
        """No name in a spec starts with `_`, and no two paths give the same alias."""
        return "_" + self.path.replace("_", "_0").replace(".", "_")
