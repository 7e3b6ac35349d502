"""How a weight is spread over the ranks of torch.distributed."""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

Group: TypeAlias = "dist.ProcessGroup | None"


class Cut(NamedTuple):
    """An axis is cut in `parts` as by `torch.chunk`, so the last may be short or empty."""

    axis: int
    parts: int
    held: tuple[int, ...]
    """Which part each shard has."""


@dataclass(frozen=True)
class Layout:
    """Ranks in `shards` each hold one block, after the `cuts`; ranks in `replicas` the same one."""

    replicas: Group = None
    shards: Group = None
    cuts: tuple[Cut, ...] = ()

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

    def block(self, shape: Sequence[int], shard: int) -> tuple[slice, ...]:
        """What a shard holds of a whole weight, or of something shaped like its first axes."""
        spans = [range(length) for length in shape]
        for axis, parts, held in self.cuts:
            if axis < len(spans):
                full = math.ceil(len(spans[axis]) / parts)
                spans[axis] = spans[axis][full * held[shard] : full * (held[shard] + 1)]
        return tuple(slice(span.start, span.start + len(span)) for span in spans)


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
    return whole(tensor)[layout.block(tensor.shape, layout.shard)] if layout.cuts else whole(tensor)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def is_source_of(weight: Tensor) -> bool:
    """Whether `assign_whole_` takes this rank's value."""
    return not (is_distributed(weight) and any(weight.device_mesh.get_coordinate() or ()))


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
    mesh, placements = weight.device_mesh, weight.placements
    axes = [axis for axis in range(mesh.ndim) if mesh.size(axis) > 1]
    sharding = [axis for axis in axes if not placements[axis].is_replicate()]
    # Under tensor parallelism, FSDP2 cuts what that has cut, and marks its placement as strided.
    sharding.sort(key=lambda axis: hasattr(placements[axis], "split_factor"))
    cuts: list[Cut] = []
    shards, coordinates = _group(mesh, tuple(sharding))
    for number, mesh_axis in enumerate(sharding):
        placement = placements[mesh_axis]
        axis, factor = getattr(placement, "dim", None), getattr(placement, "split_factor", None)
        if axis is None or factor not in (None, math.prod(c.parts for c in cuts if c.axis == axis)):
            raise ValueError(
                f"`{key}` is placed as {placements}; the optimizer supports only replicas, and the "
                "shards that FSDP2 and tensor parallelism make"
            )
        cuts.append(Cut(axis, mesh.size(mesh_axis), tuple(own[number] for own in coordinates)))
    copying = tuple(axis for axis in axes if axis not in sharding)
    return Layout(_group(mesh, copying)[0], shards, tuple(cuts))


def _group(mesh: "DeviceMesh", axes: tuple[int, ...]) -> tuple[Group, list[tuple[int, ...]]]:
    """The ranks that differ from this one only along these axes, with the place of each on them."""
    if not axes:
        return None, []
    here = mesh.get_coordinate()
    assert here is not None
    places = {}
    for place in itertools.product(*(range(mesh.size(axis)) for axis in axes)):
        index = dict(enumerate(here)) | dict(zip(axes, place, strict=True))
        places[int(mesh.mesh[tuple(index.values())])] = place
    group = mesh.get_group(axes[0])
    if len(axes) > 1:
        group = _joint_group(tuple(sorted(places)), group)
    return group, [places[rank] for rank in dist.get_process_group_ranks(group)]


@functools.cache
def _joint_group(ranks: tuple[int, ...], like: "dist.ProcessGroup") -> "dist.ProcessGroup":
    backend = dist.get_backend_config(like)
    return dist.new_group(ranks, backend=backend, use_local_synchronization=True)  # type: ignore[no-any-return]
