"""Trains a grid of sizes, optimizers, learning rates, lengths, batch sizes and seeds."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from modspec.diagnostics import memory_named
from modspec.training.data.batches import Data
from modspec.training.execution import Execution
from modspec.training.sizes import Trainable
from modspec.training.sweeps.curves import Comparison, Curve
from modspec.training.sweeps.store import Run, Store
from modspec.training.sweeps.trial import OptimizerName, Trial, try_out


@dataclass(frozen=True)
class Sweep:
    sizes: Sequence[Trainable]
    rates: Mapping[OptimizerName, Sequence[float]]
    steps: Sequence[int]
    batch_sizes: Sequence[int]
    seeds: Sequence[int]
    store: Store

    @property
    def grid(self) -> list[tuple[Trainable, Trial]]:
        return [
            (size, trial)
            for seed in self.seeds
            for size in self.sizes
            for protocol in self._protocols
            for trial in self._trials(*protocol, seed)
        ]

    @property
    def finished(self) -> list[tuple[Trainable, Run]]:
        return [(size, run) for size, trial in self.grid if (run := self.store.find(size, trial))]

    def finish(self, data: Data, settings: Mapping[str, float], execution: Execution) -> None:
        """Train whatever the store lacks."""
        grid = self.grid
        missing = [(size, trial) for size, trial in grid if not self.store.find(size, trial)]
        done = len(grid) - len(missing)
        with tqdm(missing, "sweep", total=len(grid), initial=done, unit="run") as runs:
            for size, trial in runs:
                advice = (
                    f"{size.label} is too large for {execution.device}; finished runs are saved"
                )
                with memory_named(advice):
                    self.store.add(size, trial, try_out(size, trial, data, settings, execution))

    def comparisons(self) -> list[Comparison]:
        """For each optimizer, the last has the most steps and the largest batch."""
        return [
            Comparison(
                optimizer, tuple(self._curve(s, optimizer, *rest) for s in self.sizes), *rest
            )
            for optimizer, *rest in self._protocols
        ]

    @property
    def _protocols(self) -> list[tuple[OptimizerName, int, int]]:
        return list(itertools.product(self.rates, sorted(self.steps), sorted(self.batch_sizes)))

    def _trials(self, optimizer: OptimizerName, steps: int, batch: int, seed: int) -> list[Trial]:
        return [
            Trial(optimizer=optimizer, rate=rate, steps=steps, batch_size=batch, seed=seed)
            for rate in sorted(self.rates[optimizer])
        ]

    def _curve(self, size: Trainable, optimizer: OptimizerName, steps: int, batch: int) -> Curve:
        def loss(trial: Trial) -> float:
            run = self.store.find(size, trial)
            assert run is not None
            return math.inf if run.outcome.loss is None else run.outcome.loss

        by_seed = (self._trials(optimizer, steps, batch, seed) for seed in self.seeds)
        losses = {
            trials[0].rate: statistics.fmean(map(loss, trials))
            for trials in zip(*by_seed, strict=True)
        }
        return Curve(size.label, size.weight_count, losses)
