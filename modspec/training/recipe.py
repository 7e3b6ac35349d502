"""Works out the task and its data from the many forms that a user may give them in."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from modspec.diagnostics import UsageError
from modspec.files import SpecFile, names_python
from modspec.interop.hugging_face.loading import from_pretrained, is_bare
from modspec.loading import origin_of
from modspec.resources import SHIPPED
from modspec.training.data.batches import Source
from modspec.training.data.own_code import Objects
from modspec.training.objective import LossFunction, OwnLoss
from modspec.training.sizes import Task
from modspec.training.start import start_from


def task_of(
    spec: Any, params: Mapping[str, str], start: Any, own_loss: LossFunction | str | None
) -> Task:
    """`spec` is a spec's path, a generated model, or a Hugging Face name, folder or config."""
    if not isinstance(spec, nn.Module) and names_python(Path(spec)):
        raise UsageError("`train` takes a spec; train a module in your own loop, with `adopt`")
    loss = None if own_loss is None else OwnLoss(own_loss)
    if not isinstance(spec, nn.Module) and _is_spec(Path(spec)):
        begun = None if start is None else start_from(start)
        return Task(SpecFile(Path(spec)), params, begun, loss)
    is_untrained = not isinstance(spec, nn.Module) and is_bare(spec)
    model = spec if isinstance(spec, nn.Module) else from_pretrained(os.fspath(spec))
    file, overrides = origin_of(model)
    begun = start_from(model if start is None else start)
    if is_untrained and start is None:  # The run's seed draws the weights.
        begun = begun.without_weights()
    return Task(file, {**overrides, **params}, begun, loss)


def _is_spec(path: Path) -> bool:
    """A name on the hub has an owner, so a mistyped file is never looked for there."""
    if path.suffix == ".mod" or str(path).startswith(SHIPPED):
        return True
    return path.suffix != ".json" and not path.is_dir() and (path.exists() or len(path.parts) != 2)


def source_of(data: Any, held_out: Any) -> Source:
    if isinstance(data, str | os.PathLike):
        raise UsageError("say what the file is: modspec.Text, Tokens, Table, Images or Arrays")
    if not isinstance(data, Source):
        return Objects(data, held_out)
    if held_out is not None:
        raise UsageError(f"a {type(data).__name__} holds out examples of its own")
    return data
