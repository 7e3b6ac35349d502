"""Batch normalisation that leaves padding out, and shares its statistics among ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..devices import working_dtype
from ..distributed.collectives import all_reduce
from ..distributed.layout import Group


class BatchNorm(nn.BatchNorm1d):
    """For examples with any number of `axes`, of which the first or the last is the channels."""

    process_group: Group = None
    """The ranks that share statistics in training, if they are not all of them."""

    def __init__(
        self,
        channels: int,
        axes: int,
        channels_last: bool = False,
        eps: float = 1e-5,
        momentum: float = 0.1,
        sync: bool = True,
    ) -> None:
        super().__init__(channels, eps, momentum, affine=False)
        self.channel_axis, self.sync = -1 if channels_last else -axes, sync

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        # [examples, channels, positions]
        trailing = input.shape[input.dim() + self.channel_axis :]
        x = input.reshape(-1, self.num_features, trailing[1:].numel())
        is_shared = self.sync and dist.is_available() and dist.is_initialized()
        is_shared = is_shared and dist.get_world_size(self.process_group) > 1
        if not self.training or (mask is None and not is_shared):
            return super().forward(x).reshape(input.shape)
        real = torch.ones_like(x[:, :1], dtype=torch.bool) if mask is None else mask.bool()
        return self._by_hand(x, real.reshape(len(x), 1, -1), is_shared).reshape(input.shape)

    def _by_hand(self, x: Tensor, real: Tensor, is_shared: bool) -> Tensor:
        def total(values: Tensor) -> Tensor:
            own = values.where(real, 0).sum((0, 2), keepdim=True)
            return _SumOverRanks.apply(own, self.process_group) if is_shared else own  # type: ignore[no-untyped-call]

        wide = x.to(working_dtype(x))
        count = total(wide.new_ones(())).clamp(min=1)
        centred = wide.where(real, 0) - (mean := total(wide) / count)
        variance = total(centred.square()) / count
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            for running, found in ((self.running_mean, mean), (self.running_var, unbiased)):
                assert running is not None
                running.lerp_(found.flatten().to(running.dtype), self.momentum or 0)
            assert self.num_batches_tracked is not None
            self.num_batches_tracked += 1
        return (centred * (variance + self.eps).rsqrt()).to(x.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, group: Group) -> Tensor:
        context.group = group or dist.group.WORLD
        return all_reduce(own.clone(), context.group)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradients[0].clone(), context.group), None
