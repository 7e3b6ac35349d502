"""Searches for the inputs, weights and directions that make a quantity largest.

Derivatives are finite differences in float64 between points that are all allowed, so whatever
is found is truly reached, by any function at all. The ascent moves towards the dual of the
gradient (Frank-Wolfe), and so never leaves the allowed set.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modspec.analysis.circuit import Region, Signal
from modspec.verification.execution import Executor, Values, at_size, sizes

DERIVATIVES = {
    "size": (),
    "input": ("input",),
    "weights": ("weights",),
    "alpha": ("weights", "weights"),
    "beta": ("weights", "input"),
    "gamma": ("input", "input"),
}
"""What each quantity differentiates the output by."""

_STEP = 1e-4
_STARTING_SIZES = (1.0, 1e-3, 0.3)


@dataclass
class _Ball:
    """A tensor that the search may move, and the point of its ball furthest along a direction."""

    value: Tensor
    furthest: Callable[[Tensor], Tensor]

    @staticmethod
    def around(like: Tensor, furthest: Callable[[Tensor], Tensor], start: float = 1.0) -> "_Ball":
        return _Ball(start * furthest(torch.randn_like(like) ** 3), furthest)


Point = dict[Signal | str, _Ball]
"""By input signal and by weight key."""


class Adversary:
    def __init__(self, executor: Executor, example: Values, iterations: int, restarts: int) -> None:
        """`example` has a value for each signal, from which the search takes shapes and indices."""
        self._executor, self._example = executor, example
        self._iterations, self._restarts = iterations, restarts
        self._plan = {weight.key: weight for weight in executor.model.weight_plan}  # type: ignore[union-attr]
        self._limits = {w.key: w.bound or w.planned_at_most for w in executor.report.weights}

    def worst(self, quantity: str, region: Region, moving: Sequence[Signal]) -> float | None:
        """None if nothing can move. `moving` are the inputs that a derivative is taken in."""
        steps = self._executor.report.circuit.steps(region)
        keys = list(dict.fromkeys(weight.key for step in steps for weight in step.weights))
        moving = [signal for signal in moving if self._example[signal].is_floating_point()]
        if not all({"input": moving, "weights": keys}[by] for by in DERIVATIVES[quantity]):
            return None
        starts = itertools.islice(itertools.cycle(_STARTING_SIZES), self._restarts)
        return max(self._climb(quantity, region, moving, keys, start) for start in starts)

    def _climb(
        self, quantity: str, region: Region, moving: Sequence[Signal], keys: list[str], start: float
    ) -> float:
        room = 1 - 2 * _STEP  # Leaves space for the differences.
        floats = [signal for signal in region.inputs if self._example[signal].is_floating_point()]
        point: Point = {s: self._input(s, room * s.size, start) for s in floats}
        point |= {key: self._weight(key, room * (self._limits[key])) for key in keys}
        directions: list[Point] = []
        steps = []
        for by in DERIVATIVES[quantity]:
            if by == "input":
                directions.append({s: self._input(s, 1.0) for s in moving})
                steps.append(_STEP * min(s.size or 1 for s in moving))
            else:
                directions.append({key: self._weight(key, self._plan[key].scale) for key in keys})
                reaches = (self._plan[key].scale / (self._limits[key]) for key in keys)
                steps.append(_STEP / (max(reaches) or 1))

        balls = [ball for group in (point, *directions) for ball in group.values()]
        worst = 0.0
        for iteration in range(self._iterations):
            variables = [ball.value.requires_grad_() for ball in balls]
            found = self._measure(region, point, directions, steps)
            if not found.isfinite().all():
                return math.inf  # No claim holds where the function has no value.
            worst = max(worst, found.max().item())
            if not found.requires_grad:
                break
            gradients = torch.autograd.grad(found.norm(8), variables, materialize_grads=True)
            # Turn the directions fully at first, and the point, which they depend on, more slowly.
            for number, (ball, gradient) in enumerate(zip(balls, gradients, strict=True)):
                pace = 2 / (iteration / 2 + 3) * (start if number < len(floats) else 1)
                pace = 0.8 if number >= len(point) else pace
                nudged = gradient.nan_to_num(0, 0, 0) + 1e-200 * ball.value.detach()
                ball.value = ball.value.detach().lerp(ball.furthest(nudged), pace)
        return worst

    def _measure(
        self, region: Region, point: Point, directions: list[Point], steps: list[float]
    ) -> Tensor:
        difference = dict.fromkeys(region.outputs, torch.zeros(()))
        for signs in itertools.product((1, -1), repeat=len(directions)):
            moved = {name: ball.value for name, ball in point.items()}
            for sign, step, direction in zip(signs, steps, directions, strict=True):
                moved |= {
                    name: moved[name] + sign * step * d.value for name, d in direction.items()
                }
            inputs = {name: x for name, x in moved.items() if isinstance(name, Signal)}
            weights = {name: x for name, x in moved.items() if isinstance(name, str)}
            values = self._executor.run(region, self._example | inputs, weights)
            difference = {
                s: total + math.prod(signs) * values[s] for s, total in difference.items()
            }
        return sizes(difference, region.outputs) / math.prod(2 * step for step in steps)

    def _input(self, signal: Signal, size: float, start: float = 1.0) -> _Ball:
        def furthest(direction: Tensor) -> Tensor:
            peak = direction.abs().amax(signal.type.channel_axis, keepdim=True)
            return at_size(direction / peak.clamp(min=1e-300), signal, size)

        return _Ball.around(self._example[signal], furthest, start)

    def _weight(self, key: str, norm: float) -> _Ball:
        weight = self._plan[key]
        like = torch.empty(weight.shape, dtype=torch.float64)
        return _Ball.around(like, lambda g: weight.norm.dualize(g) * (weight.radius * norm))
