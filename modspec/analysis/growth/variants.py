"""Finds the params that set a size or a count, and two values to compare each at."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from modspec import ir, limits
from modspec.analysis.check.verdict import check
from modspec.analysis.growth.movement import MOST_EXPONENT, Movements
from modspec.diagnostics import Sources, Span, SpecError, UsageError
from modspec.elaboration.model import elaborate
from modspec.syntax import tree

Values = Mapping[str, Fraction]

# A size grows sixteenfold, from a value large enough to be past what only small models show.
_SMALL_SIZE, _FAR_SMALL_SIZES, _FAR_SIZES = 128, (4, 64), (1, 16)
# Copies have to be unrolled, so a stack is compared at 16 and 64 of them, however many it has.
_FEW_COPIES, _FAR_COUNTS = 4, (4, 16)
# Multiples to fall back on, for a recursion that would nest too deep or a param that must divide.
_NEAR = ((1, 4), (1, 3), (1, 2), (Fraction(1, 2), 1), (Fraction(1, 3), 1))
# Small models have quirks of their own. This is just under the 2 that √n gives over a factor of 4.
_NEAR_TOLERANCE = 1.9
_TINY = 1e-300
_CHARACTERS_AS_COSTLY_AS_A_PART = 4
_FEW_PARTS = 20_000


class Comparison(NamedTuple):
    param: str
    values: tuple[Fraction, Fraction]
    small: Movements
    large: Movements
    sets_count: bool
    is_far: bool
    """Whether the param could be taken as far as was wanted."""

    @property
    def growth(self) -> float:
        return float(self.values[1] / self.values[0])

    def exponent(self, first: float, second: float) -> float:
        """The power of the param by which `first` has become `second`."""
        first, second = max(first, _TINY), max(second, _TINY)
        return (math.log(second) - math.log(first)) / math.log(self.growth)

    def drifts(self, first: float, second: float) -> bool:
        most = max(MOST_EXPONENT, 0 if self.is_far else self.exponent(1, _NEAR_TOLERANCE))
        return abs(self.exponent(first, second)) > most


class Variants:
    """One spec, at other values of its params."""

    def __init__(
        self, spec: tree.Spec, overrides: Mapping[str, str], model: ir.Model, characters: int
    ) -> None:
        self._spec, self._overrides, self._model = spec, overrides, model
        self._values = {n: v for n, v in model.params if isinstance(v, Fraction) and v >= 0}
        self._overhead = characters // _CHARACTERS_AS_COSTLY_AS_A_PART
        self._parts_left = limits.ESTIMATED_PARTS

    def comparisons(self) -> Iterator[Comparison]:
        """One for each param that sets a size or a count, with every other stack kept shallow."""
        neighbours = {name: other for name in self._values if (other := self._neighbour(name))}
        shallow = {
            name: value
            for name, other in neighbours.items()
            if (value := self._shallow(name, other))
        }
        held = {name: value for name, value in shallow.items() if value < self._values[name]}
        held = held if held and self._elaborated(held) else {}
        for name, other in neighbours.items():
            if name in shallow or _is_larger(*sorted((self._model, other), key=_value_of(name))):
                yield from self._compared(name, shallow.get(name), held)

    def _neighbour(self, name: str) -> ir.Model | None:
        value = self._values[name]
        nearby = (2 * value, 3 * value, value + 1, value / 2, value / 3, value - 1)
        models = (self._elaborated({name: other}) for other in nearby if other != value)
        return next(filter(None, models), None)

    def _shallow(self, name: str, other: ir.Model) -> Fraction | None:
        """If the param sets a count: the value at which that is about `_FEW_COPIES`."""
        here, there = _counts(self._model), _counts(other)
        value, change = self._values[name], _value_of(name)(other) - self._values[name]
        slopes = {stack: (there[stack] - here[stack]) / change for stack in here | there}
        if not any(slope > 0 for slope in slopes.values()):
            return None
        stack = max(slopes, key=slopes.__getitem__)
        return Fraction(max(1, round(value + (_FEW_COPIES - here[stack]) / slopes[stack])))

    def _compared(self, name: str, shallow: Fraction | None, held: Values) -> Iterator[Comparison]:
        value = self._values[name]
        multiples = _FAR_SMALL_SIZES if value < _SMALL_SIZE else _FAR_SIZES
        far = [(shallow or value) * times for times in (_FAR_COUNTS if shallow else multiples)]
        near = [(base * a, base * b) for base in (shallow, value) if base for a, b in _NEAR]
        for low, high in [far, *near, (value, value + 1), (value - 1, value)]:
            large = low > 0 and self._checked({**held, name: high})
            if large and (small := self._checked({**held, name: low})):
                yield Comparison(name, (low, high), small, large, bool(shallow), high == far[1])
                return

    def _elaborated(self, values: Values) -> ir.Model | None:
        if self._parts_left <= 0:
            return None
        self._parts_left -= self._overhead
        texts = {name: str(value) for name, value in values.items()}
        with contextlib.suppress(SpecError, UsageError):
            return elaborate(self._spec, {**self._overrides, **texts})[0]
        return None

    def _checked(self, values: Values) -> Movements | None:
        model = self._elaborated(values)
        # A count may be exponential in its param.
        most = max(_FEW_PARTS, 8 * self._model.body.unrolled_parts)
        if not model or model.body.unrolled_parts > most:
            return None
        self._parts_left -= model.body.unrolled_parts
        with contextlib.suppress(SpecError):
            return Movements(check(model, Sources("", {}), ()))
        return None


def _value_of(name: str) -> Callable[[ir.Model], Fraction]:
    return lambda model: Fraction(dict(model.params)[name])


def _is_larger(before: ir.Model, after: ir.Model) -> bool:
    """A number of heads, say, only cuts up the same weights in another way."""
    return after.weight_count > before.weight_count or after.inputs != before.inputs


def _counts(model: ir.Model) -> Counter[Span | str]:
    """How many copies each `Repeat` makes, and how many levels each recursion has."""
    counts = Counter[Span | str]()
    for node in model.body.walk():
        if isinstance(node, ir.Repeat):
            counts[node.span] = max(counts[node.span], sum(node.counts))
        elif isinstance(node, ir.Call) and node.recursion:
            counts[node.recursion] += 1
    return counts
