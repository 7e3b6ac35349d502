"""Folders of pictures, one for each class. They are decoded once, into a temporary file."""

import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from modspec.diagnostics import UsageError
from modspec.shapes import TensorType
from modspec.training.data.batches import Batch, Data, Request, fingerprint, shuffled, split
from modspec.training.data.encodings import ImageEncoding, inherited
from modspec.training.data.fit import param_for
from modspec.training.data.tokens import TokenFile

_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}
_HELD_OUT_FOLDERS = ("val", "valid", "validation", "test")
_LONGEST_SIDE, _SURVEYED, _AT_ONCE = 224, 256, 256

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Images:
    """`folder/CLASS/*`, of which a tenth is held out, or `folder/train` beside `val` or `test`."""

    folder: str | os.PathLike[str]
    size: int | None = None
    """The side to scale and crop to, for a model that takes any. Default: the usual picture's."""

    def read(self, request: Request) -> Data:
        training_paths, held_out_paths = self._labelled()
        paths, labels = zip(*training_paths, *held_out_paths, strict=True)
        if held_out_paths:
            training = torch.arange(len(training_paths))
            held_out = len(training) + shuffled(len(held_out_paths))
        else:
            training, held_out = split(len(paths), self.folder)
        declared, encoding = request.model().input, inherited(request.encoding, ImageEncoding)
        classes = encoding.classes if encoding else sorted({label for _, label in training_paths})
        if unknown := set(labels) - set(classes):
            raise UsageError(f"{self.folder} has a class `{min(unknown)}` that is not trained on")
        if len(classes) < 2:
            raise UsageError(f"{self.folder} has only one class")

        sample = training[shuffled(len(training))[:_SURVEYED]].tolist()
        shape = (
            shape_of(encoding) if encoding else self._shape(declared, [paths[i] for i in sample])
        )
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        try:
            for some in decoded(paths, shape):
                file.write(some.data)
        finally:
            stored, length = TokenFile(file, np.uint8), int(np.prod(shape))

        def pixels(rows: Sequence[int]) -> Any:
            return stored.read([row * length for row in rows], length).reshape(-1, *shape)

        final = encoding or _encoding(classes, pixels(sample))
        numbers = {label: number for number, label in enumerate(classes)}
        targets = torch.tensor([numbers[label] for label in labels])

        def batch(rows: Tensor) -> Batch:
            return Batch((standardised(pixels(rows.tolist()), final),), (targets[rows],))

        return Data(
            batches=lambda order: map(batch, order.among(training)),
            held_out=[batch(held_out[: request.most_held_out])],
            fingerprint=fingerprint([stored.survey()[2], targets, final.model_dump_json()]),
            extremes=Batch((torch.zeros(2),), (torch.tensor([0, len(classes) - 1]),)),
            params={
                param_for(declared.axes[:1] if declared else (), "channels"): shape[0],
                "classes": len(classes),
            },
            encoding=final,
        )

    def _labelled(self) -> tuple[list[tuple[Path, str]], list[tuple[Path, str]]]:
        root = Path(self.folder)
        if not root.is_dir():
            raise UsageError(f"{root} is not a folder")
        others = [root / name for name in _HELD_OUT_FOLDERS if (root / name).is_dir()]
        if _subfolders(root / "train") and (others or len(_subfolders(root)) == 1):
            return _by_class(root / "train"), _by_class(others[0]) if others else []
        return _by_class(root), []

    def _shape(self, declared: TensorType | None, sample: Sequence[Path]) -> Shape:
        if declared and (declared.kind != "image" or len(declared.axes) != 3):
            raise UsageError(f"the model takes {declared}, not image[channels, height, width]")
        pictures = [(each.size, Image.getmodebase(each.mode)) for each in map(_opened, sample)]
        channels = 1 if all(base == "L" for _, base in pictures) else 3
        if declared and not param_for(declared.axes[:1], ""):
            channels = declared.channels
        if channels not in (1, 3):
            raise UsageError(f"pictures have 1 or 3 channels, and the model takes {channels}")
        usual = [statistics.median_low(size[axis] for size, _ in pictures) for axis in (1, 0)]
        shrink = min(1, _LONGEST_SIDE / max(usual))
        height, width = (
            int(axis) if isinstance(axis, int) else self.size or max(1, round(side * shrink))
            for axis, side in zip(
                declared.axes[1:] if declared else (None, None), usual, strict=True
            )
        )
        if self.size and (height, width) != (self.size, self.size):
            raise UsageError(f"the model takes {declared}, so set the size with its params")
        return int(channels), height, width


def pictures_in(folder: Path) -> list[Path]:
    """A file stands for itself."""
    if not folder.is_dir():
        return [folder]
    found = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    return sorted(p for p in found if not any(map(_is_hidden, p.relative_to(folder).parts)))


def shape_of(encoding: ImageEncoding) -> Shape:
    return len(encoding.mean), encoding.height, encoding.width


def decoded(paths: Sequence[Path], shape: Shape) -> Iterator[Any]:
    """Some pictures at a time, as bytes of that shape."""

    def fitted(path: Path) -> Any:
        picture = _opened(path, shape[1:]).convert("L" if shape[0] == 1 else "RGB")
        cropped = ImageOps.fit(picture, (shape[2], shape[1]))
        return np.atleast_3d(np.asarray(cropped)).transpose(2, 0, 1)

    with ThreadPoolExecutor() as pool:
        for start in tqdm(range(0, len(paths), _AT_ONCE), "pictures", leave=False, disable=None):
            yield np.ascontiguousarray(list(pool.map(fitted, paths[start : start + _AT_ONCE])))


def standardised(pixels: Any, encoding: ImageEncoding) -> Tensor:
    mean, deviation = torch.tensor([encoding.mean, encoding.deviation])[..., None, None]
    return torch.from_numpy(pixels).sub(mean).div_(deviation)


def _encoding(classes: Sequence[str], pixels: Any) -> ImageEncoding:
    deviation, mean = torch.std_mean(torch.from_numpy(pixels).float(), (0, 2, 3))
    return ImageEncoding(
        classes=tuple(classes),
        height=pixels.shape[2],
        width=pixels.shape[3],
        # Rounded, so that the number of threads makes no difference.
        mean=tuple(round(each, 1) for each in mean.tolist()),
        deviation=tuple(max(round(each, 1), 1.0) for each in deviation.tolist()),
    )


def _opened(path: Path, least: tuple[int, ...] = (_LONGEST_SIDE,)) -> Image.Image:
    """Upright, in 8 bits a channel, and on white where it is transparent."""
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * max(least),) * 2)  # A JPEG decodes faster at a smaller scale.
            picture = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, Image.DecompressionBombError) as failure:
        raise UsageError(f"cannot read the picture {path}: {failure}") from None
    if picture.mode.startswith("I"):
        return Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        flat = Image.alpha_composite(white, picture.convert("RGBA"))
        return flat.convert("L" if Image.getmodebase(picture.mode) == "L" else "RGB")
    return picture


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir() and not _is_hidden(path.name))


def _by_class(folder: Path) -> list[tuple[Path, str]]:
    found = [(path, each.name) for each in _subfolders(folder) for path in pictures_in(each)]
    if not found:
        raise UsageError(f"{folder} needs a folder for each class, with its pictures inside")
    return found
