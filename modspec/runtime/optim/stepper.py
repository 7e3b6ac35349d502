"""Runs steps for one fixed set of parameters."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..devices import keep_freed_memory, tuning_for, upload
from ..distributed.exchange import Job, transform_on_owners
from ..linalg.polar import Method
from ..linalg.rational import Scratch
from .backend import Backend
from .batching import Batch, Round, Slot, rounds_of
from .enforcement import enforce, needs_enforcing
from .guard import SkipCounter, agree, check_copies
from .pacing import Pace, Pacing
from .settings import Settings
from .state import State, Store
from .step import Gradients, Step


class Stepper:
    def __init__(self, slots: Sequence[Slot], state: State, backend: Backend) -> None:
        self._rounds, self._backend, self._scratch = rounds_of(slots), backend, Scratch()
        self._batches = [b for work in self._rounds for owned in work.owned for b in owned]
        self._pacing = pacing = Pacing(self._batches)
        self.store = Store(self._batches, pacing, state)
        self.device = pacing.device
        layouts = dict.fromkeys(slot.layout for slot in slots)
        groups = (group for each in layouts for group in (each.shards, each.replicas) if group)
        self._process_groups = list(dict.fromkeys(groups))

        weights = [slot.weight for slot in pacing.slots]
        self._scales = self._vector([weight.scale for weight in weights])
        self._radii = self._vector([weight.radius for weight in weights])
        self._shares = {batch: _shares(batch) for batch in self._batches}
        self._groups = upload([slot.group for slot in pacing.slots], torch.int64, self.device)
        self._limits = self._vector([(w.bound or 0) * w.radius for w in weights])
        elements = sum(math.prod(weight.shape) for weight in weights)
        self._keeps_gradients = elements <= tuning_for(self.device).batch_elements
        self._asynchronous = any(tuning_for(batch.device).asynchronous for batch in self._batches)

        if self.device.type == "cpu":
            keep_freed_memory()
        # Averaging takes a difference, which may overflow from here. If the host cannot see that
        # in time to halve the gradients, the step is skipped.
        self._overflow = torch.finfo(pacing.dtype).max / 2
        self._limit = self._overflow if self._asynchronous else torch.inf
        self._has_stepped = False
        self._row_sizes = pacing.zeros(pacing.row_count)
        self._lengths = pacing.zeros(pacing.row_count)
        """What each row's update of plain norm 1 was multiplied by, in the last step."""
        self._own_sizes, self._own_lengths = (
            {batch: batch.own_rows(vector[rows]) for batch, rows in pacing.rows.items()}
            for vector in (self._row_sizes, self._lengths)
        )
        self._present: tuple[list[bool], Tensor] = [], self._vector([])
        """Which weights had gradients in the last step, on the host and on the device."""

    @property
    def is_idle(self) -> bool:
        """Whether a step would have nothing to do. Other ranks may have gradients, and wait."""
        return not self._process_groups and not any(self._has_gradients())

    @property
    def is_warm(self) -> bool:
        """Whether a step would upload nothing, which a capture needs."""
        return self._has_gradients() == self._present[0]

    @property
    def tensors_in_use(self) -> object:
        """What the replays of a captured step read."""
        return self, self._present

    def update_norms(self) -> dict[str, float]:
        """The longest that each weight's last update can have been, in its own norm."""
        norms = self._pacing.largest_by_weight(self._lengths) / self._radii
        keys = (slot.weight.key for slot in self._pacing.slots)
        return dict(zip(keys, norms.tolist(), strict=True))

    def step(self, settings: Sequence[Settings], skips: SkipCounter) -> None:
        """`settings` has an entry for each parameter group."""
        given = {batch: Gradients(batch) for batch in self._batches}
        self._row_sizes.zero_()
        for batch, gradients in given.items():
            self._backend.measure_rows(batch, gradients, self._own_sizes[batch])
            if not self._keeps_gradients:
                gradients.release()
        if (flags := self._has_gradients()) != self._present[0]:
            self._present = flags, self._vector(flags)
        present = self._present[1]
        if not self._has_stepped and self._process_groups:
            check_copies(
                self._pacing.slots,
                self._pacing.largest_by_weight(self._row_sizes),
                self._process_groups,
            )
        self._has_stepped = True
        row_sizes, proceed = agree(self._row_sizes, present, self._process_groups, self._limit)
        skips.record(proceed)
        live: Tensor | None
        if self._asynchronous:
            row_sizes, live = row_sizes.nan_to_num(0, 0), present * proceed
        elif proceed:
            live = None if all(flags) else present
        else:
            self._lengths.zero_()
            return

        if not self._asynchronous and row_sizes.amax().item() >= self._overflow:
            row_sizes = row_sizes / 2
            for gradients in given.values():
                gradients.halve()
        pace = self._pacing.advance(row_sizes, live)
        rates = self._rates(settings, pace)
        torch.mul(pace.brakes, self._pacing.by_row(rates * self._radii), out=self._lengths)
        product, norms = self._backend.product, self._backend.norms
        methods = [Method(each.accurate, product, self._scratch, norms) for each in settings]
        steps = {
            batch: Step(
                batch,
                settings[batch.group],
                self.store.stacks[batch],
                methods[batch.group],
                gradients,
                pace,
                self._pacing.weights[batch],
            )
            for batch, gradients in given.items()
        }
        with torch.inference_mode():  # It takes a tenth off a step on small matrices.
            for work in self._rounds:
                self._run(work, [[steps[b] for b in owned] for owned in work.owned], rates)

    def _run(self, work: Round, steps: Sequence[Sequence[Step]], rates: Tensor) -> None:
        jobs = [[self._job(step) for step in owned] for owned in steps]
        for owned, results in zip(steps, transform_on_owners(work.layout, jobs), strict=True):
            for step, updates in zip(owned, results, strict=True):
                batch = step.batch
                for rule in batch.rules:
                    updates = rule.apply(step, updates)
                lengths = self._own_lengths[batch].to(batch.device, batch.dtype)
                self._backend.descend(step, updates, lengths, rates)
        bounded = [[step for step in owned if needs_enforcing(step)] for owned in steps]
        if any(bounded):
            enforce(work.layout, bounded, self._limits, rates * self._radii)

    def _job(self, step: Step) -> Job:
        directions = self._backend.advance(step)
        step.release_gradients()
        transform = functools.partial(_whole_stage, step, self._shares[step.batch])
        return Job(directions, step.batch.shape, transform, self.store.whole_stacks[step.batch])

    def _rates(self, settings: Sequence[Settings], pace: Pace) -> Tensor:
        """The longest that each weight's step may be, in its own norm."""
        rates = self._scales if pace.live is None else self._scales * pace.live
        lrs = [_usable_on(self.device, each.lr) for each in settings]
        if len(lrs) == 1:
            return rates * lrs[0]
        ones = rates.new_ones(())
        return rates * torch.stack([ones * lr for lr in lrs]).index_select(0, self._groups)

    def _has_gradients(self) -> list[bool]:
        return [slot.parameter.grad is not None for slot in self._pacing.slots]

    def _vector(self, values: Sequence[float]) -> Tensor:
        return upload(values, self._pacing.dtype, self.device)


def _shares(batch: Batch) -> Tensor | None:
    """Each output's share of its weight's scale, to broadcast over the batch's stack."""
    if not any(slot.weight.shares for slot in batch.slots):
        return None
    axis = batch.norm.output_axis
    outputs, runs = batch.shape[axis], [slot.weight.shares or (1.0,) for slot in batch.slots]
    shares = [run[i * len(run) // outputs] for run in runs for i in range(outputs)]
    shape = [outputs if each == axis else 1 for each in range(len(batch.shape))]
    return upload(shares, batch.dtype, batch.device).view(-1, *shape)


def _usable_on(device: torch.device, lr: float | Tensor) -> float | Tensor:
    """Any device takes a scalar from the host, without the wait that a copy would need."""
    if not isinstance(lr, Tensor):
        return lr
    return lr.view(()) if lr.is_cpu else lr.view(()).to(device)


def _whole_stage(step: Step, shares: Tensor | None, directions: Tensor) -> Tensor:
    for rule in step.batch.rules:
        directions = rule.whole(step, directions)
    return directions if shares is None else directions.mul_(shares)
