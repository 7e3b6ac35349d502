"""Who does a step's heavy work: torch's own operations, or the optional Triton kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..linalg.newton_schulz import SymmetricProduct, full_product
from ..linalg.working_norm import SafeNorms
from . import passes
from .batching import Batch
from .step import Gradients, Step


@dataclass(frozen=True)
class Backend:
    measure_rows: Callable[[Batch, Gradients, Tensor], None]
    advance: Callable[[Step], Tensor]
    product: SymmetricProduct
    descend: Callable[[Step, Tensor, Tensor, Tensor], None]
    norms: SafeNorms | None = None


def backend(*, triton: bool) -> Backend:
    if not triton:
        return Backend(passes.measure_rows, passes.advance, full_product, passes.descend)
    try:
        from ..kernels import norms, product
        from ..kernels import passes as fused
    except ModuleNotFoundError as missing:
        if missing.name != "triton":
            raise
        raise ModuleNotFoundError(
            "triton=True needs Triton 3.6 or later: `pip install triton`, or leave the option out",
            name="triton",
        ) from missing
    return Backend(
        fused.measure_rows,
        fused.advance,
        product.symmetric_product,
        fused.descend,
        norms.safe_norms,
    )
