"""How a parameter is applied: its role, and the norm that suits the way its axes are used."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from modspec.interop.adoption.graph import Use
from modspec.interop.adoption.values import Piece, Weights
from modspec.runtime.distributed.layout import whole
from modspec.runtime.norms import MaxAbs, Norm, RowRMS, Spectral, Transposed


def rms(tensor: Tensor) -> float | None:
    """None if it has no values to measure."""
    if tensor.is_meta or not tensor.numel():
        return None
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    length = float(whole(torch.linalg.vector_norm(tensor.detach(), dtype=dtype)))
    return length / math.sqrt(tensor.numel()) if math.isfinite(length) else None


def is_vector(parameter: Tensor) -> bool:
    return sum(length > 1 for length in parameter.shape) <= 1


def matrix_use(piece: Piece, operand: Tensor | None = None) -> Use:
    """`operand` is what was multiplied, as [..., inputs, outputs]. By default rows are outputs."""
    shape = tuple(piece.parameter.shape)
    if len(shape) < 2:
        fan_in = operand.shape[-2] if operand is not None else math.prod(shape)
        fan_out = max(math.prod(shape) // fan_in, 1)
        return Use(piece.key, "matrix", _vector_norm(shape), fan_in, fan_out, factor=piece.factor)
    inputs, outputs = (0, 0) if operand is None else operand.shape[-2:]
    is_stack = (inputs, outputs) in (shape[-2:], shape[:-3:-1])
    batch_axes = len(shape) - 2 if is_stack else 0
    fan_out, fan_in = shape[batch_axes], math.prod(shape[batch_axes + 1 :])
    is_transposed = False
    if operand is not None and (inputs != fan_in or operand.stride(-2) != 1):
        # Either the shape tells, or for a square matrix the stride does.
        is_regrouped = inputs != fan_in and inputs * outputs == fan_in * fan_out
        is_transposed = inputs == fan_out or is_regrouped
    norm: Norm = Spectral(batch_axes=batch_axes)
    first = piece.offset % (fan_in * fan_out)
    if is_transposed:
        norm = Transposed() if len(shape) == 2 else norm
        fan_in, fan_out = inputs, fan_in * fan_out // inputs
    first = first % fan_out if is_transposed else first // fan_in
    is_slice = inputs == fan_in and outputs < fan_out and first + outputs <= fan_out
    rows = tuple(range(first, first + outputs)) if is_slice else None
    return Use(piece.key, "matrix", norm, fan_in, fan_out, rows, piece.factor)


def kernel_use(piece: Piece, groups: int, strides: Sequence[int] | None) -> Use:
    """Only a transposed convolution gives `strides`."""
    shape = piece.parameter.shape
    if len(shape) < 3 or shape[0] % groups:
        return matrix_use(piece)
    norm: Norm = Spectral(slices=groups)
    fan_out, fan_in = shape[0] // groups, shape[1:].numel()
    if strides:
        sides = zip(shape[2:], list(strides) * len(shape), strict=False)
        overlap = math.prod(math.ceil(side / stride) for side, stride in sides)
        norm = Transposed(overlap=overlap) if groups == 1 else norm
        fan_out, fan_in = shape[1], fan_out * overlap
    return Use(piece.key, "matrix", norm, fan_in, fan_out, factor=piece.factor)


def vector_use(
    piece: Piece, kind: Literal["lookup", "vector", "gain", "bias"], applied: Tensor | None = None
) -> Use:
    """`applied` is the tensor that the parameter became, such as `1 + weight`."""
    shape = tuple(piece.parameter.shape)
    norm = MaxAbs() if kind == "gain" else _vector_norm(shape)
    size = None if applied is None else rms(applied)
    count, used = math.prod(shape), 0 if applied is None else applied.numel()
    is_slice = kind == "bias" and len(shape) == 1 and 0 < used < count
    rows = tuple(range(piece.offset, piece.offset + used)) if is_slice else None
    return Use(piece.key, kind, norm, 1, count, rows, piece.factor, size)


def in_series(weights: Weights, main: Use) -> list[Use]:
    """The uses of all that a computed weight is made of, given that of its largest parameter.

    So `weight_norm` is a matrix and then a gain, and `W + B @ A` is three matrices.
    """
    uses = [main]
    for piece in weights.pieces:
        if piece.key == main.key:
            continue
        if piece.use:
            uses.append(piece.use)
        elif main.kind == "matrix" and not is_vector(piece.parameter):
            uses.append(matrix_use(piece))
        else:
            uses.append(vector_use(piece, "gain" if main.kind in ("matrix", "gain") else "bias"))
    return uses


def largest_piece(weights: Weights) -> Piece:
    return max(weights.pieces, key=lambda piece: (piece.use is None, piece.parameter.numel()))


def _vector_norm(shape: Sequence[int]) -> Norm:
    return RowRMS() if len(shape) == 1 or (shape and shape[-1] > 1) else MaxAbs()
