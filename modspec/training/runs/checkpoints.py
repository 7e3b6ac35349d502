"""A run's progress, in torch's distributed format, which any number of ranks can resume."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from modspec.diagnostics import UsageError
from modspec.runtime.distributed.layout import whole
from modspec.training.ranks import Ranks


class Checkpoints:
    """A folder for each, named for its step. torch writes its `.metadata` last, in one move."""

    def __init__(
        self, folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, ranks: Ranks
    ) -> None:
        self._folder, self._model, self._optimizer, self._ranks = folder, model, optimizer, ranks
        self._group = {"process_group": ranks.control, "no_dist": ranks.count == 1}

    def restore(self) -> int:
        """Load the latest, and return how many steps it has taken."""
        step = self._ranks.on_first(self._latest)
        if step:
            groups, state = self._optimizer.param_groups, self._state()
            rates = [group["lr"] for group in groups]
            with _explained(f"cannot resume from {self._folder / str(step)}"):
                dcp.load(state, checkpoint_id=self._folder / str(step), **self._group)  # type: ignore[attr-defined]
            set_state_dict(
                self._model,
                self._optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate  # The saved one had decayed.
        return step

    def save(self, step: int) -> None:
        with _explained(f"cannot save to {self._folder}"):
            dcp.save(self._state(), checkpoint_id=self._folder / str(step), **self._group)  # type: ignore[attr-defined]
        self._ranks.on_first(self._latest)

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        return {"model": model, "optimizer": optimizer}

    def _latest(self) -> int:
        """The step of the latest whole one, or 0. Others are removed."""
        saved = [path for path in self._folder.glob("*") if path.name.isdecimal()]
        latest = max((int(p.name) for p in saved if (p / ".metadata").exists()), default=0)
        for path in saved:
            if int(path.name) != latest:
                shutil.rmtree(path)
        return latest


def whole_weights(model: nn.Module) -> dict[str, Tensor]:
    """On the CPU. Every rank must call it."""
    return {key: whole(tensor).cpu() for key, tensor in model.state_dict().items()}


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as failure:
            cause = next(iter(failure.failures.values()))[0]
            if isinstance(cause, KeyboardInterrupt):
                raise cause from None
            raise UsageError(f"{problem}: {cause}") from None
