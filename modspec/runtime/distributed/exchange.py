"""Brings each matrix whole to the rank that owns it, and the result back to all who hold a part."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..optim.batching import Batch, Round
from .layout import Layout

Transform = Callable[[Batch, Tensor], Tensor]
Stacks = list[list[Tensor]]
"""For each rank of a group, one tensor for each of some batches."""
Shapes = list[list[list[int]]]


def transform_on_owners(work: Round, stacks: Stacks, transform: Transform) -> Stacks:
    """Given this rank's part of every batch in the round, return its part of every result.

    It takes two collectives among the shards and one among the replicas, however many weights.
    """
    layout = work.layout
    example = next(stack for owned in stacks for stack in owned)
    first = layout.replica * layout.shard_count
    mine, ours = work.owned[first + layout.shard], stacks[first : first + layout.shard_count]

    if layout.shards is None:
        results = [[transform(batch, stack) for batch, stack in zip(mine, ours[0], strict=True)]]
    else:
        axis = layout.axis + 1
        shards = range(layout.shard_count)
        incoming = [[_shard_shape(batch, layout, shard) for batch in mine] for shard in shards]
        parts = _all_to_all(ours, incoming, layout.shards, example)
        pieces = [
            transform(batch, torch.cat([sent[number] for sent in parts], axis)).split_with_sizes(
                layout.shard_lengths(batch.shape[layout.axis]), axis
            )
            for number, batch in enumerate(mine)
        ]
        outgoing = [[cut[shard] for cut in pieces] for shard in shards]
        results = _all_to_all(outgoing, _shapes(ours), layout.shards, example)

    if layout.replicas is None:
        return results
    return _share(results, _shapes(stacks), layout.replicas, example)


def _shard_shape(batch: Batch, layout: Layout, shard: int) -> list[int]:
    shape = list(batch.shape)
    shape[layout.axis] = layout.shard_lengths(shape[layout.axis])[shard]
    return [len(batch.parameters), *shape]


def _shapes(stacks: Stacks) -> Shapes:
    return [[list(stack.shape) for stack in owned] for owned in stacks]


def _counts(shapes: Shapes) -> list[int]:
    return [sum(map(math.prod, owned)) for owned in shapes]


def _views(flat: Tensor, shapes: Shapes) -> Stacks:
    """Cut the start of `flat` into tensors of these shapes."""
    sizes = [math.prod(shape) for owned in shapes for shape in owned]
    pieces = iter(flat[: sum(sizes)].split_with_sizes(sizes))
    return [[next(pieces).view(shape) for shape in owned] for owned in shapes]


def _packed(stacks: Stacks, flat: Tensor) -> Tensor:
    for views, owned in zip(_views(flat, _shapes(stacks)), stacks, strict=True):
        for view, stack in zip(views, owned, strict=True):
            view.copy_(stack)
    return flat


def _all_to_all(
    outgoing: Stacks, incoming: Shapes, group: "dist.ProcessGroup", example: Tensor
) -> Stacks:
    sent_counts, received_counts = _counts(_shapes(outgoing)), _counts(incoming)
    sent = _packed(outgoing, example.new_empty(sum(sent_counts)))
    received = example.new_empty(sum(received_counts))
    dist.all_to_all_single(received, sent, received_counts, sent_counts, group)
    return _views(received, incoming)


def _share(ours: Stacks, shapes: Shapes, group: "dist.ProcessGroup", example: Tensor) -> Stacks:
    """Give every replica the results of all."""
    by_replica: Sequence[Shapes] = [
        shapes[start : start + len(ours)] for start in range(0, len(shapes), len(ours))
    ]
    counts = [sum(_counts(replica)) for replica in by_replica]
    # A gather pads every replica's part to the longest. A sum over zeros sends everything twice,
    # which is less where one matrix dwarfs the rest, or where most replicas own nothing.
    if max(counts) * len(counts) <= 2 * sum(counts):
        received = example.new_empty(len(counts), max(counts)).unbind()
        dist.all_gather(list(received), _packed(ours, example.new_empty(max(counts))), group)
    else:
        total = example.new_zeros(sum(counts))
        received = total.split_with_sizes(counts)
        _packed(ours, received[group.rank()])
        dist.all_reduce(total, group=group)
    return [
        owned
        for flat, replica in zip(received, by_replica, strict=True)
        for owned in _views(flat, replica)
    ]
