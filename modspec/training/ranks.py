"""The processes that train one model together. Without torchrun there is one."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from modspec.diagnostics import UsageError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    control: Any = None
    """A group on the CPU, so that agreeing on something never waits for a GPU."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def summed(self, numbers: Sequence[float]) -> list[float]:
        if self.count == 1:
            return list(numbers)
        dist.all_reduce(total := torch.tensor(numbers, dtype=torch.float64), group=self.control)
        return total.tolist()

    def on_first(self, work: Callable[[], Result]) -> Result:
        """The first rank does the work, and all get its result or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except (UsageError, OSError) as failure:
                outcome[1] = failure
        dist.broadcast_object_list(outcome, group=self.control, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        result: Result = outcome[0]
        return result


ALONE = Ranks()


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Use the default process group, and make one if torchrun has started several processes."""
    is_joined = dist.is_available() and dist.is_initialized()
    if not is_joined and int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    if device.index is not None:
        torch.accelerator.set_device_index(device)
    if not is_joined:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    finally:
        if not is_joined:
            dist.destroy_process_group()
