"""How a weight is spread over the ranks of torch.distributed."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Group: TypeAlias = "dist.ProcessGroup | None"


@dataclass(frozen=True)
class Layout:
    """Ranks in `shards` each hold a slice along `axis`; ranks in `replicas` hold the same one."""

    replicas: Group = None
    shards: Group = None
    axis: int = 0

    def __deepcopy__(self, _: object) -> "Layout":
        return self  # A process group cannot be copied.

    @property
    def shard_count(self) -> int:
        return self.shards.size() if self.shards else 1

    @property
    def replica_count(self) -> int:
        return self.replicas.size() if self.replicas else 1

    @property
    def rank_count(self) -> int:
        return self.shard_count * self.replica_count

    @property
    def replica(self) -> int:
        return self.replicas.rank() if self.replicas else 0

    @property
    def shard(self) -> int:
        return self.shards.rank() if self.shards else 0

    def shard_lengths(self, length: int) -> list[int]:
        """As `torch.chunk` cuts an axis: the last shards may be short or empty."""
        full = -(-length // self.shard_count)
        return [max(0, min(full, length - full * shard)) for shard in range(self.shard_count)]

    def own_part(self, tensor: Tensor, axis: int) -> Tensor:
        """This rank's slice of a whole tensor, which has the sharded axis at `axis`."""
        lengths = self.shard_lengths(tensor.shape[axis])
        return tensor.narrow(axis, sum(lengths[: self.shard]), lengths[self.shard])


def is_distributed(tensor: Tensor) -> "TypeGuard[DTensor]":
    # Importing DTensor takes most of a second, and whoever holds one has already done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


@torch.no_grad()
def placed_like(weight: Tensor, part: Tensor) -> Tensor:
    """The inverse of `local`, for a tensor that is spread as `weight` is."""
    if not is_distributed(weight):
        return part
    # `from_local` would move an offloaded part to the mesh's device.
    placed = torch.empty_like(weight, dtype=part.dtype)
    local(placed).set_(part)  # type: ignore[call-overload]
    return placed


def part_for(weight: Tensor, layout: Layout, tensor: Tensor) -> Tensor:
    """What lines up with this rank's part of `weight`, however `tensor` is spread or summed."""
    if (
        is_distributed(tensor)
        and is_distributed(weight)
        and tensor.device_mesh == weight.device_mesh
    ):
        if tensor.placements != weight.placements:
            tensor = tensor.redistribute(placements=weight.placements)
        return tensor.to_local()
    return layout.own_part(whole(tensor), layout.axis) if layout.shards else whole(tensor)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


@torch.no_grad()
def assign_whole_(weight: Tensor, value: Tensor) -> None:
    """Set a weight that may be sharded. The first rank's value wins."""
    if is_distributed(weight):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value.contiguous(), weight.device_mesh, weight.placements)
    weight.copy_(value)


def layout_of(key: str, weight: Tensor, replicas: Group) -> Layout:
    """The layout of a DTensor, or else that of a plain tensor which `replicas` all hold."""
    if not is_distributed(weight):
        return Layout(replicas if replicas and replicas.size() > 1 else None)
    from torch.distributed.tensor import Replicate, Shard

    replicas, shards, axis = None, None, 0
    for mesh_axis, placement in enumerate(weight.placements):
        group = weight.device_mesh.get_group(mesh_axis)
        if group.size() == 1:
            continue
        if type(placement) is Replicate and replicas is None:
            replicas = group
        elif type(placement) is Shard and shards is None:
            shards, axis = group, placement.dim
        else:
            raise ValueError(
                f"`{key}` is placed as {weight.placements}; the optimizer supports DDP, FSDP2 "
                "and HSDP, which shard over one mesh axis and replicate over at most one more"
            )
    return Layout(replicas, shards, axis)
