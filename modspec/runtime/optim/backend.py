"""Who does a step's heavy work: torch's own operations, or the optional Triton kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..linalg.newton_schulz import SymmetricProduct, full_product
from . import passes
from .batching import Batch
from .passes import Buffers, Settings


@dataclass(frozen=True)
class Backend:
    advance: Callable[[Batch, Buffers, Settings], Tensor]
    product: SymmetricProduct
    descend: Callable[[Batch, Buffers, Tensor, Settings], None]


def backend(*, triton: bool) -> Backend:
    if not triton:
        return Backend(passes.advance, full_product, passes.descend)
    try:
        from ..kernels import passes as pass_kernels
        from ..kernels import product as product_kernel
    except ModuleNotFoundError as missing:
        if missing.name != "triton":
            raise
        raise ModuleNotFoundError(
            "triton=True needs Triton 3.6 or later: `pip install triton`, or leave the option out",
            name="triton",
        ) from missing
    return Backend(pass_kernels.advance, product_kernel.symmetric_product, pass_kernels.descend)
