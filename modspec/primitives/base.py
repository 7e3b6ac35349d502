"""What a primitive defines: its signature, shape rule, constants, assumptions and code."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Field

from modspec import limits
from modspec.shapes import Frozen, Kind, Shape, TensorType

_MOST = limits.AXIS_LENGTH
Count = Annotated[int, Field(ge=1, le=_MOST, description=f"a whole number from 1 to {_MOST}")]
Natural = Annotated[int, Field(ge=0, le=_MOST, description=f"a whole number from 0 to {_MOST}")]
Positive = Annotated[float, Field(gt=0, description="a number above 0")]
NonNegative = Annotated[float, Field(ge=0, description="a number that is 0 or more")]
StartingNorm = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None, Field(description="a number from 0 to 1")
]
Flag = Annotated[bool, Field(description="`true` or `false`")]

Treatment = Literal["alone", "masked", "mixed"]
Decoding = Literal["local", "cached", "acausal"]
"""How a primitive treats an axis: each position alone, with a cache of the past, or otherwise."""


class Operand(NamedTuple):
    """What is known about one input."""

    type: TensorType
    size: float
    slices: int = 1
    """The size, and every bound on its changes, holds for each of so many runs of channels."""


Curvature = Sequence[Sequence[float]]


class Constants(NamedTuple):
    size: float
    """Of the output."""
    sensitivities: tuple[float, ...]
    """To each input. Masks, which come last, are left out."""
    curvature: Curvature | None = ()
    """The second derivative in each pair of inputs: empty if it is zero, None if unbounded."""
    slices: int = 1


class Typical(NamedTuple):
    """An estimate of one input as it usually is, rather than at its worst."""

    type: TensorType
    size: float
    negative: float = 0.5
    """The share of its mean square that is in entries below 0."""
    learned: float = 0.0
    """The share of its size that training has put there, and that so lines up with the loss."""


class Response(NamedTuple):
    """What a bond does to typical inputs."""

    size: float
    gains: tuple[float, ...]
    """The RMS of its slope in each input."""
    negative: float = 0.5
    aimed_gains: tuple[float, ...] | None = None
    """Any further slope that a step in the weight just before an input can aim for."""


class Misfit(Exception):
    """A primitive cannot take the shape that it is fed."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


class Primitive(Frozen):
    """The fields are the arguments of a call, and the docstring is its entry in the manual."""

    model_config = ConfigDict(strict=True)

    arity: ClassVar[int | None] = 1
    """How many tensors it takes; None for two or more."""
    kinds: ClassVar[tuple[Kind, ...]] = ("float", "image")
    takes_mask: ClassVar[bool] = False
    """Whether a mask may also come as the last of its inputs."""
    positions: ClassVar[Treatment] = "alone"
    """It treats each position alone; or mixes or counts them, with `mask = …` or without."""
    masked_operand: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return type(self).__name__

    @classmethod
    def signature(cls) -> str:
        arguments = [
            name if field.is_required() else f"{name} = {_literal(field.default)}"
            for name, field in cls.model_fields.items()
        ] + ["mask = …"] * (cls.positions == "masked")
        return f"{cls.__name__}({', '.join(arguments)})" if arguments else cls.__name__

    @classmethod
    def summary(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    @classmethod
    def habit(cls, argument: str, value: object) -> str | None:
        """The fix, if this wrong value of an argument is what another library would want."""
        return None

    def output(self, inputs: Shape) -> TensorType:
        """Raises `Misfit`. The number of inputs and their kinds have been checked."""
        return inputs[0]

    def decoding(self, inputs: Shape, axis: str) -> Decoding:
        """Asked only when some input has the dynamic axis `axis`."""
        return "local"

    def is_splittable(self, inputs: Shape) -> bool:
        """Whether it works on a slice of the heads, or else of the channels, as on the whole."""
        return False

    def multiply_adds(self, inputs: Shape, length: int) -> int:
        """In its matrix products, for one example whose dynamic axes have this `length`."""
        return 0

    def keywords(self, *names: str) -> str:
        """Those of these arguments that differ from their defaults, as Python keywords."""
        fields = type(self).model_fields
        given = ((name, getattr(self, name)) for name in names)
        return "".join(f", {name}={v!r}" for name, v in given if v != fields[name].default)


class Bond(Primitive):
    """A primitive without weights."""

    is_product: ClassVar[bool] = False
    """Whether `emit` gives a product, which needs its operands in brackets, and not a call."""
    mixes_channels: ClassVar[bool] = False
    """Whether its code would run on a slice of the channels, and give a wrong result."""
    attained: ClassVar[float] = 1.0
    """The share of its steepest slope that a step in the weight just before it usually meets."""

    @abstractmethod
    def true(self, inputs: Sequence[Operand]) -> Constants:
        """Bounds that hold for all inputs of at most these sizes.

        A size may be beyond a float's range, so use only `+`, `*` and `**` where it matters.
        """

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        """The constants that set the scales. They are true wherever `assumptions` hold."""
        return self.true(inputs)

    def assumptions(self, inputs: Sequence[Operand]) -> tuple[str, ...]:
        return ()

    def typical(self, inputs: Sequence[Typical]) -> Response:
        """For the growth estimate. The default suits a bond that only moves or averages entries."""
        nominal = self.nominal([Operand(x.type, x.size) for x in inputs])
        return Response(nominal.size, nominal.sensitivities, inputs[0].negative)

    @property
    def least_normalized(self) -> float:
        """If it brings its input to size 1, the size down to which it does. Otherwise 0."""
        return 0.0

    @abstractmethod
    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        """A Python call that uses each of the `arguments` once. Keywords follow the inputs."""

    def imports(self) -> tuple[str, ...]:
        """Statements that the call needs, beyond those for torch and the runtime."""
        return ()


class Norm(Frozen):
    """One of the runtime's norms, with its arguments. As text, it is the call that makes it."""

    kind: Literal["Spectral", "PerTap", "RowRMS", "MaxAbs"]
    slices: Count = 1
    """How many matrices the rows are cut into."""
    batch_axes: Natural = 0
    """How many leading axes stack separate matrices. Rows come next, and then columns."""

    def __str__(self) -> str:
        given = self.model_dump(exclude={"kind"}, exclude_defaults=True)
        return f"{self.kind}({', '.join(f'{name}={value}' for name, value in given.items())})"


ROW_RMS, MAX_ABS = Norm(kind="RowRMS"), Norm(kind="MaxAbs")


class AtomWeight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    norm: Norm
    role: Literal["multiplies", "adds", "replaces"] = "multiplies"
    """What it does to the value so far."""


class Atom(Primitive):
    """A primitive with weights, each of mass 1. Its constants follow from their roles."""

    usual_gain: ClassVar[float] = 1.0
    """The most that it multiplies any input's size by at norm 1, unless its rows are alike."""

    @abstractmethod
    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        """In the order in which they act."""

    @abstractmethod
    def emit(self, input: TensorType) -> str:
        """A Python expression that builds the layer."""

    def emit_call(self, input: TensorType, layer: str, arguments: Sequence[str]) -> str:
        return f"{layer}({', '.join(arguments)})"

    def output_slices(self, input: Operand) -> int:
        """The output's `Operand.slices`."""
        return 1

    def random_gain(self, input: TensorType) -> float:
        """What it multiplies the RMS of an unrelated input by, as it starts at norm 1."""
        return 1.0

    @property
    def given_start(self) -> float | None:
        return getattr(self, "init", None)


def bias_weight(channels: int) -> AtomWeight:
    return AtomWeight("bias", (channels,), ROW_RMS, role="adds")


def time_axes(x: TensorType) -> tuple[int | str, ...]:
    """The axes before the channels, the last of which is time."""
    if len(x.axes) < 2:
        raise Misfit(
            "needs a time axis before the channels", "declare the input as `float[?time, channels]`"
        )
    return x.axes[:-1]


def require_mask(mask: TensorType, time: int | str) -> None:
    if mask.axes != (time,):
        wanted = TensorType(kind="mask", axes=(time,))
        raise Misfit("needs a mask as long as what it covers", f"declare the mask as `{wanted}`")


def _literal(value: float | None) -> str:
    if value is None:
        return "…"
    return str(value).lower() if isinstance(value, bool) else f"{value:g}"
