"""What a primitive defines: its signature, shape rule, constants, assumptions and code."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import ConfigDict, Field

from modspec import limits
from modspec.formulas import formula_of
from modspec.shapes import Frozen, Kind, Shape, TensorType

_MOST = limits.AXIS_LENGTH
Count = Annotated[int, Field(ge=1, le=_MOST, description=f"a whole number from 1 to {_MOST}")]
Natural = Annotated[int, Field(ge=0, le=_MOST, description=f"a whole number from 0 to {_MOST}")]
Positive = Annotated[float, Field(gt=0, description="a number above 0")]
NonNegative = Annotated[float, Field(ge=0, description="a number that is 0 or more")]
StartingNorm = Annotated[
    Annotated[float, Field(ge=0, le=1)] | None, Field(description="a number from 0 to 1")
]
Probability = Annotated[float, Field(ge=0, lt=1, description="a number from 0 to just under 1")]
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

    is_public: ClassVar[bool] = True
    """Whether a spec can call it by its class's name."""
    arity: ClassVar[int | None] = 1
    """How many tensors it takes; None for `least_arity` or more."""
    least_arity: ClassVar[int] = 2
    kinds: ClassVar[tuple[Kind, ...]] = ("float", "image")
    takes_mask: ClassVar[bool] = False
    """Whether masks may also come as the last of its inputs."""
    further_inputs: ClassVar[tuple[str, ...]] = ()
    """Arguments that are parts. Their outputs join its inputs, before any masks."""
    positions: ClassVar[Treatment] = "alone"
    """It treats each position alone; or mixes or counts them, with `mask = …` or without."""
    masked_operand: ClassVar[int] = 0
    suits_experts: ClassVar[bool] = True
    """Whether it can take rows in any order, if it treats each position alone."""
    reads_the_past: ClassVar[bool] = False
    """Whether a model that has it, and can be decoded, gains from a cache."""
    last_arguments: ClassVar[tuple[str, ...]] = ()
    """The fields that come last in a call, after `mask` too."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @classmethod
    def parameters(cls) -> tuple[str, ...]:
        early = (name for name in cls.model_fields if name not in cls.last_arguments)
        mask = ["mask"] * (cls.positions == "masked")
        return (*early, *mask, *cls.further_inputs, *cls.last_arguments)

    @classmethod
    def signature(cls) -> str:
        def argument(name: str) -> str:
            field = cls.model_fields.get(name)
            is_required = field and field.is_required()
            return name if is_required else f"{name} = {_literal(field and field.default)}"

        arguments = ", ".join(map(argument, cls.parameters()))
        return f"{cls.__name__}({arguments})" if arguments else cls.__name__

    @classmethod
    def summary(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    @classmethod
    def fix_for_argument(cls, argument: str, value: object) -> str | None:
        """The fix, if this wrong value of an argument is what another library would want."""
        return None

    def checked_inputs(self, inputs: Shape) -> Shape:
        """Those that `arity` and `kinds` describe. `output` checks the rest."""
        while self.takes_mask and len(inputs) > 1 and inputs[-1].kind == "mask":
            inputs = inputs[:-1]
        return inputs

    def operand_count(self, inputs: Shape) -> int:
        """How many of the first inputs it computes with. Of the rest it reads ids or shapes."""
        return len(self.checked_inputs(inputs))

    def position_sources(self, inputs: Shape, output: TensorType) -> Sequence[int]:
        """The inputs whose positions the output has, so that their mask covers it too."""
        if self.positions == "mixed" or output.time != inputs[0].time:
            return ()
        return (0,) if self.masked_operand else range(len(inputs))

    def takes_documents(self, inputs: Shape) -> bool:
        """Whether it can keep apart the documents that are packed into a sequence."""
        return False

    def among_experts(self, count: int) -> "Primitive":
        """What it is inside `Experts`. Raises `Misfit`."""
        if not self.suits_experts or self.positions != "alone" or isinstance(self, Layer):
            raise Misfit("cannot be in an expert", "put it before `Experts`, or after")
        return self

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
        """As Python keywords, those of these arguments that have a name or are not the default."""
        fields = type(self).model_fields
        return "".join(
            f", {name}={value!r}"
            for name in names
            for value in [getattr(self, name)]
            if value != fields[name].default or (value is not None and formula_of(value).operands)
        )


class Layer(Primitive):
    """A primitive that is a submodule: an atom, or a bond with buffers."""

    @abstractmethod
    def build(self, input: TensorType) -> str:
        """A Python expression that builds it."""

    def emit_call(self, input: TensorType, layer: str, arguments: Sequence[str]) -> str:
        return f"{layer}({', '.join(arguments)})"

    def buffers(self, input: TensorType) -> dict[str, tuple[int, ...]]:
        """The shape of what it has in the `state_dict`, besides weights."""
        return {}


class Function(Primitive):
    """An operation without weights, as the planner sees it: a bond, or one in an adopted module."""

    is_trusted: ClassVar[bool] = False
    """Whether even its true constants rest on its `assumptions`."""
    attained: ClassVar[float] = 1.0
    """The share of its steepest slope that a step in the weight just before it usually meets."""

    @abstractmethod
    def certified(self, inputs: Sequence[Operand]) -> Constants:
        """Bounds that hold for all inputs of at most these sizes.

        A size may be beyond a float's range, so use only `+`, `*` and `**` where it matters.
        """

    def nominal(self, inputs: Sequence[Operand]) -> Constants:
        """The constants that set the scales. They are true wherever `assumptions` hold."""
        return self.certified(inputs)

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


class Bond(Function):
    """A primitive without weights."""

    operator: ClassVar[Literal["+", "*"] | None] = None
    """What `emit` joins its operands with, if it does not give a call."""
    mixes_channels: ClassVar[bool] = False
    """Whether its code would run on a slice of the channels, and give a wrong result."""

    @abstractmethod
    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        """A Python call that uses each of the `arguments` once. Keywords follow the inputs."""

    def imports(self) -> tuple[str, ...]:
        """Statements that the call needs, beyond those for torch and the runtime."""
        return ()


class Norm(Frozen):
    """One of the runtime's norms, with its arguments. As text, it is the call that makes it."""

    kind: Literal["Spectral", "PerTap", "Transposed", "RowRMS", "MaxAbs"]
    slices: Count = 1
    """How many matrices the rows are cut into."""
    batch_axes: Natural = 0
    """How many leading axes stack separate matrices. Rows come next, and then columns."""
    overlap: Count = 1
    """Of a transposed kernel: how many positions of the input each output is a sum over."""

    def __str__(self) -> str:
        given = self.model_dump(exclude={"kind"}, exclude_defaults=True)
        return f"{self.kind}({', '.join(f'{name}={value}' for name, value in given.items())})"


ROW_RMS, MAX_ABS = Norm(kind="RowRMS"), Norm(kind="MaxAbs")


class AtomWeight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    norm: Norm
    role: Literal["multiplies", "adds", "replaces", "recurs"] = "multiplies"
    """What it does to the value so far. One that recurs adds a multiple of the last state."""


class Atom(Layer):
    """A primitive with weights, each of mass 1. Its constants follow from their roles."""

    usual_gain: ClassVar[float] = 1.0
    """The most that it multiplies any input's size by at norm 1, unless its rows are alike."""
    is_recurrent: ClassVar[bool] = False
    """Whether its output is a state of size 1 or less, which has no bound on its sensitivity."""

    @abstractmethod
    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]:
        """In the order in which they act."""

    def output_slices(self, input: Operand) -> int:
        """The output's `Operand.slices`."""
        return 1

    def random_gain(self, input: TensorType) -> float:
        """What it multiplies the RMS of an unrelated input by, as it starts at norm 1."""
        return 1.0

    @property
    def given_start(self) -> float | None:
        return getattr(self, "init", None)


def bias_keyword(bias: bool) -> str:
    """For torch's layers, which have one unless told otherwise."""
    return "" if bias else ", bias=False"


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
