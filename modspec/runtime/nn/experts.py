"""Mixtures of experts, in which an expert runs only on its own tokens.

`chosen` is [..., active]: each token's experts. Between `dispatch` and `combine`, a tensor has
that shape and then its channels, but its rows are sorted by expert.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .operators import NAMESPACE


def choose(logits: Tensor, active: int) -> Tensor:
    return logits.topk(active).indices


def dispatch(x: Tensor, chosen: Tensor) -> Tensor:
    tokens = _by_expert(chosen) // chosen.shape[-1]
    return x.reshape(-1, x.shape[-1]).index_select(0, tokens).view(*chosen.shape, x.shape[-1])


def combine(
    outputs: Tensor, logits: Tensor, chosen: Tensor, normalize: bool = True, balance: float = 0.0
) -> Tensor:
    """Each token's outputs, weighted by the softmax of its chosen logits, or else of all."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if balance and logits.requires_grad:
        logits = _Balance.apply(logits, chosen, balance)  # type: ignore[no-untyped-call]
    gates = (
        logits.gather(-1, chosen).softmax(-1)
        if normalize
        else logits.softmax(-1).gather(-1, chosen)
    )
    order, rows = _by_expert(chosen), outputs.flatten(0, -2)
    rows = rows * gates.flatten().index_select(0, order)[:, None].to(rows.dtype)
    totals = rows.new_zeros(chosen[..., 0].numel(), rows.shape[1])
    return totals.index_add_(0, order // chosen.shape[-1], rows).view(
        *chosen.shape[:-1], rows.shape[1]
    )


def _by_expert(chosen: Tensor) -> Tensor:
    return chosen.flatten().argsort(stable=True)


class _Balance(torch.autograd.Function):
    """Adds the gradient of Switch Transformer's load-balancing loss (arXiv 2101.03961).

    It is in units of the RMS of the logits' own gradient, so the user's loss needs no extra term,
    and may have any scale.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, chosen: Tensor, strength: float) -> Tensor:
        context.save_for_backward(logits, chosen)
        context.strength = strength
        return logits.view_as(logits)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (logits, chosen), (gradient,) = context.saved_tensors, gradients
        count, chosen = logits.shape[-1], chosen.flatten()
        loads = logits.new_zeros(count).index_add(0, chosen, logits.new_ones(len(chosen)))
        # For even probabilities, this is how far each expert is over its fair load, as a share.
        probabilities, loads = logits.softmax(-1), loads * (count / max(len(chosen), 1))
        overload = count * probabilities * (loads - (probabilities * loads).sum(-1, keepdim=True))
        rms = torch.linalg.vector_norm(gradient) / max(gradient.numel(), 1) ** 0.5
        return gradient + overload * (rms * context.strength), None, None


class ExpertLinear(nn.Module):
    """One `nn.Linear` for each of `count` experts, in stacked weights."""

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(count, outputs)) if bias else None

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        weight: Tensor = self.weight
        device = x.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            x, weight = (each.to(torch.get_autocast_dtype(device)) for each in (x, weight))
        y: Tensor = _products(x.flatten(0, -2), weight.mT, chosen)
        if self.bias is not None:
            y = y + self.bias.index_select(0, chosen.flatten().sort().values).to(y.dtype)
        return y.view(*x.shape[:-1], y.shape[-1])


def _groups(chosen: Tensor, count: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each expert's rows of these tensors. On a GPU, the host waits for the counts."""
    counts = torch.bincount(chosen.flatten(), minlength=count).tolist()
    return zip(*(tensor.split_with_sizes(counts) for tensor in tensors), strict=True)


@torch.library.custom_op(f"{NAMESPACE}::expert_products", mutates_args=())
def _products(rows: Tensor, matrices: Tensor, chosen: Tensor) -> Tensor:
    """Each row times its expert's matrix."""
    out = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, (own, result) in zip(
        matrices, _groups(chosen, len(matrices), rows, out), strict=True
    ):
        if len(own):
            torch.mm(own, matrix, out=result)
    return out


@torch.library.custom_op(f"{NAMESPACE}::expert_outer_products", mutates_args=())
def _outer_products(left: Tensor, right: Tensor, chosen: Tensor, count: int) -> Tensor:
    """For each expert, the sum of the outer products of its rows."""
    out = left.new_empty(count, left.shape[1], right.shape[1])
    for matrix, (a, b) in zip(out, _groups(chosen, count, left, right), strict=True):
        torch.mm(a.T, b, out=matrix)
    return out


@_products.register_fake
def _(rows: Tensor, matrices: Tensor, chosen: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@_outer_products.register_fake
def _(left: Tensor, right: Tensor, chosen: Tensor, count: int) -> Tensor:
    return left.new_empty(count, left.shape[1], right.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _products_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (rows, matrices, chosen), needed = context.saved_tensors, context.needs_input_grad
    by_rows = _products(gradient, matrices.mT, chosen) if needed[0] else None
    # In the layout of the weight, of which `matrices` is the transpose.
    by_matrices = _outer_products(gradient, rows, chosen, len(matrices)).mT if needed[1] else None
    return by_rows, by_matrices, None


def _outer_products_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    left, right, chosen = context.saved_tensors
    return _products(right, gradient.mT, chosen), _products(left, gradient, chosen), None, None


_products.register_autograd(_products_backward, setup_context=_save)
_outer_products.register_autograd(_outer_products_backward, setup_context=_save)
