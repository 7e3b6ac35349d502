"""How a model is run: its precision, compilation, recomputation and spread over ranks."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from modspec.diagnostics import UsageError
from modspec.training.ranks import ALONE, Ranks

_CHOICES = {"precision": ("float32", "bfloat16"), "parallel": ("ddp", "fsdp")}
_FEWEST_TO_SHARD = 2**27  # Weights. With their gradients and state, these take 2 GB.


@dataclass(frozen=True)
class Execution:
    """None of these changes what is trained, beyond rounding. So they may change on resuming."""

    device: torch.device
    precision: str | None = None
    """By default bfloat16 on a CUDA device that has it. The weights stay in float32."""
    compile: bool = False
    accumulate: int = 1
    """The pieces that each rank's part of a batch is run in."""
    recompute: bool = False
    """Whether to keep only each block's input, and compute its activations again for backward."""
    parallel: str | None = None
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise UsageError(f"{name} must be {' or '.join(choices)}; got {value!r}")
        if self.accumulate < 1:
            raise UsageError(f"accumulate must be 1 or more; got {self.accumulate}")

    def piece_size(self, batch_size: int) -> int:
        return math.ceil(batch_size / (self.ranks.count * self.accumulate))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._is_mixed:
            return torch.autocast(self.device.type, torch.bfloat16)
        return contextlib.nullcontext()

    @functools.cached_property
    def _is_mixed(self) -> bool:
        if self.precision or self.device.type != "cuda":
            return self.precision == "bfloat16"
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))

    def shards(self, model: nn.Module) -> bool:
        is_large = sum(weight.numel() for weight in model.parameters()) >= _FEWEST_TO_SHARD
        return self.ranks.count > 1 and (self.parallel == "fsdp" if self.parallel else is_large)

    def placed(self, model: nn.Module) -> nn.Module:
        """The model on its device, changed in place and perhaps wrapped."""
        blocks = list(_blocks(model))
        if self.recompute:
            for block in blocks:
                vars(block)["forward"] = functools.partial(
                    checkpoint, block.forward, use_reentrant=False
                )
        if self.shards(model):
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(self.device.type, (self.ranks.count,))
            for module in (*blocks, model):
                fully_shard(module, mesh=mesh)
            return model
        model.to(self.device)
        if self.ranks.count == 1:
            return model
        # A loss may leave an output out. This also keeps the buckets of the first step, and so
        # the order of each sum, which resuming exactly needs.
        return DistributedDataParallel(model, find_unused_parameters=True, broadcast_buffers=False)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The copies in the outermost repeats."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)
