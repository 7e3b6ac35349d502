"""`modspec.train`."""

import contextlib
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modspec.diagnostics import UsageError
from modspec.loading import ParamValue, as_overrides, optimizer_for
from modspec.training.data.batches import Data
from modspec.training.devices import choose_device
from modspec.training.execution import Execution
from modspec.training.learner import Learner
from modspec.training.objective import LossFunction
from modspec.training.ranks import joined
from modspec.training.recipe import source_of, task_of
from modspec.training.runs.checkpoints import whole_weights
from modspec.training.runs.folder import RunFolder, Setup, plain
from modspec.training.runs.log import logged
from modspec.training.runs.outputs import finished_run, write_outputs
from modspec.training.runs.progress import Progress
from modspec.training.runs.run import Run, load_run, model_with
from modspec.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_RATE, check_settings
from modspec.training.sizes import Size, remarks
from modspec.training.sweeps.rule import read_sweep


def train(
    spec: str | os.PathLike[str] | nn.Module,
    data: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    params: Mapping[str, ParamValue | str] | None = None,
    steps: int = 1000,
    batch_size: int | None = None,
    sweep: str | os.PathLike[str] | None = None,
    start: Any = None,
    loss: LossFunction | str | None = None,
    held_out: Any = None,
    most_held_out: int = 1024,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str | None = None,
    compile: bool = False,
    accumulate: int = 1,
    recompute: bool = False,
    parallel: str | None = None,
    save_every: float | None = None,
    **settings: Any,
) -> Run:
    """Train a spec while the rate falls linearly to zero, or resume the run that `output` holds.

    Args:
        spec: A spec's path, or a Hugging Face name or folder. Or a model from `load` or
            `from_pretrained`, which starts from its weights and gets the trained ones.
        data: A `Text`, `Tokens`, `Table`, `Images` or `Arrays`; a `Dataset` or `DataLoader`;
            `(inputs, targets)`; or a function of `(size, generator, held_out)`.
        output: The folder for checkpoints, logs and weights. Without one, nothing is written.
        params: Values for the spec's params.
        steps: Of the optimizer.
        batch_size: Examples in a step, over all ranks. By default the loader's, the sweep's, or 32.
        sweep: A sweep's folder, from which the rate is worked out.
        start: A checkpoint, a run's folder, a Hugging Face name or folder, or a model.
        loss: A function of `(outputs, targets)` that gives a batch's mean loss.
        held_out: Examples to measure the loss on, where `data` is a dataset, a loader or tensors.
        most_held_out: How many of those to use.
        seed: Of the first weights, the batches and dropout.
        device: By default a GPU, if there is one.
        precision: "float32", or "bfloat16" for mixed precision, the default on a GPU that has it.
        compile: Whether to use `torch.compile`.
        accumulate: Run each rank's part of a batch in this many pieces.
        recompute: Checkpoint the activations of each repeated block.
        parallel: Under torchrun, "ddp" or "fsdp". By default a large model is sharded.
        save_every: Seconds between checkpoints. By default they take a hundredth of the time.
        settings: For the optimizer, such as `lr` and `weight_decay`.

    Raises `SpecError` or `UsageError`, before any training if the data can be checked by then.
    """
    check_settings(settings)
    for name, count in {
        "steps": steps,
        "batch_size": batch_size,
        "most_held_out": most_held_out,
    }.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise UsageError(f"{name} must be a whole number, 1 or more; got {count!r}")
    if sweep is not None and "lr" in settings:
        raise UsageError("give a rate or a sweep to take it from, not both")
    rule, swept = read_sweep(Path(sweep)) if sweep is not None else (None, {})
    chosen = choose_device(device)

    with torch.random.fork_rng([], device_type="cuda"), joined(chosen) as ranks:
        execution = Execution(chosen, precision, compile, accumulate, recompute, parallel, ranks)
        task = task_of(spec, as_overrides(params or {}), start, loss)
        examples = task.read(source_of(data, held_out), most_held_out, {})
        (size,) = task.sizes([{}], examples)
        batch_size = (
            batch_size or examples.batch_size or (rule.batch_size if rule else DEFAULT_BATCH_SIZE)
        )
        rate = rule.rate_for(steps, batch_size) if rule else DEFAULT_RATE
        settings = {"lr": rate, **swept.get("settings", {}), **settings}
        setup = Setup(
            spec_path=str(task.file.path.absolute()),
            spec=size.report.sources.texts,
            params=dict(size.overrides),
            data=examples.fingerprint,
            encoding=examples.encoding,
            held_out_examples=examples.held_out_count,
            start=size.start_fingerprint,
            loss=task.loss.identity if task.loss else None,
            steps=steps,
            batch_size=batch_size,
            seed=seed,
            settings=plain(settings),
        )
        if ranks.is_first:
            origin = f"{rule}, from {sweep}" if rule else ""
            _announce(size, examples, setup, execution, swept, origin)

        folder = None if output is None else RunFolder(Path(output))
        configs = task.start.configs if task.start else {}
        with contextlib.ExitStack() as claim:
            if folder:
                ranks.on_first(lambda: claim.enter_context(folder.claimed(setup)))
            if folder and ranks.on_first(folder.result):
                run = load_run(folder.path)
                vars(run.model).update(configs)
            else:
                model = size.model(seed)
                if isinstance(spec, nn.Module):
                    for key, weight in spec.named_parameters():
                        model.get_parameter(key).requires_grad_(weight.requires_grad)
                run = _trained(
                    size, model, examples, setup, settings, execution, folder, save_every
                )
                vars(run.model).update(configs)
                if folder:
                    ranks.on_first(lambda: write_outputs(run, folder))
    if not isinstance(spec, nn.Module):
        return run
    spec.load_state_dict(run.model.state_dict())
    return Run(spec.eval(), run.result, run.encoding)


def _trained(
    size: Size,
    model: nn.Module,
    data: Data,
    setup: Setup,
    settings: Mapping[str, Any],
    execution: Execution,
    folder: RunFolder | None,
    save_every: float | None,
) -> Run:
    is_sharded = execution.shards(model)
    learner = Learner(size, model, data, setup.batch_size, execution)
    try:
        optimizer: Any = optimizer_for(learner.wrapped, **settings)
    except ValueError as problem:
        raise UsageError(str(problem)) from None
    before = learner.scores().loss if size.start else None
    scores = Progress(learner, optimizer, setup, folder, execution.ranks).finish(save_every)
    if not math.isfinite(scores.loss):
        raise UsageError("the held-out loss is not finite; try a lower rate")
    trained = model_with(whole_weights(model), size.report, size.package)
    trained.to("cpu" if is_sharded else execution.device)
    figures = {"loss_before": before and logged(before), "skipped_steps": optimizer.skipped_steps}
    return finished_run(trained, size, data, setup, scores._asdict() | figures)


def _announce(
    size: Size,
    data: Data,
    setup: Setup,
    execution: Execution,
    swept: Mapping[str, Any],
    origin: str,
) -> None:
    report, notes = size.report, remarks([size], data)
    # Whether a rate would hold at other sizes is no concern in fine-tuning.
    for warning in report.warnings:
        if not size.start or warning.code not in ("drift", "unbalanced"):
            print(warning.render(report.sources), end="\n\n", file=sys.stderr)
    if swept and swept.get("spec") != size.spec_fingerprint:
        notes.append("the sweep was of another spec, or of this one before it changed")
    ranks = f"{execution.ranks.count} × " * (execution.ranks.count > 1)
    print(
        *(f"note: {note}" for note in notes),
        f"{report.model.name}: {size.weight_count:,} weights on {ranks}{execution.device.type}, "
        f"{setup.steps:,} steps of {setup.batch_size} examples, lr = {setup.settings['lr']:.3g}"
        + f" = {origin}"
        * bool(origin),
        sep="\n",
        file=sys.stderr,
    )
