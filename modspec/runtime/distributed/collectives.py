"""torch's collectives, for tensors that may be on a device which the group cannot reach."""

import torch
import torch.distributed as dist
from torch import Tensor


def _sendable(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Weights that FSDP2 has offloaded are on the CPU, where NCCL alone has no backend."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return tensor if tensor.device.type in devices else tensor.to(torch.device(devices[0]))


def all_reduce(tensor: Tensor, group: "dist.ProcessGroup", *, largest: bool = False) -> Tensor:
    """The sum over the ranks, or the maximum. It may overwrite `tensor`."""
    sent = _sendable(tensor, group)
    dist.all_reduce(sent, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group)
    return sent.to(tensor.device)


def all_gather(vector: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """A row for each rank."""
    sent = _sendable(vector, group)
    received = sent.new_empty(group.size(), len(sent))
    dist.all_gather(list(received.unbind()), sent, group)
    return received.to(vector.device)


def all_to_all(
    vector: Tensor, sent_counts: list[int], received_counts: list[int], group: "dist.ProcessGroup"
) -> Tensor:
    sent = _sendable(vector, group)
    received = sent.new_empty(sum(received_counts))
    dist.all_to_all_single(received, sent, received_counts, sent_counts, group)
    return received.to(vector.device)
