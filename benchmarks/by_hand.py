"""examples/gpt.mod and examples/resnet.mod, as a person would write them in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH, LONGEST = 32, 1024


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 21 * width // 8
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = norm(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = rotate(norm(q), cos, sin), rotate(norm(k), cos, sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=8 / HEAD_WIDTH)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        h = norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class GPT(nn.Module):
    def __init__(self, vocab: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.shift = nn.Conv1d(width, width, 3, groups=width, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocab, bias=False)
        angles = torch.arange(LONGEST)[:, None] * 1e4 ** (
            -torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH
        )
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x, length = self.embed(tokens), tokens.shape[1]
        x = x + self.shift(F.pad(x.mT, (2, 0))).mT
        for block in self.blocks:
            x = block(x, self.cos[:length], self.sin[:length])
        return self.head(norm(x))


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def activation(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width, affine=False), nn.ReLU()]


class ConvBlock(nn.Sequential):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__(conv(width, width), *activation(width))
        self.depth = depth

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) / self.depth


class ResNet(nn.Module):
    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv(channels, width),
            *activation(width),
            *(ConvBlock(width, depth) for _ in range(depth)),
            conv(width, 2 * width),
            nn.MaxPool2d(2),
            *activation(2 * width),
            *(ConvBlock(2 * width, depth) for _ in range(depth)),
        )
        self.head = nn.Linear(2 * width, 10, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images).mean((2, 3)))
