"""Recognises a bond that is written out by hand, by what the operations compute.

Each candidate's settings are read off the response to a chosen input. It must then give the same
result on random inputs of several sizes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from modspec.interop.torch_modules.context import Context
from modspec.interop.torch_modules.operations import CASTS, MOVEMENTS, Unmatched, name_of, shape_of
from modspec.interop.torch_modules.regions import as_function, sources_of
from modspec.interop.torch_modules.rules.normalization import along
from modspec.interop.torch_modules.tracing import Trace
from modspec.interop.torch_modules.views import View
from modspec.runtime.nn.rotary import rope

Function = Callable[[Tensor], Tensor]
_COPIES = MOVEMENTS | CASTS
_REDUCTIONS = frozenset(
    {"mean", "sum", "var", "var_mean", "std", "norm", "linalg_vector_norm", "linalg_norm"}
)
_TOLERANCE = 2e-5
# Up to where squares near the end of float32's range, so that a clamp anywhere shows.
_SIZES = (1, 0.1, 8, 0.01, 1e3, 1e7, 1e15)
_LEAST_EPS = 1e-30


class Bond(NamedTuple):
    name: str
    function: Function
    arguments: dict[str, Any]
    axis: int | None = None
    """Of the channels, if it mixes them."""
    time: int | None = None
    factor: float = 1.0
    tolerance: float = _TOLERANCE


class Idiom(NamedTuple):
    source: Node
    bond: Bond
    shape: tuple[int, ...]

    @property
    def operands(self) -> list[Node]:
        return [self.source]

    def view(self, context: Context) -> View:
        bond, view = self.bond, context.view(self.source)
        if bond.name == "Identity":
            pass
        elif bond.axis is None:
            view = context.pointwise(view, bond.name, **bond.arguments)
        elif bond.time is None:
            view = along(context, view, bond.axis, bond.name, **bond.arguments)
        else:
            view = context.rows(view).view
            times = view.coordinate(-2).movedim(bond.time, -1)
            if len(view.value.shape) < 3 or (times != torch.arange(times.shape[-1])).any():
                raise Unmatched("it turns channels by something other than their position in time")
            view = view.of(context.apply(bond.name, view.value, **bond.arguments))
        return context.scaled(view, bond.factor).moved(lambda x: x.reshape(self.shape))


def idiom_at(trace: Trace, node: Node) -> Idiom | None:
    result = node.meta.get("val")
    if not isinstance(result, Tensor) or not result.is_floating_point() or name_of(node) in _COPIES:
        return None
    if (
        name_of(node) in ("where", "masked_fill", "mul")
        and trace.masks.keys() & node.all_input_nodes
    ):
        return None  # It changes nothing here, but says where the mask goes.
    for source, nodes in sources_of(trace, node):
        given, names = source.meta["val"], [name_of(each) for each in nodes]
        is_alike = given.is_floating_point() and given.numel() == result.numel()
        if not is_alike or sum(name not in _COPIES for name in names) < 2:
            continue
        function, shape = as_function(trace, source, nodes), shape_of(source)
        for bond in _candidates(function, shape, names):
            if _agrees(function, bond, shape):
                return Idiom(source, bond, shape_of(node))
    return None


def _candidates(function: Function, shape: tuple[int, ...], names: Sequence[str]) -> Iterator[Bond]:
    if _REDUCTIONS.intersection(names):
        for axis in dict.fromkeys([len(shape) - 1, 1]):
            yield from _normalizations(function, shape, axis)
    elif {"cat", "stack", "view_as_real"}.intersection(names) and len(shape) > 2:
        yield from _rotations(function, shape)
    elif {"tanh", "erf", "sigmoid", "relu", "clamp", "clamp_min", "exp"}.intersection(names):
        yield Bond("SiLU", F.silu, {})
        yield Bond("GELU", F.gelu, {})
        yield Bond("GELU", lambda x: F.gelu(x, approximate="tanh"), {"tanh": True})
        yield Bond("SquaredReLU", lambda x: F.relu(x).square(), {})
        yield Bond("Mish", F.mish, {})
        if 0 < (cap := float(function(torch.full(shape, 1e12)).max())) < 1e11 and cap != 1:
            yield Bond("Softcap", lambda x: cap * (x / cap).tanh(), {"cap": _rounded(cap, 6)})


def _agrees(function: Function, bond: Bond, shape: tuple[int, ...]) -> bool:
    random = torch.Generator().manual_seed(0)
    for size in _SIZES:
        x = size * (torch.randn(shape, generator=random) + 0.3)
        expected = (bond.factor * bond.function(x)).double()
        # Where an eps is added to a deviation and not to a variance, small inputs differ a little.
        tolerance = bond.tolerance * max(1, 0.1 / size)
        if not (function(x) - expected).norm() <= tolerance * expected.norm():
            return False
    return True


def _normalizations(function: Function, shape: tuple[int, ...], axis: int) -> Iterator[Bond]:
    """A factor takes up the difference between a sum and a mean, or an unbiased variance."""
    if (count := shape[axis]) < 2:
        return
    pattern = torch.linspace(-1, 1, count)
    unit = (pattern / pattern.square().mean().sqrt()).view(-1, *[1] * (len(shape) - 1 - axis))

    def gain(size: float) -> float:
        return float(function(size * unit.expand(shape).clone()).square().mean().sqrt()) / size

    factor = gain(1e4) * 1e4
    if not 0 < factor < math.inf:
        return
    found = (factor / gain(1e-12)) ** 2
    eps = max(_rounded(found, 4), _LEAST_EPS) if found > 1e-20 else 1e-24
    for name, norm in (("RMSNorm", F.rms_norm), ("LayerNorm", F.layer_norm)):

        def normalised(x: Tensor, norm: Any = norm) -> Tensor:
            result: Tensor = norm(x.movedim(axis, -1), (count,), eps=eps)
            return result.movedim(-1, axis)

        nearest = 1.0 if math.isclose(factor, 1, rel_tol=2e-6) else factor
        yield Bond(name, normalised, {"eps": eps}, axis, factor=nearest)


def _rotations(function: Function, shape: tuple[int, ...]) -> Iterator[Bond]:
    """A turn of (1, 1) gives cos - sin and sin + cos, at whichever axis is time."""
    response = function(torch.ones(shape))
    varying = [n for n in range(1, len(shape) - 1) if (response != response.narrow(n, 0, 1)).any()]
    if not varying:  # A single position is not turned.
        yield Bond("Identity", torch.clone, {})
    if len(varying) != 1:
        return
    (time,) = varying
    by_time = response.movedim(time, 0).flatten(1, -2)[:, 0].double()
    moving = (by_time != by_time[0]).any(0).nonzero()
    turned, even = int(moving.max()) + 1, range(2, shape[-1] + 1, 2)
    counts = (n for n in dict.fromkeys([shape[-1], turned + turned % 2]) if n in even)
    for count, interleaved, digits in itertools.product(counts, (False, True), (2, 4)):
        row = by_time[1, :count]
        a, b = (row[::2], row[1::2]) if interleaved else row.chunk(2)
        angles = torch.atan2(b - a, b + a)
        second = abs(float(angles[1])) if len(angles) > 1 else 1e4 ** (-2 / count)
        if 0 < second < 1:
            settings: dict[str, Any] = {
                "base": _rounded(second ** (-count / 2), digits),
                "channels": None if count == shape[-1] else count,
                "interleaved": interleaved,
                "clockwise": bool(angles[0] < 0),
            }
            turn = functools.partial(_turned, time=time, settings=settings)
            # Far along, float32 itself knows an angle less well.
            yield Bond("Rope", turn, settings, -1, time, tolerance=_TOLERANCE + 1e-7 * shape[time])


def _turned(x: Tensor, time: int, settings: dict[str, Any]) -> Tensor:
    return rope(x.movedim(time, -2), **settings).movedim(-2, time)


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")
