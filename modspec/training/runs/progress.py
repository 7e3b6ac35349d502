"""Takes a run's steps, and between them logs, measures and saves."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from modspec.diagnostics import UsageError
from modspec.training.learner import Learner, Scores
from modspec.training.loop import descend, linear_decay
from modspec.training.ranks import Ranks
from modspec.training.runs.checkpoints import Checkpoints
from modspec.training.runs.folder import RunFolder, Setup
from modspec.training.runs.log import Entry, Log, logged

_TIME_SHARE = 0.01
_LONGEST_WAIT = 600.0
_MEASURED_BATCHES = 4
_LOST_STEPS = 20  # So many in a row without a finite loss are no accident.


class _Chore:
    """Falls due as often as it can while it takes a hundredth of the time."""

    def __init__(self, least_wait: float, most_wait: float = _LONGEST_WAIT) -> None:
        self._least, self._most = least_wait, most_wait
        self.due = time.monotonic() + least_wait

    @contextlib.contextmanager
    def done(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        now = time.monotonic()
        self.due = now + min(max((now - start) / _TIME_SHARE, self._least), self._most)


class Progress:
    def __init__(
        self, learner: Learner, optimizer: Any, setup: Setup, folder: RunFolder | None, ranks: Ranks
    ) -> None:
        self._learner, self._optimizer, self._setup = learner, optimizer, setup
        self._folder, self._ranks = folder, ranks
        self._losses: list[Tensor] = []
        self._lost, self._rate = 0, float(optimizer.param_groups[0]["lr"])
        self._log: Log | None = None

    def finish(self, save_every: float | None) -> Scores:
        """Take the steps that are left. Ctrl-C and SIGTERM save, and raise `KeyboardInterrupt`."""
        folder, ranks, steps = self._folder, self._ranks, self._setup.steps
        saved = folder and Checkpoints(
            folder.checkpoints, self._learner.wrapped, self._optimizer, ranks
        )
        first = saved.restore() if saved else 0
        with contextlib.ExitStack() as stack:
            if folder and ranks.is_first:
                self._log = stack.enter_context(contextlib.closing(Log(folder.log, first)))
            bar = tqdm(
                None, "training", steps, unit="step", initial=first, disable=not ranks.is_first
            )
            bar.mininterval = 0.2 if bar.disable or bar.fp.isatty() else 10
            stack.enter_context(bar)
            stop = stack.enter_context(_deferred_stop()) if saved else threading.Event()
            writing, measuring = _Chore(0.5), _Chore(1.0)
            saving = _Chore(2.0) if save_every is None else _Chore(save_every, save_every)
            measuring.due = measuring.due if first else 0.0
            backward = self._learner.backward(self._setup.seed, first)
            for done, loss in descend(self._optimizer, backward, steps, first):
                self._losses.append(loss)
                if done == steps:
                    break
                now = time.monotonic()
                due = [stop.is_set(), now >= saving.due, now >= measuring.due, now >= writing.due]
                if not any(agreed := ranks.summed(due)):
                    continue
                stops, saves, measures, _ = agreed
                measured: Entry = {}
                if measures and folder:
                    with measuring.done():
                        sample = _MEASURED_BATCHES * self._setup.batch_size
                        measured = self._measured(self._learner.scores(sample))
                with writing.done():
                    self._write(done, measured, bar)
                if saved and (saves or stops):
                    with saving.done():
                        saved.save(done)
                if not folder:
                    saving.due = measuring.due = float("inf")
                if stops:
                    raise KeyboardInterrupt
            scores = self._learner.scores()
            self._write(steps, self._measured(scores) if folder else {}, bar)
        return scores

    def _measured(self, scores: Scores) -> Entry:
        norms = {
            key: {"weight": logged(weight), "update": logged(update)}
            for key, (weight, update) in self._optimizer.norms().items()
        }
        return {"held_out_loss": logged(scores.loss), "norms": norms}

    def _write(self, done: int, measured: Entry, bar: Any) -> None:
        """Log the steps since the last time, and stop a run that has diverged."""
        losses = self._ranks.summed(torch.stack(self._losses).tolist())
        self._losses.clear()
        entries: list[Entry] = []
        for step, loss in enumerate(losses, done - len(losses)):
            rate, mean = (
                self._rate * linear_decay(step, self._setup.steps),
                loss / self._ranks.count,
            )
            entries.append({"step": step + 1, "loss": logged(mean), "lr": logged(rate)})
            self._lost = self._lost + 1 if entries[-1]["loss"] is None else 0
        entries[-1] |= measured
        if self._log:
            self._log.add(entries)
        bar.set_postfix(loss=f"{sum(losses) / len(losses) / self._ranks.count:.4g}", refresh=False)
        bar.update(len(losses))
        if self._lost >= _LOST_STEPS:
            since = done - self._lost + 1
            raise UsageError(f"the loss has not been finite since step {since}; try a lower rate")


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """The first signal only asks to stop, so that the step can end. A second does as usual."""
    asked, usual = threading.Event(), dict[int, Any]()

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def ask(*_: object) -> None:
        asked.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        usual |= {each: signal.signal(each, ask) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        restore()
