"""`optim/passes.py` as Triton kernels: one launch and one trip through memory for a whole batch.

The state is stacked already. A kernel finds weights and gradients in a table of addresses.
"""

# Triton may be absent, and its language has no static types.
# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, untyped-decorator"

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..optim import passes
from ..optim.batching import Batch
from ..optim.rules import Rule, slow_momentum
from ..optim.rules.adam import Adam
from ..optim.rules.momentum import Momentum
from ..optim.step import Gradients, Step
from .addresses import AddressTable
from .product import reachable

_BLOCK = 1024
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_FUSED = (Momentum.local, slow_momentum.SlowMomentum.local, Adam.local, Rule.local)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_INFINITY = tl.constexpr(torch.inf)
_tables: WeakKeyDictionary[Batch, dict[str, AddressTable]] = WeakKeyDictionary()


@triton.jit
def _tensor(table, entry, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    start = tl.load(table + entry).to(tl.pointer_type(TYPE))
    if ALIGNED:  # Lets loads and stores be 16 bytes wide.
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def _entries(SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """This program's weight, its entries' places in that weight, and their places in a stack."""
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    member = tl.program_id(0) // BLOCKS
    offsets = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    return member, offsets, member.to(tl.int64) * SIZE + offsets


@triton.jit
def rows_kernel(
    table,
    sizes,
    stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    BLOCKS: tl.constexpr = (ROWS + HEIGHT - 1) // HEIGHT
    member = tl.program_id(0) // BLOCKS
    rows = tl.program_id(0) % BLOCKS * HEIGHT + tl.arange(0, HEIGHT)
    starts = _tensor(table, member, TYPE, ALIGNED) + rows[:, None] * COLUMNS
    largest = tl.full((HEIGHT, WIDTH), 0, tl.float32)
    for start in range(0, COLUMNS, WIDTH):
        columns = start + tl.arange(0, WIDTH)[None, :]
        inside = (rows[:, None] < ROWS) & (columns < COLUMNS)
        entries = tl.abs(tl.load(starts + columns, inside, 0.0).to(tl.float32))
        largest = tl.maximum(largest, tl.where(entries <= _LARGEST, entries, _INFINITY))
    tl.store(sizes + member * stride + rows, tl.max(largest, 1), rows < ROWS)


@triton.jit
def advance_kernel(
    table,
    directions,
    momenta,
    others,
    lives,
    shares,
    other_factors,
    ramps,
    adam_share,
    slow_factor,
    NESTEROV: tl.constexpr,
    SLOW: tl.constexpr,
    ADAM: tl.constexpr,
    GUARDED: tl.constexpr,
    SIZE: tl.constexpr,
    TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`others` is the slow momentum or Adam's RMS, of which a weight has one at most.

    `other_factors` are the slow momentum's shares, or for Adam the clips.
    """
    member, offsets, places = _entries(SIZE, BLOCK)
    live = offsets < SIZE
    if GUARDED:
        live = offsets < SIZE * tl.load(lives + member).to(tl.int32)

    gradient = tl.load(_tensor(table, member, TYPE, ALIGNED) + offsets, live, 0.0).to(tl.float32)
    share, other_factor = tl.load(shares + member), tl.load(other_factors + member)
    direction = tl.load(momenta + places, live, 0.0)
    direction += share * (gradient - direction)
    tl.store(momenta + places, direction, live)
    if NESTEROV:
        direction += share * (gradient - direction)
    if SLOW:
        slow = tl.load(others + places, live, 0.0)
        slow += other_factor * (gradient - slow)
        tl.store(others + places, slow, live)
        factor = slow_factor * tl.load(ramps + member)
        direction += factor / (1 + factor) * (slow - direction)
    if ADAM:
        old = tl.sqrt(1 - adam_share) * tl.load(others + places, live, 0.0)
        new = tl.sqrt(adam_share) * tl.abs(gradient * other_factor)
        # Their hypotenuse, without squares that could overflow.
        larger = tl.maximum(old, new)
        ratio = tl.minimum(old, new) / tl.where(larger > 0, larger, 1.0)
        rms = larger * tl.sqrt(1 + ratio * ratio)
        tl.store(others + places, rms, live)
        vanished = rms <= _TINY  # As in `scaling.divisor`.
        direction = tl.where(vanished, 0.0, direction / tl.where(vanished, 1.0, rms))
        direction = tl.minimum(tl.maximum(direction, -_LARGEST), _LARGEST)
    tl.store(directions + places, direction, offsets < SIZE)


@triton.jit
def descend_kernel(
    table,
    updates,
    errors,
    lengths,
    stride,
    rates,
    decay,
    COMPENSATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    member, offsets, places = _entries(SIZE, BLOCK)
    rate = tl.load(rates + member)
    live = offsets < SIZE * (rate > 0).to(tl.int32)

    weights = _tensor(table, member, TYPE, ALIGNED) + offsets
    weight = tl.load(weights, live, 0.0).to(tl.float32)
    update = tl.load(updates + places, live, 0.0).to(tl.float32)
    update *= tl.load(lengths + member * stride + offsets // COLUMNS, live, 0.0)
    update += decay * rate * weight
    if COMPENSATED:
        update -= tl.load(errors + places, live, 0.0)
    exact = weight - update
    rounded = exact.to(TYPE)
    tl.store(weights, rounded, live)
    if COMPENSATED:
        tl.store(errors + places, exact - rounded.to(tl.float32), live)


def measure_rows(batch: Batch, gradients: Gradients, sizes: Tensor) -> None:
    """As `passes.measure_rows`."""
    first = gradients.parts[0]
    found = _addresses(batch, "rows", gradients.parts) if _suits(sizes, first) else None
    if found is None:
        passes.measure_rows(batch, gradients, sizes)
        return
    rows = sizes[0].numel()
    columns = first.numel() // rows
    width = min(_BLOCK, triton.next_power_of_2(columns))
    height = min(4 * _BLOCK // width, triton.next_power_of_2(rows))
    with torch.cuda.device(first.get_device()):
        rows_kernel[len(sizes) * triton.cdiv(rows, height),](
            found.table,
            sizes,
            sizes.stride(0),
            ROWS=rows,
            COLUMNS=columns,
            TYPE=_TYPES[first.dtype],
            ALIGNED=found.is_aligned,
            HEIGHT=height,
            WIDTH=width,
        )


def advance(step: Step) -> Tensor:
    """As `passes.advance`, for the rules that come with modspec."""
    batch, settings, gradients = step.batch, step.settings, step.given.parts
    is_fused = all(type(rule).local in _FUSED for rule in batch.rules)
    found = _addresses(batch, "advance", gradients) if is_fused else None
    if found is None:
        return passes.advance(step)
    momenta, first = step.state["momentum_buffer"], gradients[0]
    slow, rms = step.state.get("slow_momentum_buffer"), step.state.get("gradient_rms")
    directions = torch.empty_like(momenta)
    with torch.cuda.device(first.get_device()):
        advance_kernel[len(gradients) * triton.cdiv(first.numel(), _BLOCK),](
            found.table,
            directions,
            momenta,
            next(each for each in (slow, rms, momenta) if each is not None),
            step.ramp if step.live is None else step.live,
            step.gradient_share(settings.momentum),
            step.gradient_share(slow_momentum.BETA) if rms is None else step.each(step.pace.clips),
            step.ramp,
            float(1 - settings.beta2),
            float(slow_momentum.slow_factor(settings)),
            NESTEROV=settings.nesterov,
            SLOW=slow is not None,
            ADAM=rms is not None,
            GUARDED=step.live is not None,
            SIZE=first.numel(),
            TYPE=_TYPES[first.dtype],
            ALIGNED=found.is_aligned,
            BLOCK=_BLOCK,
        )
    return directions


def descend(step: Step, updates: Tensor, lengths: Tensor, rates: Tensor) -> None:
    """As `passes.descend`."""
    weights = step.weights
    first, errors = weights[0], step.state.get(passes.ROUNDING_ERROR)
    found = _addresses(step.batch, "weights", weights) if _suits(lengths, first) else None
    if found is None:
        passes.descend(step, updates, lengths, rates)
        return
    with torch.cuda.device(first.get_device()):
        descend_kernel[len(weights) * triton.cdiv(first.numel(), _BLOCK),](
            found.table,
            updates.contiguous(),
            lengths if errors is None else errors,
            lengths,
            lengths.stride(0),
            step.each(rates),
            float(step.settings.weight_decay),
            COMPENSATED=errors is not None,
            COLUMNS=first.numel() // lengths[0].numel(),
            SIZE=first.numel(),
            TYPE=_TYPES[first.dtype],
            ALIGNED=found.is_aligned,
            BLOCK=_BLOCK,
        )
    # Autograd cannot see the kernel, and must still refuse a graph made with the old weights.
    torch.autograd.graph.increment_version(step.batch.parameters)


def _suits(rows: Tensor, weight: Tensor) -> bool:
    """Whether the kernels can index this stack of a number for each row."""
    return rows.device == weight.device and rows.dtype == torch.float32 and rows[0].is_contiguous()


class _Addresses(NamedTuple):
    table: Tensor
    is_aligned: bool


def _addresses(batch: Batch, purpose: str, tensors: list[Tensor]) -> _Addresses | None:
    """None if the kernels cannot take these tensors."""
    first = tensors[0]
    if not (
        reachable(first)
        and batch.dtype == torch.float32
        and 0 < first.numel() < 2**31 - 4 * _BLOCK
        and first.dtype in _TYPES
        and all(tensor.dtype == first.dtype and tensor.is_contiguous() for tensor in tensors)
    ):
        return None
    addresses = [tensor.data_ptr() for tensor in tensors]
    tables = _tables.setdefault(batch, {})
    table = tables.setdefault(purpose, AddressTable(batch.device)).holding(addresses)
    return None if table is None else _Addresses(table, not any(at % 16 for at in addresses))
