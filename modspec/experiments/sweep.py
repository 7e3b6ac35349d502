"""Trains a grid of sizes, optimizers, learning rates and seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from tqdm import tqdm

from modspec.diagnostics import memory_named
from modspec.experiments.curves import Comparison, Curve
from modspec.experiments.data import Data
from modspec.experiments.sizes import Size
from modspec.experiments.store import Run, Store
from modspec.experiments.training import OptimizerName, Protocol, Trial, train


@dataclass(frozen=True)
class Sweep:
    sizes: Sequence[Size]
    rates: Mapping[OptimizerName, Sequence[float]]
    seeds: Sequence[int]
    store: Store

    @property
    def grid(self) -> list[tuple[Size, Trial]]:
        return [
            (size, Trial(optimizer=optimizer, rate=rate, seed=seed))
            for seed in self.seeds
            for size in self.sizes
            for optimizer, rates in self.rates.items()
            for rate in rates
        ]

    @property
    def finished(self) -> list[tuple[Size, Run]]:
        return [(size, run) for size, trial in self.grid if (run := self.store.find(size, trial))]

    def finish(self, data: Data, protocol: Protocol, device: torch.device) -> None:
        """Train whatever the store lacks."""
        grid = self.grid
        missing = [(size, trial) for size, trial in grid if not self.store.find(size, trial)]
        done = len(grid) - len(missing)
        with tqdm(missing, "sweep", total=len(grid), initial=done, unit="run") as runs:
            for size, trial in runs:
                with memory_named(
                    f"{size.label} is too large for {device}; finished runs are saved"
                ):
                    self.store.add(size, trial, train(size, trial, data, protocol, device))

    def comparisons(self) -> list[Comparison]:
        return [
            Comparison(optimizer, tuple(self._curve(size, optimizer) for size in self.sizes))
            for optimizer in self.rates
        ]

    def _curve(self, size: Size, optimizer: OptimizerName) -> Curve:
        def loss(rate: float, seed: int) -> float:
            run = self.store.find(size, Trial(optimizer=optimizer, rate=rate, seed=seed))
            assert run is not None
            return math.inf if run.outcome.loss is None else run.outcome.loss

        losses = {
            rate: statistics.fmean(loss(rate, seed) for seed in self.seeds)
            for rate in sorted(self.rates[optimizer])
        }
        return Curve(size.label, size.weight_count, losses)
