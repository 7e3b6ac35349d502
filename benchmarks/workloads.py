"""The suite's six tasks, with the rates that were tuned for each baseline.

Debian's `dict-gcide` has the GNU Collaborative International Dictionary of English, and its
`dataset-fashion-mnist` has Zalando Research's Fashion-MNIST.
"""

import functools
import gzip
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ordinary

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
FASHION = Path("/usr/share/datasets/fashion-mnist")
CONTEXT = 64

Data = list[tuple[Tensor, Tensor]]
"""Inputs and targets: for training, and then held out."""


@dataclass(frozen=True)
class Workload:
    data: Callable[[], Data]
    loss: Callable[[Tensor, Tensor], Tensor]
    steps: int
    batch_size: int
    model: Callable[[], nn.Module]
    spec: Path
    adamw_lr: float
    muon_lr: float
    side_lr: float
    """Of the AdamW that trains the last layer and the vectors beside Muon."""
    params: Mapping[str, int] = field(default_factory=dict)


def shifted(*parts: Tensor) -> Data:
    return [(windows[:, :-1], windows[:, 1:]) for windows in parts]


def plays(path: Path) -> Data:
    """Every window of the first nine tenths, and the rest cut into windows."""
    text = path.read_text(encoding="utf-8")
    numbers = {letter: number for number, letter in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([numbers[letter] for letter in text]), int(0.9 * len(text))
    return shifted(
        tokens[:cut].unfold(0, CONTEXT + 1, 1), tokens[cut:].unfold(0, CONTEXT + 1, CONTEXT)
    )


def dictionary(split: Callable[[str], Sequence[str]], vocab: int) -> Data:
    """One window in 20 is held out. All rare symbols are token 0."""
    with gzip.open(GCIDE) as file:
        text = file.read(12_000_000)[100_000:].decode("ascii", "ignore")
    symbols = split(re.sub(r"\s+", " ", text.replace("[1913 Webster]", "")))
    common = (symbol for symbol, _ in Counter(symbols).most_common(vocab - 1))
    numbers = {symbol: number for number, symbol in enumerate(common, 1)}
    windows = torch.tensor([numbers.get(s, 0) for s in symbols]).unfold(0, CONTEXT + 1, CONTEXT)
    return shifted(windows[torch.arange(len(windows)) % 20 > 0], windows[::20][:1500])


def clothes() -> Data:
    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

    parts = [(read(f"{p}-images-idx3", 16), read(f"{p}-labels-idx1", 8)) for p in ("train", "t10k")]
    return [(pixels.view(-1, 1, 28, 28) / 255, classes.long()) for pixels, classes in parts]


def surface() -> Data:
    points = 2 * torch.rand(210_000, 2, generator=torch.Generator().manual_seed(0)) - 1
    x, y = points[:, :1], points[:, 1:]
    heights = (9 * x * y + 4 * x).sin() * (7 * y).cos() + (x + y / 2).abs().sqrt()
    return [(points[:200_000], heights[:200_000]), (points[200_000:], heights[200_000:])]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def workloads(shakespeare: Path) -> dict[str, Workload]:
    def text(
        data: Callable[[], Data], steps: int, batch_size: int, rates: Sequence[float], **sizes: int
    ) -> Workload:
        model, spec = functools.partial(ordinary.gpt, **sizes), EXAMPLES / "gpt.mod"
        return Workload(data, cross_entropy, steps, batch_size, model, spec, *rates, sizes)

    def words(text: str) -> list[str]:
        return re.findall(r"[a-z]+|\S", text.lower())

    return {
        "characters": text(
            lambda: plays(shakespeare), 1000, 12, (6e-3, 0.06, 3e-3), vocab=65, width=128, depth=4
        ),
        "words": text(
            lambda: dictionary(words, 4096),
            800,
            16,
            (0.012, 0.05, 0.024),
            vocab=4096,
            width=96,
            depth=2,
        ),
        "long": text(
            lambda: dictionary(str, 96), 6000, 8, (6e-3, 0.02, 3e-3), vocab=96, width=64, depth=2
        ),
        "images": Workload(
            lambda: [(F.avg_pool2d(images, 2), classes) for images, classes in clothes()],
            cross_entropy,
            steps=800,
            batch_size=64,
            model=ordinary.resnet,
            spec=EXAMPLES / "resnet.mod",
            params={"width": 16, "stages": 3, "depth": 1},
            adamw_lr=4e-3,
            muon_lr=0.04,
            side_lr=0.01,
        ),
        "autoencoder": Workload(
            lambda: [(images.flatten(1), images.flatten(1)) for images, _ in clothes()],
            F.mse_loss,
            steps=1000,
            batch_size=128,
            model=lambda: ordinary.mlp(784, 256, 64, 16, 64, 256, 784, bottleneck=16),
            spec=HERE / "autoencoder.mod",
            adamw_lr=8e-3,
            muon_lr=0.04,
            side_lr=3e-3,
        ),
        "curve": Workload(
            surface,
            F.mse_loss,
            steps=2000,
            batch_size=256,
            model=lambda: ordinary.mlp(2, 96, 96, 96, 96, 1),
            spec=HERE / "curve.mod",
            adamw_lr=0.04,
            muon_lr=0.08,
            side_lr=0.03,
        ),
    }
