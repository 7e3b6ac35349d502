"""Attention, and the rotation that tells it about positions."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from modspec.primitives.base import (
    Bond,
    Constants,
    Count,
    Decoding,
    Flag,
    Misfit,
    Natural,
    Operand,
    Positive,
    Probability,
    Response,
    Typical,
    require_mask,
    time_axes,
)
from modspec.shapes import Axis, Shape, TensorType

# What is left of unrelated values when a query shares its attention among four of them.
_AVERAGING = 1 / 2


class Rope(Bond):
    """Rotary positions: of the first `channels`, or all d, turns i and i + d/2 by position ·
    base^(-2i/d) radians. `ids` gives each position's number. A `factor` slows all of them. With a
    `context` too, it spares those that turn over `fast` times in that many positions, and blends
    down to those that turn `slow` times: as Llama 3 does, or with `yarn = true` as YaRN.
    `interleaved` pairs 2i with 2i + 1 instead, and `clockwise` turns the other way."""

    mixes_channels = True
    positions = "masked"
    kinds = ("float",)
    further_inputs = ("ids",)
    last_arguments = (
        "channels",
        "factor",
        "context",
        "slow",
        "fast",
        "yarn",
        "interleaved",
        "clockwise",
    )
    base: Positive = 10000.0
    channels: Count | None = Field(None, description="a whole number above 0")
    factor: Annotated[float, Field(ge=1, description="a number that is 1 or more")] = 1.0
    context: Count | None = Field(None, description="a whole number above 0")
    slow: Positive = 1.0
    fast: Positive | None = Field(None, description="a number above 0")
    yarn: Flag = False
    interleaved: Flag = False
    clockwise: Flag = False

    def checked_inputs(self, inputs: Shape) -> Shape:
        return inputs[:1] if [x.kind for x in inputs[1:]] == ["index"] else inputs

    def output(self, inputs: Shape) -> TensorType:
        x, *ids = inputs
        time = time_axes(x)[-1]
        if (turned := self.channels or x.channels) % 2:
            raise Misfit("turns channels in pairs", "feed it an even number of channels")
        if turned > x.channels:
            raise Misfit(f"cannot turn {turned} channels", f"make `channels` {x.channels} or less")
        if any(each.axes != (time,) for each in ids):
            wanted = TensorType(kind="index", axes=(time,))
            raise Misfit("needs an id for each position", f"declare the ids as `{wanted}`")
        if self._fast <= self.slow or (self.yarn and (not self.context or self.base == 1)):
            fix = "keep `fast` above `slow`, and give YaRN a `context` and a `base` other than 1"
            raise Misfit("cannot blend its frequencies", fix)
        return x

    def takes_documents(self, inputs: Shape) -> bool:
        return True

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        return "cached" if inputs[0].axes[-2] == axis else "local"

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return Constants(inputs[0].size * self._gain, (self._gain,))

    def typical(self, inputs: Sequence[Typical]) -> Response:
        return Response(inputs[0].size * self._gain, (self._gain,))

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        options = self.keywords("base", "channels", "interleaved", "clockwise")
        if self.keywords("factor"):
            blend = f", {self.context}, {self.slow}, {self._fast}" if self.context else ""
            options += f", stretch=Stretch({self.factor}{blend}{self.keywords('yarn')})"
        return f"rope({', '.join(arguments)}{options})"

    @property
    def _fast(self) -> float:
        return self.fast or (32 if self.yarn else 4)

    @property
    def _gain(self) -> float:
        return 1 + 0.1 * math.log(self.factor) if self.yarn else 1.0


class Attend(Bond):
    """Softmax attention on a tuple (q, k, v), with logits scale · q·k / d. k and v may have fewer
    heads than q, and another length. A query sees the keys that `mask` keeps and, if `window` is
    not 0, that are fewer than `window` of those away. A mask may be of keys, of pairs or of
    documents, and a tuple gives several. `bias` is added to the logits: `float[queries, keys, 1]`,
    or with a channel for each head. In training, `dropout` drops attention weights."""

    mixes_channels = True
    positions = "masked"
    masked_operand = 1
    arity = 3
    kinds = ("float",)
    takes_mask = True
    reads_the_past = True
    further_inputs = ("bias",)
    last_arguments = ("dropout",)
    attained = _AVERAGING
    causal: Flag = False
    scale: Positive = 1.0
    window: Natural = 0
    dropout: Probability = 0.0

    def checked_inputs(self, inputs: Shape) -> Shape:
        floats = super().checked_inputs(inputs)
        return floats[:3] if len(floats) == 4 else floats

    def operand_count(self, inputs: Shape) -> int:
        return sum(x.kind != "mask" for x in inputs)

    def takes_documents(self, inputs: Shape) -> bool:
        return inputs[0].time == inputs[1].time

    def output(self, inputs: Shape) -> TensorType:
        q, k, v, *further = inputs
        (*outer, time), (*key_outer, key_time) = time_axes(q), time_axes(k)
        if q.has_heads and k.has_heads and int(outer[-1]) % int(key_outer[-1]) == 0:
            key_outer[-1] = outer[-1]
        if (outer, q.has_heads) != (key_outer, k.has_heads):
            fix = "give all three the same `Heads`, or q a multiple of the others'"
            raise Misfit("cannot match the heads of q to those of k", fix)
        if q.channels != k.channels or v != k.with_channels(v.channels):
            raise Misfit(
                "needs q and k of one width, and a v that differs from k at most in its width",
                "make q and k equally wide in each head, and take k and v from the same sequence",
            )
        if (self.causal or self.window) and time != key_time:
            fix = "remove `causal` and `window` from attention across two sequences"
            raise Misfit("can compare positions only within one sequence", fix)
        keywords = list(map(_keyword, further))
        if len(set(keywords)) < len(keywords):
            raise Misfit("takes one mask of each kind", "join them before the model")
        for x, keyword in zip(further, keywords, strict=True):
            _check_further(x, keyword, q, key_time)
        return q.with_channels(v.channels)

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        if inputs[1].axes[-2] != axis:
            return "local"
        is_pairwise = any(_keyword(x) in ("pairs", "bias") for x in inputs[3:])
        return "cached" if self.causal and not is_pairwise else "acausal"

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        q, k, v = inputs[:3]
        keys = length if isinstance(k.axes[-2], str) else k.axes[-2]
        return q.positions(length) * keys * (k.channels + v.channels)

    def certified(self, inputs: Sequence[Operand]) -> Constants:
        return self._constants(inputs, is_certified=True)

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        return self._constants(inputs, is_certified=False)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        is_by_head = any(x.type.kind == "float" and x.type.channels > 1 for x in inputs[3:])
        shared = ("the heads share the size of attention's bias evenly",) * is_by_head
        return shared + ("attention's dropout is off, as it is in evaluation",) * bool(self.dropout)

    def _constants(self, inputs: Sequence[Operand], *, is_certified: bool) -> Constants:
        q, k, v = (x.size for x in inputs[:3])
        # A logit moves by by_q·|Δq| + by_k·|Δk|. The softmax's first and second derivatives are at
        # most 1 and 2, from the largest logit to the sum of the probabilities.
        by_q, by_k = self.scale * k, self.scale * q
        both = 2 * v * by_q * by_k + self.scale * v
        curvature = [
            [2 * v * by_q * by_q, both, by_q],
            [both, 2 * v * by_k * by_k, by_k],
            [by_q, by_k, 0],
        ]
        slopes = [v * by_q, v * by_k, 1.0]
        if len(inputs) > 3 and (bias := inputs[3].type).kind == "float":
            by_bias = math.sqrt(bias.channels) if is_certified else 1.0
            last = [2 * v * by_q * by_bias, 2 * v * by_k * by_bias, by_bias]
            curvature = [[*row, end] for row, end in zip(curvature, last, strict=True)]
            curvature.append([*last, 2 * v * by_bias * by_bias])
            slopes.append(v * by_bias)
        gain = 1 / (1 - self.dropout) if is_certified else 1.0
        if gain != 1:
            slopes = [gain * each for each in slopes]
            v, curvature = gain * v, [[gain * each for each in row] for row in curvature]
        return Constants(v, tuple(slopes), curvature)

    def typical(self, inputs: Sequence[Typical]) -> Response:
        q, k, v = inputs[:3]
        # Unrelated vectors have a mean product of 1/√d times their sizes.
        unrelated = 1 / math.sqrt(q.type.channels)
        logits = self.scale * q.size * k.size * unrelated
        size = _AVERAGING * v.size
        # Once the logits spread, only about one query in `logits` is still undecided.
        slope = self.scale * size / math.sqrt(1 + logits)
        by_q, by_k = slope * k.size, slope * q.size
        by_bias = [slope / self.scale for x in inputs[3:] if x.type.kind == "float"]
        gains = (unrelated * by_q, unrelated * by_k, _AVERAGING, *by_bias)
        return Response(size, gains, v.negative, (v.learned * by_q, v.learned * by_k, 0.0))

    def is_splittable(self, inputs: Shape) -> bool:
        return inputs[0].has_heads and self.operand_count(inputs) == 3

    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        q, k, _, *further = inputs
        named = [f"{_keyword(x)}={code}" for x, code in zip(further, arguments[3:], strict=False)]
        given = ", ".join([*arguments[:3], *named, *arguments[len(inputs) :]])
        options = self.keywords("causal", "window")
        if q.has_heads and (heads := q.axes[-3]) != (fewer := k.axes[-3]):
            assert isinstance(heads, int)
            assert isinstance(fewer, int)
            options += f", group={heads // fewer}"
        if self.dropout:
            options += f", dropout={self.dropout!r} * self.training"
        return f"attend({given}, scale={self.scale / q.channels}{options})"


def _keyword(x: TensorType) -> str:
    """What the runtime calls an input after q, k and v."""
    if x.kind != "mask":
        return "bias"
    return "pairs" if len(x.axes) == 2 else x.declared_kind


def _check_further(x: TensorType, keyword: str, q: TensorType, keys: Axis) -> None:
    queries = q.axes[-2]
    if keyword in ("pairs", "bias") and len(q.axes) > 2 + q.has_heads:
        raise Misfit("takes pairs only for one sequence", "feed it `float[?time, channels]`")
    if keyword == "bias":
        heads = q.axes[-3] if q.has_heads else 1
        if x.kind != "float" or x.axes not in ((queries, keys, 1), (queries, keys, heads)):
            wanted = TensorType(kind="float", axes=(queries, keys, heads))
            raise Misfit("needs a bias for each query and key", f"make the bias `{wanted}`")
    elif keyword == "pairs":
        if x.axes != (queries, keys):
            wanted = TensorType(kind="mask", axes=(queries, keys))
            raise Misfit("needs a mask of each query and key", f"declare the mask as `{wanted}`")
    elif x.is_packed and queries != keys:
        raise Misfit("keeps documents apart only within one sequence", "give it a mask of pairs")
    else:
        require_mask(x, keys)
