"""What a run leaves when its last step is done."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import nn

from modspec.diagnostics import UsageError
from modspec.interop.hugging_face.saving import save_pretrained
from modspec.training.data.batches import Data
from modspec.training.data.encodings import TableEncoding
from modspec.training.runs.curve import loss_curve
from modspec.training.runs.folder import RunFolder, Setup
from modspec.training.runs.log import read_log
from modspec.training.runs.run import Run
from modspec.training.runs.sampling import continued
from modspec.training.sizes import Size
from modspec.writing import replacing, write_file

_PROMPT_TOKENS, _SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 16, 80, 300


def finished_run(
    model: nn.Module, size: Size, data: Data, setup: Setup, figures: Mapping[str, Any]
) -> Run:
    result: dict[str, Any] = {
        **figures,
        "loss_name": size.objective.name(data.held_out[0]),
        "rms_error": None,
        "sample": None,
        "held_out_examples": setup.held_out_examples,
        "steps": setup.steps,
        "batch_size": setup.batch_size,
        "lr": setup.settings["lr"],
        "weights": size.weight_count,
        "params": size.params,
    }
    run, encoding = Run(model, result, data.encoding), data.encoding
    if isinstance(encoding, TableEncoding) and result["loss_name"] == "squared error":
        target, *others = encoding.targets
        result["rms_error"] = None if others else math.sqrt(run.loss) * target.deviation
    if codec := run.codec:
        (tokens,) = data.held_out[0].inputs
        # A model whose length is fixed must be given all of it.
        is_fixed = isinstance(size.report.model.input.axes[-1], int)
        prompt = tokens[0, : None if is_fixed else _PROMPT_TOKENS].tolist()
        count = _SAMPLE_CHARACTERS if codec.tokenizer is None else _SAMPLE_TOKENS
        result["sample"] = codec.decoded(
            continued(model, prompt, count, tokens.shape[1], codec.vocab, temperature=0.8)
        )
    return run


def write_outputs(run: Run, folder: RunFolder) -> None:
    with replacing(folder.weights) as new:
        new.touch()  # safetensors makes a file that only its owner can read.
        mode = new.stat().st_mode
        safetensors.torch.save_file(run.model.state_dict(), new, {"format": "pt"})
        new.chmod(mode)
    name = type(run.model).__name__
    curve = loss_curve(read_log(folder.log), name, run.result["loss_name"])
    write_file(folder.path / "loss.png", curve)
    tokenizer = run.codec.tokenizer if run.codec else None
    if tokenizer is not None:
        tokenizer.save_pretrained(folder.tokenizer)
    if "config" in vars(run.model):
        try:
            save_pretrained(run.model, folder.path / "hugging-face", tokenizer=tokenizer)
        except UsageError as misfit:
            print(f"note: {misfit}", file=sys.stderr)
    folder.finish(run.result)
