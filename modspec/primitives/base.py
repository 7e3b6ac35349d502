"""What a primitive defines: its signature, shape rule, constants, assumptions and code."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import ConfigDict, Field

from modspec import limits
from modspec.shapes import Frozen, Kind, Shape, TensorType

Count = Annotated[
    int,
    Field(
        ge=1, le=limits.AXIS_LENGTH, description=f"a whole number from 1 to {limits.AXIS_LENGTH}"
    ),
]
Positive = Annotated[float, Field(gt=0, description="a number above 0")]
Flag = Annotated[bool, Field(description="`true` or `false`")]


class Constants(NamedTuple):
    size: float
    """Of the output."""
    sensitivities: tuple[float, ...]
    """To each input."""


class Misfit(Exception):
    """A primitive cannot take the shape that it is fed."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


class Primitive(Frozen):
    """The fields are the arguments of a call, and the docstring is its entry in the manual."""

    model_config = ConfigDict(strict=True)

    arity: ClassVar[int] = 1
    kinds: ClassVar[tuple[Kind, ...]] = ("float", "image")

    @property
    def name(self) -> str:
        return type(self).__name__

    @classmethod
    def signature(cls) -> str:
        arguments = [
            name if field.is_required() else f"{name} = {_literal(field.default)}"
            for name, field in cls.model_fields.items()
        ]
        return f"{cls.__name__}({', '.join(arguments)})" if arguments else cls.__name__

    @classmethod
    def summary(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    def output(self, inputs: Shape) -> TensorType:
        """Raises `Misfit`. The number of inputs and their kinds have been checked."""
        return inputs[0]

    @abstractmethod
    def true(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        """Bounds that hold for all inputs of at most these sizes, with weights of norm 1."""

    def nominal(self, inputs: Shape, sizes: Sequence[float]) -> Constants:
        """The constants that set the scales. They are true wherever `assumptions` hold."""
        return self.true(inputs, sizes)

    def assumptions(self) -> tuple[str, ...]:
        return ()


class Bond(Primitive):
    """A primitive without weights."""

    @abstractmethod
    def emit(self, inputs: Shape, arguments: Sequence[str]) -> str:
        """A Python function call that uses each of the `arguments` once."""


class AtomWeight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    norm: str
    """A call of one of the runtime's `Norm` classes."""
    bilinear: bool = True
    """Whether it multiplies the input, whose size must then be at most 1."""


class Atom(Primitive):
    """A primitive with weights, each of mass 1."""

    @abstractmethod
    def weights(self, input: TensorType) -> tuple[AtomWeight, ...]: ...

    @abstractmethod
    def emit(self, input: TensorType) -> str:
        """A Python expression that builds the layer."""


def _literal(value: float) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value:g}"
