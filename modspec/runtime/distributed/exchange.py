"""Brings each matrix whole to the rank that owns it, and the result back to all who hold a part."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import all_gather, all_reduce, all_to_all
from .layout import Layout

Stacks = list[list[Tensor]]
"""Some tensors for each rank of a group."""
Shapes = list[list[list[int]]]


class Job(NamedTuple):
    """Work on a stack of whole weights, which one rank does for all."""

    part: Tensor
    """What this rank holds of the stack."""
    shape: Sequence[int]
    """Of one whole weight."""
    transform: Callable[[Tensor], Tensor]
    state: Sequence[Tensor] = ()
    """Tensors that `transform` changes, of which every rank keeps a whole copy."""


def transform_on_owners(layout: Layout, jobs: Sequence[Sequence[Job]]) -> Stacks:
    """Given the jobs that each rank owns, return this rank's part of every result.

    It takes two collectives among the shards and one among the replicas, however many weights.
    """
    if layout.rank_count == 1:
        return [[job.transform(job.part) for job in jobs[0]]]
    example = next(job.part for owned in jobs for job in owned)
    first = layout.replica * layout.shard_count
    mine = jobs[first + layout.shard]
    states = [[tensor for job in owned for tensor in job.state] for owned in jobs]
    parts = [[job.part for job in owned] for owned in jobs]
    expected = _shapes([a + b for a, b in zip(parts, states, strict=True)])

    if layout.shards is None:
        results = [[job.transform(job.part) for job in mine] + states[first]]
    else:
        shards, ours = range(layout.shard_count), slice(first, first + layout.shard_count)
        incoming = [[_part_shape(job, layout, shard) for job in mine] for shard in shards]
        arrived = _all_to_all(parts[ours], incoming, layout.shards, example)
        pieces = []
        for number, job in enumerate(mine):
            blocks = [(slice(None), *layout.block(job.shape, shard)) for shard in shards]
            stack = example.new_empty(len(job.part), *job.shape)
            for block, sent in zip(blocks, arrived, strict=True):
                stack[block] = sent[number]
            stack = job.transform(stack)
            pieces.append([stack[block] for block in blocks])
        outgoing = [[cut[s] for cut in pieces] + states[first + layout.shard] for s in shards]
        results = _all_to_all(outgoing, expected[ours], layout.shards, example)
    if layout.replicas is not None:
        results = _share(results, expected, layout.replicas, example)

    for owned, state, received in zip(jobs, states, results, strict=True):
        if state:
            torch._foreach_copy_(state, received[len(owned) :])
    return [received[: len(owned)] for owned, received in zip(jobs, results, strict=True)]


def _part_shape(job: Job, layout: Layout, shard: int) -> list[int]:
    return [len(job.part), *(span.stop - span.start for span in layout.block(job.shape, shard))]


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
    return _views(all_to_all(sent, sent_counts, received_counts, group), incoming)


def _share(ours: Stacks, shapes: Shapes, group: "dist.ProcessGroup", example: Tensor) -> Stacks:
    """Give every replica the results of all."""
    by_replica: Sequence[Shapes] = [
        shapes[start : start + len(ours)] for start in range(0, len(shapes), len(ours))
    ]
    counts = [sum(_counts(replica)) for replica in by_replica]
    # A gather pads every replica's part to the longest. A sum over zeros sends everything twice,
    # which is less where one matrix dwarfs the rest, or where most replicas own nothing.
    if max(counts) * len(counts) <= 2 * sum(counts):
        received = all_gather(_packed(ours, example.new_empty(max(counts))), group).unbind()
    else:
        total = example.new_zeros(sum(counts))
        _packed(ours, total.split_with_sizes(counts)[group.rank()])
        received = all_reduce(total, group).split_with_sizes(counts)
    return [
        owned
        for flat, replica in zip(received, by_replica, strict=True)
        for owned in _views(flat, replica)
    ]
