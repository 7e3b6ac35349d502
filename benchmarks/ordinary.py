"""The models that the suite's baselines train, written without modspec."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from by_hand import HEAD_WIDTH, conv, rotate


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def dense(inputs: int, outputs: int, *, zero: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=0 if zero else math.sqrt(0.33 / inputs))
    return layer


class Block(nn.Module):
    """Pre-norm, with normalised q and k, rotary positions, and branches that start at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v = dense(width, width), dense(width, width), dense(width, width)
        self.out = dense(width, width, zero=True)
        self.up, self.down = dense(width, 4 * width), dense(4 * width, width, zero=True)

    def forward(self, x: Tensor) -> Tensor:
        h, half = norm(x), HEAD_WIDTH // 2
        q, k, v = (
            f(h).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        angles = torch.arange(x.shape[1])[:, None] * 1e4 ** (-torch.arange(half) / half)
        q, k = (rotate(norm(each), angles.cos(), angles.sin()) for each in (q, k))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(norm(x))))


def gpt(vocab: int, width: int, depth: int) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(vocab, width),
        *(Block(width) for _ in range(depth)),
        nn.RMSNorm(width, eps=1e-6, elementwise_affine=False),
        dense(width, vocab, zero=True),
    )


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def resnet() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width in itertools.pairwise((1, 16, 32, 64)):
        layers.append(conv(inputs, width, stride=1 if inputs == 1 else 2))
        halves = [[nn.BatchNorm2d(width), nn.ReLU(), conv(width, width)] for _ in range(2)]
        layers.append(Residual(*halves[0], *halves[1]))
    pooling = nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pooling, nn.Linear(64, 10))


def mlp(*widths: int, bottleneck: int | None = None) -> nn.Module:
    """GELU follows every layer but the last, and the one of width `bottleneck`."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), *[nn.GELU()] * (outputs != bottleneck)]
    return nn.Sequential(*layers[:-1])
