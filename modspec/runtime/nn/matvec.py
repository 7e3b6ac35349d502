"""Products of a matrix with one or two vectors on a CPU, which is most of what decoding does.

They are bound by the speed of memory, and `F.linear`'s kernels for them reach about half of it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CACHE_BYTES = 2**25  # A smaller model stays in the processor's cache, where nothing is gained.
_LEAST_ELEMENTS = 2**16


def speed_up_decoding(model: nn.Module) -> None:
    """Give a large model's layers a hook, so that they stay plain `nn.Linear`s."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if sum(layer.weight.nbytes for layer in layers) > _CACHE_BYTES:
        for layer in layers:
            layer.register_forward_pre_hook(_mark_few_vectors)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    return _matvec(x, weight, bias) if _suits(x, weight) else F.linear(x, weight, bias)


def _suits(x: Tensor, weight: object) -> bool:
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and type(x) is Tensor
        and type(weight) is nn.Parameter
        and x.is_cpu
        and x.dtype == weight.dtype
        and 0 < x.numel() <= 2 * weight.shape[1]
        and weight.is_contiguous()
        and weight.numel() >= _LEAST_ELEMENTS
        and not torch.is_autocast_enabled("cpu")
    )


def _matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns = weight.shape
    if x.dtype == torch.bfloat16 and x.numel() == columns and torch.backends.mkldnn.enabled:
        # torch's own kernel is then used, which does not repack the matrix for each call.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        try:
            return F.linear(x, weight, bias)
        finally:
            torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
    parts = 2 * torch.get_num_threads()
    parts = next((count for count in range(parts, 1, -1) if rows % count == 0), 0)
    if x.dtype != torch.float32 or not parts:
        return F.linear(x, weight, bias)
    # MKL's batched product streams the matrix, and gives each thread a part.
    vectors = x.reshape(-1, columns).T.expand(parts, -1, -1)
    y = torch.bmm(weight.view(parts, -1, columns), vectors).view(rows, -1).T
    y = y.contiguous().view(*x.shape[:-1], rows)
    return y if bias is None else y.add_(bias)


class _FewVectors(Tensor):
    """Marks the input of a layer. All that is computed from it is a plain tensor."""

    plain: Tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and isinstance(args[0], cls) and len(args) == 3:
            return _matvec(args[0].plain, args[1], args[2])
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]


def _mark_few_vectors(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    if not (inputs and _suits(inputs[0], layer.weight)):
        return None
    marked = inputs[0].as_subclass(_FewVectors)
    marked.plain = inputs[0]
    return marked
