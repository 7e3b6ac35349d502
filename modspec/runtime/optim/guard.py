"""Finds gradients that are not finite, and keeps count of the steps skipped for them."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import tuning_for
from ..distributed.layout import Layout


def all_finite(
    gradients: Sequence[Tensor], layouts: Iterable[Layout], device: torch.device
) -> Tensor:
    """Whether every rank's gradients are finite, as a tensor on `device`."""
    alike = defaultdict(list)
    for gradient in gradients:
        if gradient.numel():
            alike[gradient.device, gradient.dtype].append(gradient)
    finite = torch.ones((), dtype=torch.int32, device=device)
    for (place, _), tensors in alike.items():
        if tuning_for(place).asynchronous:
            extremes = list(torch._foreach_norm(tensors, torch.inf))
        else:  # On a CPU this is several times as fast as the norm.
            extremes = [end for tensor in tensors for end in torch.aminmax(tensor)]
        finite *= torch.stack(extremes).isfinite().all().to(device)
    groups = (group for layout in layouts for group in (layout.shards, layout.replicas) if group)
    for group in dict.fromkeys(groups):
        dist.all_reduce(finite, dist.ReduceOp.MIN, group)
    return finite.bool()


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

    def record(self, finite: Tensor) -> None:
        if self._on_device.device != finite.device:
            # Unlike a copy from the host's memory, a fill never waits.
            self._on_device = torch.full((), self.count, device=finite.device)
        if finite.is_cuda and not self._on_host.is_pinned():
            self._on_host = self._on_host.pin_memory()
        self._on_device += ~finite
        self._on_host.copy_(self._on_device, non_blocking=finite.is_cuda)
        if (arrived := int(self._on_host)) > self._reported:
            self._reported = arrived
            message = f"skipped a step whose gradients held NaN or infinity ({arrived} so far)"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
