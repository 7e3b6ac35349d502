"""Elementwise functions, sums, products and reductions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from modspec.interop.adoption import curves, uses
from modspec.interop.adoption.graph import Node
from modspec.interop.adoption.operations import (
    Operand,
    Operation,
    combined,
    rule,
    unknown,
)
from modspec.interop.adoption.rules.movement import nth, side_by_side, viewed
from modspec.interop.adoption.values import (
    Activation,
    Value,
    Weights,
    merged,
)
from modspec.primitives.joining import Multiply
from modspec.primitives.normalization import RMSNorm


def elementwise(op: Operation) -> Value:
    values = [x.value for x in op.operands]
    if all(isinstance(value, Weights) for value in values):
        # A temperature is often kept as its logarithm.
        slope = uses.rms(op.result) if op.name == "exp" else None
        return combined(op.operands).times(slope or 1.0)
    first = values[0]
    tensors = [x for x in (*op.args, *op.kwargs.values()) if isinstance(x, Operand)]
    if len(values) > 1 or any(x.value is None and x.number is None for x in tensors):
        return side_by_side(op) if all(x.is_hidden for x in op.operands) else unknown(op)
    assert isinstance(first, Activation)

    def on_grid(x: Any) -> Any:
        return x if not isinstance(x, Operand) else first.curve.clone() if x.value else x.number

    curve = op.function(*map(on_grid, op.args), **{k: on_grid(x) for k, x in op.kwargs.items()})
    return replace(first, curve=curve if isinstance(curve, Tensor) else curve[0])


@rule("glu")
def _glu(op: Operation) -> Value:
    x, axis = op.operand(0), op.argument(1, "dim", -1)
    if not isinstance(x.value, Activation):
        return x.value
    numbers = x.value.row_numbers
    halves = numbers and functools.cache(lambda: numbers().chunk(2, axis))
    a, b = (viewed(x.value, halves and functools.partial(nth, halves, n), True) for n in (0, 1))
    gate = replace(b, curve=b.curve.sigmoid())
    return multiply(op, Operand(op.result, a), Operand(op.result, gate))


@rule("add sub")
def _addition(op: Operation) -> Value:
    alpha = op.kwargs.get("alpha", 1) * (-1 if op.name == "sub" else 1)
    return add(op, op.operand(0), scaled(op.operand(1), alpha))


@rule("mul")
def _multiplication(op: Operation) -> Value:
    return multiply(op, op.operand(0), op.operand(1))


@rule("div")
def _division(op: Operation) -> Value:
    a, b = op.operand(0), op.operand(1)
    if isinstance(b.value, Activation) and b.is_hidden:
        return multiply(op, a, Operand(b.tensor, replace(b.value, curve=1 / b.value.curve)))
    if isinstance(b.value, Weights):
        return multiply(op, a, b)
    # A masked mean divides by a tensor of counts.
    divisor = uses.rms(b.tensor) if b.number is None and a.is_hidden else b.number
    return scaled(a, 1 / (divisor or 1.0)).value


@rule("addcmul")
def _added_product(op: Operation) -> Value:
    product = Operand(op.result, multiply(op, op.operand(1), op.operand(2)))
    return add(op, op.operand(0), scaled(product, op.kwargs.get("value", 1)))


@rule("_prelu_kernel")
def _prelu(op: Operation) -> Value:
    return multiply(op, op.operand(0), Operand(torch.ones(1), op.operand(1).value))


def scaled(x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    if isinstance(x.value, Activation):
        return Operand(x.tensor, replace(x.value, curve=x.value.curve * factor))
    if x.value:
        return Operand(x.tensor, x.value.times(factor))
    return x if x.number is None else Operand(x.number * factor)


def add(op: Operation, a: Operand, b: Operand) -> Value:
    a, b = sorted((a, b), key=_precedence)
    x, y = a.value, b.value
    if not isinstance(x, Activation):
        return combined((a, b)) if x else None
    if isinstance(y, Weights) and uses.is_vector(uses.largest_piece(y).parameter):
        use = uses.vector_use(uses.largest_piece(y), "bias", b.tensor)
        return _in_place_of(x, op.applied(op.node(a), y, use), a, op)
    if not b.has_weights and (y is None or b.tensor.numel() < op.result.numel()):  # A mask, say.
        x = _broadcast(x, a, op)
        return replace(x, curve=x.curve + b.number) if b.number else x
    if isinstance(y, Activation) and x.node is y.node:
        return replace(x, curve=x.curve + y.curve) if x.layout is y.layout else merged([x, y])
    return _in_place_of(x, op.joined("sum", (a, b)).node, a, op)


def multiply(op: Operation, a: Operand, b: Operand) -> Value:
    a, b = sorted((a, b), key=_precedence)
    x, y = a.value, b.value
    if b.number is not None:
        return scaled(a, b.number).value
    if not isinstance(x, Activation):
        return combined((a, b)) if x else None
    if isinstance(y, Weights):
        use = uses.vector_use(uses.largest_piece(y), "gain", b.tensor)
        return Activation(op.applied(op.node(a), y, use), sums_to_one=x.sums_to_one)
    if y is None or not b.is_hidden:  # Masks, dropout and rotations all keep the size.
        return _broadcast(x, a, op).moved()
    for numerator, divisor, given in ((x, y, a), (y, x, b)):
        if divisor.is_statistic and curves.is_divisor(divisor.curve):
            curve = curves.GRID * curves.normalized_size(numerator.curve, divisor.curve)
            node = op.joined(RMSNorm(), [given]).node
            return Activation(node, curve, sums_to_one=numerator.sums_to_one)
    sums_to_one = x.sums_to_one or y.sums_to_one
    if x.node is y.node and not (x.rows and y.rows and set(x.rows).isdisjoint(y.rows)):
        base = x if x.layout is y.layout else merged([x, y])
        is_statistic = x.is_statistic and y.is_statistic
        curve = x.curve * y.curve
        return replace(base, curve=curve, is_statistic=is_statistic, sums_to_one=sums_to_one)
    return replace(op.joined(Multiply(), (a, b)), sums_to_one=sums_to_one)


def _precedence(x: Operand) -> tuple[bool, bool, bool]:
    return not x.is_hidden, not isinstance(x.value, Activation), x.value is None


def _broadcast(value: Activation, x: Operand, op: Operation) -> Activation:
    return value if x.tensor.shape == op.result.shape else value.moved()


def _in_place_of(value: Activation, node: Node, x: Operand, op: Operation) -> Activation:
    """A fused layer's outputs can still be told apart after a bias or an adapter is added."""
    keeps_rows = node.is_divisible and not value.rows and x.tensor.shape == op.result.shape
    return Activation(node, row_numbers=value.row_numbers if keeps_rows else None)


@rule(
    "sum nansum mean var std var_mean std_mean linalg_vector_norm norm amax amin max min logsumexp"
)
def _reduction(op: Operation) -> Value | Sequence[Value]:
    x = op.operand(0)
    if not isinstance(x.value, Activation):
        return combined(op.operands)
    count, curve = x.tensor.numel() / max(op.result.numel(), 1), x.value.curve
    if op.name.endswith("sum") and not x.value.sums_to_one:
        curve = curve * count
    elif op.name.endswith("norm"):
        curve = curve.abs() * count ** (1 / (op.argument(1, "ord", 2) or math.inf))
    elif op.name.startswith(("var", "std")):
        curve = curve.square() if op.name.startswith("var") else curve.abs()
    mean = x.value.moved(is_statistic=True, sums_to_one=False)
    return [replace(mean, curve=curve), mean][: len(op.results)]
