"""A small real task for each of six architectures, on scikit-learn's digits or Python's manual."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from digit_images import HELD_OUT, TRAINING

CONTEXT, VOCAB, HIDDEN = 64, 128, 0  # `HIDDEN` is the token that stands for a masked one.
NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
CAPTIONS = ["{}", "a {}", "the digit {}", "a handwritten {}"]

Batch = tuple[tuple[Tensor, ...], Callable[..., Tensor]]
"""The model's inputs, and its loss as a function of its outputs."""


class Task(NamedTuple):
    draw: Callable[[Generator, bool], Batch]
    """A batch for training, or if asked a held-out one."""
    params: dict[str, int]


@functools.cache
def manual(held_out: bool) -> Tensor:
    """Every window of nine tenths of the text, or of the rest."""
    tokens = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    cut = len(tokens) * 9 // 10
    return (tokens[cut:] if held_out else tokens[:cut]).unfold(0, CONTEXT + 1, 1)


@functools.cache
def digits() -> tuple[Tensor, Tensor, Tensor]:
    """Images of RMS about 1, their classes, and which of them are held out."""
    images, classes = map(torch.cat, zip(TRAINING, HELD_OUT, strict=True))
    return 2 * images - 1, classes, torch.arange(len(classes)) >= len(TRAINING.classes)


def some(count: int, random: Generator, *columns: Tensor) -> list[Tensor]:
    rows = torch.randint(len(columns[0]), (count,), generator=random)
    return [column[rows] for column in columns]


def some_digits(count: int, random: Generator, held_out: bool) -> list[Tensor]:
    images, classes, is_held_out = digits()
    return some(count, random, images[is_held_out == held_out], classes[is_held_out == held_out])


def next_character(random: Generator, held_out: bool) -> Batch:
    [windows] = some(12, random, manual(held_out))
    return (windows[:, :-1],), lambda logits: F.cross_entropy(logits.mT, windows[:, 1:])


def masked_characters(random: Generator, held_out: bool) -> Batch:
    """BERT's two losses: fill in 15% of the text, and say whether its second half follows on."""
    text, other = (some(16, random, manual(held_out))[0][:, 1:] for _ in range(2))
    segments = (torch.arange(CONTEXT) >= CONTEXT // 2).long().expand_as(text)
    is_swapped = torch.randint(2, (len(text),), generator=random)
    text = torch.where(segments * is_swapped[:, None] > 0, other, text)
    is_masked = torch.rand(text.shape, generator=random) < 0.15
    keep = torch.arange(CONTEXT) < torch.randint(48, CONTEXT + 1, (len(text), 1), generator=random)

    def loss(outputs: tuple[Tensor, Tensor]) -> Tensor:
        filled = F.cross_entropy(outputs[0][is_masked & keep], text[is_masked & keep])
        return filled + F.cross_entropy(outputs[1], is_swapped)

    return (text.masked_fill(is_masked, HIDDEN), segments, keep), loss


def denoising(random: Generator, held_out: bool) -> Batch:
    """Flow matching: from a blend of a digit and noise, predict the way from one to the other."""
    images, classes = some_digits(48, random, held_out)
    noise = torch.randn(images.shape, generator=random)
    level = torch.rand(len(images), 1, generator=random)
    blend = images.lerp(noise, level[..., None, None])
    return (blend, level, classes), lambda velocity: F.mse_loss(velocity, noise - images)


def captions(random: Generator, held_out: bool) -> Batch:
    """Match each digit with the captions that name it."""
    images, classes = some_digits(32, random, held_out)
    forms = torch.randint(len(CAPTIONS), classes.shape, generator=random)
    texts = (
        CAPTIONS[form].format(NAMES[digit]) for form, digit in zip(forms, classes, strict=True)
    )
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(list(t.encode())) for t in texts], True)
    is_match = classes[:, None] == classes

    def loss(logits: Tensor) -> Tensor:
        each_way = (logits[..., 0].softmax(axis).mul(is_match).sum(axis) for axis in (0, 1))
        return -torch.cat(list(each_way)).log().mean()

    return (images, tokens, tokens > 0), loss


@functools.cache
def neighbours() -> Tensor:
    """An edge from each digit to the five that look most like it."""
    pixels = digits()[0].flatten(1)
    nearest = torch.cdist(pixels, pixels).topk(6, largest=False).indices[:, 1:]
    return torch.zeros(len(pixels), len(pixels), dtype=torch.bool).scatter_(1, nearest, True)


def nodes(random: Generator, held_out: bool) -> Batch:
    """Classify the digits of a random subgraph, each with most of its pixels blanked out."""
    images, classes, is_held_out = digits()
    rows = torch.randperm(len(images), generator=random)[:600]
    pixels = images[rows].flatten(1) * (torch.rand(len(rows), 64, generator=random) < 0.25)
    scored = is_held_out[rows] == held_out

    def loss(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits[0, scored], classes[rows][scored])

    return (pixels[None], neighbours()[rows][:, rows][None]), loss


TASKS = {
    "moe": Task(next_character, {"vocab": VOCAB}),
    "recurrent": Task(next_character, {"vocab": VOCAB}),
    "bert": Task(masked_characters, {"vocab": VOCAB}),
    "dit": Task(denoising, {}),
    "clip": Task(captions, {"vocab": VOCAB}),
    "gnn": Task(nodes, {}),
}
