"""Finds the steps that must be skipped, on every rank alike, and keeps count of them."""

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.collectives import all_reduce
from ..distributed.layout import Group
from .batching import Slot

_COPIES_AGREE = 1.02  # Kernels that are not deterministic differ by a rounding or two.


def agree(
    row_sizes: Tensor, present: Tensor, groups: Sequence["dist.ProcessGroup"], limit: float
) -> tuple[Tensor, Tensor]:
    """Return each row's size over all ranks, and whether the step may go on.

    It may if every gradient is under `limit`, and each weight has one on all ranks or on none.
    """
    if not groups:
        return row_sizes, row_sizes.amax() < limit
    # A collective's maximum may drop a NaN.
    message = torch.cat([row_sizes.nan_to_num(torch.inf, torch.inf), present, 1 - present])
    for group in groups:
        message = all_reduce(message, group, largest=True)
    row_sizes, somewhere, not_everywhere = message.split_with_sizes(
        [len(row_sizes), len(present), len(present)]
    )
    return row_sizes, (row_sizes.amax() < limit) & ~(somewhere * not_everywhere).any()


def check_copies(
    slots: Sequence[Slot], sizes: Tensor, groups: Sequence["dist.ProcessGroup"]
) -> None:
    """Tensor parallelism leaves other weights as plain copies, whose gradients must be equal."""
    layouts = dict.fromkeys(slot.layout for slot in slots)
    ranks = {each: _ranks(each.shards) | _ranks(each.replicas) for each in layouts}
    differs = torch.zeros_like(sizes)
    for group in groups:
        is_across = {each: len(_ranks(group) & ranks[each]) <= 1 for each in layouts}
        ends = all_reduce(torch.stack([sizes, -sizes]), group, largest=True)
        is_far = (ends[0] > -ends[1] * _COPIES_AGREE) & (ends[1] < 0) & ends[0].isfinite()
        differs += is_far * torch.tensor([is_across[s.layout] for s in slots], device=sizes.device)
    for group in groups:
        differs = all_reduce(differs, group, largest=True)
    if differs.any():
        raise RuntimeError(
            f"ranks that each hold a copy of `{slots[int(differs.argmax())].weight.key}` have "
            "different gradients for it; give the ranks of a tensor-parallel group the same data "
            "and seed, and split the model with its own `parallel_plan()`"
        )


def _ranks(group: Group) -> set[int]:
    return set(dist.get_process_group_ranks(group)) if group else set()


class SkipCounter:
    """Counts on the device, and warns once the count has reached the host of its own accord."""

    def __init__(self, count: int = 0) -> None:
        self._on_device = torch.tensor(count, device="cpu")
        self._on_host = self._on_device.clone()
        self._reported = count

    @property
    def count(self) -> int:
        """The exact count, for which the host waits."""
        return int(self._on_device)

    def reset(self, count: int) -> None:
        # In place, for the sake of a CUDA graph that has captured these tensors.
        self._on_device.fill_(count)
        self._reported = self.count
        self._on_host.fill_(count)

    def record(self, proceed: Tensor) -> None:
        if self._on_device.device != proceed.device:
            # Unlike a copy from the host's memory, a fill never waits.
            self._on_device = torch.full((), self.count, device=proceed.device)
        if proceed.is_cuda and not self._on_host.is_pinned():
            self._on_host = self._on_host.pin_memory()
        self._on_device += ~proceed
        self._on_host.copy_(self._on_device, non_blocking=proceed.is_cuda)
        if (arrived := int(self._on_host)) > self._reported:
            self._reported = arrived
            causes = "held NaN or infinity, or were None on only some ranks"
            message = f"skipped a step whose gradients {causes} ({arrived} so far)"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
