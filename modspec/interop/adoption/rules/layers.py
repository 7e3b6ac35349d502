"""Matrix products, convolutions, attention and normalisations."""

from dataclasses import replace

from modspec.interop.adoption import uses
from modspec.interop.adoption.functions import Contraction, Opaque, Probabilities
from modspec.interop.adoption.operations import Operand, Operation, combined, rule
from modspec.interop.adoption.rules.arithmetic import add, multiply, scaled
from modspec.interop.adoption.values import (
    Activation,
    Value,
    Weights,
    fresh,
)
from modspec.primitives.normalization import RMSNorm


@rule("mm bmm mv dot _grouped_mm _scaled_mm _sparse_mm addmm baddbmm addmv _addmm_activation")
def _matrix_product(op: Operation) -> Value:
    has_bias = "add" in op.name
    a, b = op.operand(has_bias), op.operand(has_bias + 1)
    bias = op.operand(0) if has_bias else op.operand(3, "bias")
    product = scaled(Operand(op.result, _matrices(op, a, b)), op.kwargs.get("alpha", 1))
    is_added = bias.value and op.kwargs.get("beta", 1) and op.name != "_scaled_mm"
    return add(op, product, bias) if is_added else product.value


def _matrices(op: Operation, a: Operand, b: Operand) -> Value:
    if isinstance(b.value, Weights):
        x, weights, axis = a, b.value, -1
        matrix = b.tensor if b.tensor.dim() > 1 else b.tensor[:, None]
    elif isinstance(a.value, Weights):
        x, weights, axis = b, a.value, -2 if b.tensor.dim() > 1 else -1
        matrix = a.tensor.mT if a.tensor.dim() > 1 else a.tensor[:, None]
    elif a.is_hidden and b.is_hidden:
        is_average = any(isinstance(x.value, Activation) and x.value.sums_to_one for x in (a, b))
        return op.joined(Contraction(terms=1 if is_average else a.tensor.shape[-1]), (a, b))
    else:  # A fixed matrix, such as a graph's adjacency or a quantised weight.
        hidden = [x for x in (a, b) if x.is_hidden]
        return op.joined(Opaque(), hidden) if hidden else None

    piece = uses.largest_piece(weights)
    use = uses.matrix_use(piece, matrix)
    if x.value is None and x.tensor.dim() == 1:  # As `spectral_norm` estimates a norm.
        return weights
    if isinstance(x.value, Weights) and "add" not in op.name:
        stored = sum(each.parameter.numel() for each in x.value.pieces)
        if x.tensor.numel() <= stored:  # Not yet repeated for each example, so still a weight.
            others = [each for each in weights.pieces if each is not piece]
            product = Weights((*others, piece._replace(use=use)))
            return combined([x, Operand(None, product)])
    if piece.key in op.graph.tables:
        use = use._replace(size=uses.rms(x.tensor))
    return fresh(op.applied(op.node(x), weights, use, matrix.shape[-1]), op.result, axis)


@rule("convolution _convolution")
def _convolution(op: Operation) -> Value:
    x, kernel, bias = (op.operand(position) for position in range(3))
    width = op.result.shape[1]
    if isinstance(kernel.value, Weights):
        strides = op.args[3] if op.args[6] else None
        use = uses.kernel_use(uses.largest_piece(kernel.value), op.args[8], strides)
        value = fresh(op.applied(op.node(x), kernel.value, use, width), op.result, 1)
    else:
        value = op.joined(Opaque(), [each for each in (x, kernel) if each.value] or [x], width)
    return add(op, Operand(op.result, value), bias) if bias.value else value


@rule("_softmax _safe_softmax")
def _softmax(op: Operation) -> Value:
    x = op.operand(0)
    if not isinstance(x.value, Activation):
        return x.value
    return replace(op.joined(Probabilities(), [x]), sums_to_one=True)


def attention(op: Operation) -> Value:
    q, k, v = (op.operand(position) for position in range(3))
    width = q.tensor.shape[-1]
    logits = op.joined(Contraction(terms=width), (q, k))
    scale = op.kwargs.get("scale") or width**-0.5
    total: Value = replace(logits, curve=logits.curve * scale)
    for bias in op.operands:
        if bias.has_weights and all(bias is not x for x in (q, k, v)):
            total = add(op, Operand(op.result, total), bias)
    weights = op.joined(Probabilities(), [Operand(op.result, total)])
    return op.joined(Contraction(terms=1), (Operand(op.result, weights), v))


@rule("native_layer_norm native_group_norm _fused_rms_norm")
def normalization(op: Operation) -> Value:
    x = op.operand(0)
    if isinstance(x.value, Weights) and "batch_norm" in op.name:  # It standardises a kernel.
        return combined(op.operands)
    value: Value = op.joined(RMSNorm(), [x])
    first = 1 if isinstance(op.argument(1), Operand | None) else 2
    gain, bias = op.operand(first, "weight"), op.operand(first + 1, "bias")
    if gain.value:
        value = multiply(op, Operand(op.result, value), gain)
    return add(op, Operand(op.result, value), bias) if bias.value else value
