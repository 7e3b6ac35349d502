"""`passes.py` as Triton kernels: one launch and one trip through memory for a whole batch.

A kernel finds its tensors in a table of addresses, with one row for each kind of tensor.
"""

# Triton may be absent, and its language has no static types.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..optim import passes
from ..optim.batching import Batch
from ..optim.passes import Buffers, Settings
from .addresses import AddressTable
from .product import reachable

_BLOCK = 1024
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_tables: WeakKeyDictionary[Batch, dict[str, AddressTable]] = WeakKeyDictionary()


@triton.jit
def _tensor(table, entry, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    start = tl.load(table + entry).to(tl.pointer_type(TYPE))
    if ALIGNED:  # Lets loads and stores be 16 bytes wide.
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def advance_kernel(
    table,
    directions,
    proceed,
    count,
    momentum,
    momentum_rest,
    root_beta2,
    root_beta2_rest,
    NESTEROV: tl.constexpr,
    ADAM: tl.constexpr,
    GUARDED: tl.constexpr,
    SIZE: tl.constexpr,
    TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    member = tl.program_id(0) // BLOCKS
    offsets = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = offsets < SIZE
    if GUARDED:
        live = offsets < SIZE * tl.load(proceed).to(tl.int32)

    gradient = tl.load(_tensor(table, member, TYPE, ALIGNED) + offsets, live, 0.0).to(tl.float32)
    momenta = _tensor(table, count + member, tl.float32, ALIGNED) + offsets
    direction = momentum * tl.load(momenta, live, 0.0) + momentum_rest * gradient
    tl.store(momenta, direction, live)
    if NESTEROV:
        direction = momentum * direction + momentum_rest * gradient
    if ADAM:
        roots = _tensor(table, 2 * count + member, tl.float32, ALIGNED) + offsets
        old, new = root_beta2 * tl.load(roots, live, 0.0), root_beta2_rest * tl.abs(gradient)
        # Their hypotenuse, without squares that could overflow.
        larger = tl.maximum(old, new)
        ratio = tl.minimum(old, new) / tl.where(larger > 0, larger, 1.0)
        rms = larger * tl.sqrt(1 + ratio * ratio)
        tl.store(roots, rms, live)
        vanished = tl.minimum(rms, 1.0) * 1024 < _TINY  # As in `scaling.divisor`.
        direction = tl.where(vanished, 0.0, direction / tl.where(vanished, 1.0, rms))
        direction = tl.minimum(tl.maximum(direction, -_LARGEST), _LARGEST)
    tl.store(directions + member.to(tl.int64) * SIZE + offsets, direction, offsets < SIZE)


@triton.jit
def descend_kernel(
    table,
    updates,
    proceed,
    step_sizes,
    decay,
    GUARDED: tl.constexpr,
    SIZE: tl.constexpr,
    TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    member = tl.program_id(0) // BLOCKS
    offsets = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    live = offsets < SIZE
    if GUARDED:
        live = offsets < SIZE * tl.load(proceed).to(tl.int32)

    weights = _tensor(table, member, TYPE, ALIGNED) + offsets
    weight = tl.load(weights, live, 0.0).to(tl.float32)
    update = tl.load(updates + member.to(tl.int64) * SIZE + offsets, live, 0.0).to(tl.float32)
    weight -= tl.load(step_sizes + member) * (update + decay * weight)
    tl.store(weights, weight.to(TYPE), live)


def advance(batch: Batch, buffers: Buffers, settings: Settings) -> Tensor:
    """As `passes.advance`."""
    tensors = [*buffers.gradients, *buffers.momenta, *buffers.rms]
    found = _addresses(batch, "advance", tensors)
    if found is None or len({gradient.dtype for gradient in buffers.gradients}) > 1:
        return passes.advance(batch, buffers, settings)
    table, aligned = found
    first, count = buffers.gradients[0], len(buffers.gradients)
    directions = first.new_empty(count, *first.shape, dtype=batch.dtype)
    with torch.cuda.device(first.get_device()):
        advance_kernel[count * triton.cdiv(first.numel(), _BLOCK),](
            table,
            directions,
            table if settings.proceed is None else settings.proceed.to(batch.device),
            count,
            float(settings.momentum),
            float(1 - settings.momentum),
            float(settings.beta2**0.5),
            float((1 - settings.beta2) ** 0.5),
            NESTEROV=settings.nesterov,
            ADAM=bool(buffers.rms),
            GUARDED=settings.proceed is not None,
            SIZE=first.numel(),
            TYPE=_TYPES[first.dtype],
            ALIGNED=aligned,
            BLOCK=_BLOCK,
        )
    return directions


def descend(batch: Batch, buffers: Buffers, updates: Tensor, settings: Settings) -> None:
    """As `passes.descend`."""
    found = _addresses(batch, "descend", buffers.weights)
    if found is None:
        passes.descend(batch, buffers, updates, settings)
        return
    table, aligned = found
    first, count = buffers.weights[0], len(buffers.weights)
    with torch.cuda.device(first.get_device()):
        descend_kernel[count * triton.cdiv(first.numel(), _BLOCK),](
            table,
            updates.contiguous(),
            table if settings.proceed is None else settings.proceed.to(batch.device),
            (batch.step_sizes * settings.lr).float(),
            float(settings.weight_decay / batch.radius),
            GUARDED=settings.proceed is not None,
            SIZE=first.numel(),
            TYPE=_TYPES[first.dtype],
            ALIGNED=aligned,
            BLOCK=_BLOCK,
        )
    # Autograd cannot see the kernel, and must still refuse a graph made with the old weights.
    torch.autograd.graph.increment_version(batch.parameters)


def _addresses(batch: Batch, purpose: str, tensors: list[Tensor]) -> tuple[Tensor, bool] | None:
    """The table of `tensors` and whether all are aligned; None if the kernels cannot take them."""
    if not (
        reachable(tensors[0])
        and 0 < tensors[0].numel() < 2**31 - _BLOCK
        and all(tensor.dtype in _TYPES and tensor.is_contiguous() for tensor in tensors)
    ):
        return None
    addresses = [tensor.data_ptr() for tensor in tensors]
    tables = _tables.setdefault(batch, {})
    table = tables.setdefault(purpose, AddressTable(batch.device)).holding(addresses)
    return None if table is None else (table, not any(address % 16 for address in addresses))
