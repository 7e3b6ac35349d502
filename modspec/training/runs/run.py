"""A finished run: its model, its scores, and predictions in the data's own terms."""

import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from modspec.analysis.report import Report
from modspec.diagnostics import UsageError
from modspec.files import SpecFile
from modspec.loading import Origin, compiled
from modspec.training.data.encodings import Encoding, ImageEncoding, TableEncoding, TextEncoding
from modspec.training.data.text import Codec
from modspec.training.runs.folder import RunFolder
from modspec.training.runs.sampling import continued
from modspec.training.weights import read_weights

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Run:
    model: nn.Module
    """In evaluation mode."""
    result: dict[str, Any]
    """What `result.json` holds."""
    encoding: Encoding | None

    @property
    def loss(self) -> float:
        """On the held-out examples."""
        return float(self.result["loss"])

    @torch.no_grad()
    def predict(self, *inputs: Any, decimal: str | None = None) -> Any:
        """Prepare new data as the training data was, and give the answers in its terms.

        A table gives a list with each row's class or number, or list of numbers. A picture's path,
        a folder or a list of paths gives a list of classes. Tensors give the model's outputs.
        """
        if all(isinstance(each, Tensor) for each in inputs) and not self._prepares_inputs:
            return self.model(*(each.to(self._device) for each in inputs))
        if isinstance(self.encoding, TableEncoding) and not isinstance(inputs[0], Tensor):
            return self._for_rows(inputs[0], self.encoding, decimal)
        if isinstance(self.encoding, ImageEncoding) and not isinstance(inputs[0], Tensor):
            return self._for_pictures(inputs[0], self.encoding)
        wanted = self.encoding.kind if self.encoding and self._prepares_inputs else "tensors"
        raise UsageError(f"this run predicts from {wanted}; `model` takes prepared tensors")

    def generate(
        self, prompt: str, tokens: int = 100, temperature: float = 0.8, seed: int = 0
    ) -> str:
        """The text that follows the prompt. A temperature of 0 picks the likeliest tokens."""
        if not isinstance(self.encoding, TextEncoding) or not self.codec:
            raise UsageError("this run was not trained on text, or on tokens with a tokenizer")
        if not (start := [int(each) for some in self.codec.encoded([prompt]) for each in some]):
            raise UsageError("the prompt is empty")
        context, vocab = self.encoding.context, self.codec.vocab
        whole = continued(self.model, start, tokens, context, vocab, temperature, seed)
        return self.codec.decoded(whole).removeprefix(self.codec.decoded(start))

    @functools.cached_property
    def codec(self) -> Codec | None:
        text = self.encoding if isinstance(self.encoding, TextEncoding) else None
        return Codec(text) if text and (text.alphabet or text.tokenizer) else None

    @property
    def _prepares_inputs(self) -> bool:
        return isinstance(self.encoding, TableEncoding | ImageEncoding)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    def _outputs(self, batches: Iterable[Tensor]) -> Tensor:
        weight = next(self.model.parameters())
        return torch.cat([self.model(batch.to(weight)).cpu().double() for batch in batches])

    def _for_rows(self, table: Any, encoding: TableEncoding, decimal: str | None) -> list[Any]:
        from modspec.training.data.tables import features_of

        features = features_of(table, encoding, decimal)
        if gaps := ", ".join(features.missing):
            warnings.warn(f"values are missing, or are new categories, in {gaps}", stacklevel=4)
        rows = torch.split(torch.arange(features.count), _ROWS_AT_ONCE)
        outputs, targets = self._outputs(map(features.__getitem__, rows)), encoding.targets
        if (classes := targets[0].categories) is not None:
            return [classes[number] for number in outputs[:, : len(classes)].argmax(1).tolist()]
        mean, deviation = outputs.new_tensor([(each.mean, each.deviation) for each in targets]).T
        return torch.addcmul(mean, outputs, deviation).squeeze(1).tolist()

    def _for_pictures(self, pictures: Any, encoding: ImageEncoding) -> list[str]:
        from modspec.training.data.images import decoded, pictures_in, shape_of, standardised

        if isinstance(pictures, str | os.PathLike):
            pictures = pictures_in(Path(pictures))
        if not (paths := list(map(Path, pictures))):
            return []
        batches = (standardised(some, encoding) for some in decoded(paths, shape_of(encoding)))
        numbers = self._outputs(batches)[:, : len(encoding.classes)].argmax(1)
        return [encoding.classes[number] for number in numbers.tolist()]


def load_run(folder: str | os.PathLike[str]) -> Run:
    """The finished run in a folder that `train` wrote, with its model on the CPU."""
    saved = RunFolder(Path(folder))
    setup = saved.finished_setup()
    report, package = compiled(Origin(SpecFile(Path(setup.spec_path), setup.spec), setup.params))
    model = model_with(read_weights(saved.weights, report), report, package)
    return Run(model, saved.result() or {}, saved.encoding())


def model_with(weights: Mapping[str, Tensor], report: Report, package: ModuleType) -> nn.Module:
    with torch.device("meta"):
        model: nn.Module = getattr(package, report.model.name)().eval()
    model.load_state_dict(weights, assign=True)
    return model
