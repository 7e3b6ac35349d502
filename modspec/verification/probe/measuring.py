"""Probes every size, with several seeds."""

import warnings
from collections.abc import Sequence

from tqdm import tqdm

from modspec.training.modules import ModuleSize
from modspec.training.sizes import Size, Trainable
from modspec.verification.probe.modules import ModuleProbe
from modspec.verification.probe.readings import Protocol, Reading
from modspec.verification.probe.specs import SpecProbe


def measure_all(
    sizes: Sequence[Size | ModuleSize], protocol: Protocol, seeds: int
) -> dict[Trainable, list[list[Reading]]]:
    def readings(size: Size | ModuleSize, seed: int) -> list[Reading]:
        if isinstance(size, Size):
            return list(SpecProbe(size, protocol, seed).readings())
        return list(ModuleProbe(size, protocol, seed).readings())

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skipped a step")  # The readings say so.
        return {
            size: [readings(size, seed) for seed in range(seeds)]
            for size in tqdm(sizes, "probe", leave=False, disable=None, unit="size")
        }
