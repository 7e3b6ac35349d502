"""What differs between devices. Choices rest on the hardware and the shape, never on a timing."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tuning:
    batch_elements: int
    """The most elements worked on at once, unless one weight is larger. It caps scratch memory."""
    large_weight: int = 2**19
    """From this many elements, a call for each weight costs less than a copy into a stack."""
    half: torch.dtype | None = None
    """The 16-bit type in which products are several times as fast as in float32, if any."""
    fast_cholesky: bool = False
    fused_reductions: bool = False
    """A norm of any order takes one quick pass."""
    cache_elements: int | None = None
    """Iterating on this many elements at a time keeps them in the processor's cache."""
    asynchronous: bool = False
    """The host runs ahead of the device, so a step must never read a tensor's value."""


def _multiplies_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


TUNINGS = {
    "cpu": Tuning(
        batch_elements=2**20 * 5 // 2,
        large_weight=2**16,
        half=torch.bfloat16 if _multiplies_bfloat16() else None,
        fast_cholesky=True,
        cache_elements=2**18,
    ),
    "cuda": Tuning(
        batch_elements=2**27, half=torch.float16, fused_reductions=True, asynchronous=True
    ),
}


def tuning_for(device: torch.device) -> Tuning:
    return TUNINGS.get(device.type, Tuning(batch_elements=2**24))


def keep_freed_memory() -> None:
    """Stop glibc from handing a step's temporaries back to the system, only to fault them in again.

    It keeps up to twice the largest block that it has seen freed, if that is under 32 MiB (see
    M_MMAP_THRESHOLD in mallopt(3)). This block is never touched, so it costs no memory.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def working_dtype(weight: Tensor) -> torch.dtype:
    """Half-precision weights keep their state, and work out their steps, in float32."""
    return torch.promote_types(weight.dtype, torch.float32)


def rounds_products(device: torch.device) -> bool:
    """Whether the user has let float32 products be rounded, in a way that cannot be undone here."""
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def in_float64(tensor: Tensor) -> Tensor:
    """A copy for exact work, on the CPU unless it is on CUDA: Apple's GPUs have no float64."""
    return tensor.to(tensor.device if tensor.is_cuda else "cpu").to(torch.float64, copy=True)


def capturing(device: torch.device) -> bool:
    """Whether work for `device` is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Send numbers without a wait. Not for a capture, whose replays would read reused memory."""
    on_cuda = device.type == "cuda"
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=on_cuda)
    return on_host.to(device, non_blocking=on_cuda)


@contextlib.contextmanager
def stated_precision(device: torch.device) -> Iterator[None]:
    """Stop autocast and `set_float32_matmul_precision` from turning products into bfloat16."""
    cpu_products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = cpu_products.fp32_precision
    if is_lowered := before in ("bf16", "tf32"):
        # Reading the flag gives the value that it inherits, which must not be pinned on it.
        cpu_products.fp32_precision = "none"
        before = "none" if cpu_products.fp32_precision == before else before
        cpu_products.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if is_lowered:
            cpu_products.fp32_precision = before
