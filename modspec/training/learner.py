"""A model that takes gradients from data, and is scored on what is held out."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modspec.diagnostics import UsageError
from modspec.training.data.batches import Batch, Data, Order, step_seed
from modspec.training.execution import Execution
from modspec.training.sizes import Trainable

_WITHOUT_GRADIENTS = 4  # So many times more examples fit in the same memory.


class Scores(NamedTuple):
    loss: float
    accuracy: float | None


class Learner:
    def __init__(
        self, size: Trainable, model: nn.Module, data: Data, batch_size: int, execution: Execution
    ) -> None:
        self._size, self._data, self._execution = size, data, execution
        self._batch_size, self._piece_size = batch_size, execution.piece_size(batch_size)
        if batch_size < execution.ranks.count:
            raise UsageError(f"a batch of {batch_size} cannot feed {execution.ranks.count} ranks")
        self.model, self.wrapped = model, execution.placed(model)
        self._forward = torch.compile(self.wrapped) if execution.compile else self.wrapped

    def backward(self, seed: int, first: int = 0) -> Callable[[int], Tensor]:
        """For `descend`. It returns this rank's term of a mean over the ranks."""
        ranks, device = self._execution.ranks, self._execution.device
        batches = self._data.batches(Order(self._batch_size, seed, first, ranks.rank, ranks.count))
        seed_device = torch.default_generator.manual_seed
        if device.type != "cpu":
            seed_device = torch.get_device_module(device).manual_seed

        def backward(step: int) -> Tensor:
            batch = next(batches)
            if self._data.extremes is None:
                self._check(batch, step)
            # Dropout must not repeat the draws that chose the batch, or another rank's.
            seed_device(step_seed(~seed, step * ranks.count + ranks.rank))
            return self._gradients(batch)

        return backward

    def _check(self, batch: Batch, step: int) -> None:
        try:
            self._size.check_batch(batch)
        except UsageError as misfit:
            raise UsageError(f"at step {step + 1}, {misfit}") from None

    def _gradients(self, batch: Batch) -> Tensor:
        execution, objective = self._execution, self._size.objective
        ranks = execution.ranks
        # Ranks average their gradients, and may have different numbers of labels.
        *totals, examples = ranks.summed([*objective.counts(batch), batch.size])
        totals = [total / ranks.count for total in totals]
        # Every rank must run the same number of pieces.
        count = min(execution.accumulate, int(examples) // ranks.count)
        pieces = (
            [batch.select(slice(i, None, count)) for i in range(count)] if count > 1 else [batch]
        )
        losses = []
        for piece in pieces:
            with self._synchronised(piece is pieces[-1]):
                moved = piece.to(execution.device)
                with execution.autocast():
                    loss = objective.share(self._forward(*moved.inputs), moved, totals)
                self._backward(loss)
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _synchronised(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """DDP need send only the sum. FSDP2 sends each piece's, to keep gradients sharded."""
        no_sync = None if is_last else getattr(self.wrapped, "no_sync", None)
        return no_sync() if no_sync else contextlib.nullcontext()

    def _backward(self, loss: Tensor) -> None:
        """Recomputing a block would count its batch twice in any running statistics."""
        buffers = list(self.model.buffers()) if self._execution.recompute else []
        kept = [buffer.clone() for buffer in buffers]
        torch.autograd.backward(loss)
        for buffer, value in zip(buffers, kept, strict=True):
            buffer.copy_(value)

    @torch.no_grad()
    def scores(self, most: float = math.inf) -> Scores:
        """On the held-out examples, or about so many of them. Every rank must call it."""
        objective, pieces = self._size.objective, list(self._held_out(most))
        totals = [sum(each) for each in zip(*map(objective.counts, pieces), strict=True)]
        losses, rights = [], []
        self.model.eval()
        for piece in pieces:
            moved = piece.to(self._execution.device)
            with self._execution.autocast():
                outputs = self.model(*moved.inputs)
                losses.append(objective.share(outputs, moved, totals))
            rights.append(objective.right_answers(outputs, moved))
        self.model.train()
        return Scores(
            _total(losses), None if rights[0] is None else _total(rights) / (totals[0] or 1)
        )

    def _held_out(self, most: float) -> Iterator[Batch]:
        # A loss of the user's own may compare the examples of a batch, so it gets as many.
        at_once = self._piece_size * (1 if self._size.objective.own else _WITHOUT_GRADIENTS)
        for batch in self._data.held_out:
            for piece in batch.pieces(int(min(at_once, most))):
                yield piece
                if (most := most - piece.size) <= 0:
                    return


def _total(numbers: Sequence[Any]) -> float:
    return math.fsum(torch.stack(list(numbers)).tolist())
