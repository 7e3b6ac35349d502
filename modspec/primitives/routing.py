"""The steps of a mixture of experts (arXiv 1701.06538). A spec gets them through `Experts`."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import ClassVar

from modspec.primitives.base import (
    Bond,
    Constants,
    Count,
    Flag,
    Misfit,
    NonNegative,
    Operand,
    Primitive,
    Response,
    Typical,
)
from modspec.shapes import Kind, Routing, Shape, TensorType

CHOSEN = "chosen#experts"
BALANCE = Fraction(1, 10)


class _Routing(Bond):
    is_public = False
    kinds: ClassVar[tuple[Kind, ...]] = ("float",)

    @property
    def name(self) -> str:
        return "Experts"

    def checked_inputs(self, inputs: Shape) -> Shape:
        return tuple(x for x in inputs if x.kind != "index")

    def position_sources(self, inputs: Shape, output: TensorType) -> Sequence[int]:
        return (0,)

    def among_experts(self, count: int) -> Primitive:
        raise Misfit("cannot be in an expert", "put one `Experts` after the other")


class Choose(_Routing):
    """The numbers of the `active` largest logits."""

    is_trusted = True
    count: Count
    active: Count

    def output(self, inputs: Shape) -> TensorType:
        (logits,) = inputs
        if logits.channels != self.count or logits.has_heads:
            fix = f"end the router with `Linear({self.count})`, outside any `Heads`"
            raise Misfit(f"needs a logit for each of {self.count} experts", fix)
        return TensorType(kind="index", axes=(*logits.axes[:-1], self.active))

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(1.0, (0.0,))

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("no change sends a token to another expert, where the output would jump",)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"choose({arguments[0]}, {self.active})"


class Dispatch(_Routing):
    """A copy of each token for each of its experts."""

    count: Count

    def output(self, inputs: Shape) -> TensorType:
        x, chosen = inputs
        if x.axes[:-1] != chosen.axes[:-1]:
            raise Misfit("needs a choice for each token", "give the router the tokens' own axes")
        axes = (*chosen.axes, x.channels)
        return TensorType(kind="float", axes=axes, routing=Routing(CHOSEN, self.count))

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size, (1.0,))

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        return f"dispatch({', '.join(arguments)})"


class Combine(_Routing):
    """Each token's outputs, weighted by a softmax of the chosen logits, or of all of them."""

    arity = 2
    normalize: Flag
    balance: NonNegative

    def among_experts(self, count: int) -> Primitive:
        return self

    def output(self, inputs: Shape) -> TensorType:
        if not (y := inputs[0]).routing:
            raise Misfit("needs an output of the tokens", "let the expert use what it is fed")
        return TensorType(kind="float", axes=(*y.axes[:-2], y.channels))

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return self._constants(inputs[0].size, math.sqrt(inputs[1].type.channels))

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return self._constants(inputs[0].size, 1.0)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ("no expert's logit changes by far more than the others'",)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        y, logits = inputs[:2]
        active, count = int(y.type.axes[-2]), logits.type.channels
        # The largest of many logits is about √(2·ln count) times their RMS.
        lead = math.exp(min(logits.size * math.sqrt(2 * math.log(count)), 50))
        total = 1.0 if self.normalize else min(1.0, active * lead / count)
        gain = total / math.sqrt(active)
        by_logits = gain * y.size / 2 * (active > 1 or not self.normalize)
        return Response(gain * y.size, (gain, by_logits), y.negative)

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        options = "" if self.normalize else ", normalize=False"
        options += f", balance={self.balance!r} * self.training" if self.balance else ""
        return f"combine({', '.join(arguments)}{options})"

    @staticmethod
    def _constants(size: float, peak_over_rms: float) -> Constants:
        # As in attention, the softmax's first and second derivatives are at most 1 and 2.
        curvature = [[0, peak_over_rms], [peak_over_rms, size * (2 * peak_over_rms**2)]]
        return Constants(size, (1.0, size * peak_over_rms), curvature)
