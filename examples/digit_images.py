"""scikit-learn's 8 by 8 handwritten digits, with a quarter held out."""

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor


class Digits(NamedTuple):
    images: Tensor
    """[count, 1, 8, 8], from 0 to 1."""
    classes: Tensor

    def sample(self, count: int, generator: torch.Generator | None = None) -> "Digits":
        rows = torch.randperm(len(self.images), generator=generator)[:count]
        return Digits(self.images[rows], self.classes[rows])


def _split() -> tuple[Digits, Digits]:
    digits = load_digits()
    images, classes = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    held_out, training = order.tensor_split([len(order) // 4])
    return Digits(images[training], classes[training]), Digits(images[held_out], classes[held_out])


TRAINING, HELD_OUT = _split()


def batch(size: int, generator: torch.Generator, held_out: bool) -> Digits:
    """For `modspec sweep --function examples/digit_images.py:batch`."""
    return (HELD_OUT if held_out else TRAINING).sample(size, generator)
