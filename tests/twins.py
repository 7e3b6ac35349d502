"""The models of `specs/ordinary`, written by hand in torch, and in more than one way."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Call(nn.Module):
    """A module from a function of itself and its inputs, and its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


class NormByHand(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.weight * centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def gelu_by_hand(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def rotated(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 1e4 ** (-torch.arange(half) / half)
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, width, *, rope, by_hand, fused):
        super().__init__()
        shapes = [3 * width] if fused else [width] * 3
        self.inputs = nn.ModuleList(linear(width, outputs) for outputs in shapes)
        self.out, self.rope, self.by_hand = linear(width, width), rope, by_hand

    def forward(self, x):
        parts = [layer(x) for layer in self.inputs]
        parts = parts if parts[1:] else parts[0].chunk(3, -1)
        q, k, v = (part.unflatten(-1, (-1, 16)).transpose(1, 2) for part in parts)
        q, k = (rotated(q), rotated(k)) if self.rope else (q, k)
        if self.by_hand:
            hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            mixed = (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def transformer(kind, width=64, depth=4, *, by_hand=False, fused=False, dropout=0.0, nest=False):
    """Its parameters come in the order of the spec's weights, apart from a tied table."""

    def norm():
        if kind == "postnorm":
            return nn.LayerNorm(width, elementwise_affine=False)
        return NormByHand(width) if by_hand else nn.LayerNorm(width, bias=False)

    def mlp():
        if kind == "tied":
            sides = {"gate": linear(width, 3 * width), "up": linear(width, 3 * width)}
            down = linear(3 * width, width)
            return Call(lambda s, x: s.down(F.silu(s.gate(x)) * s.up(x)), **sides, down=down)
        gelu = Call(lambda _, x: gelu_by_hand(x)) if by_hand else nn.GELU()
        activation = nn.ReLU() if kind == "postnorm" else gelu
        return nn.Sequential(linear(width, 4 * width), activation, linear(4 * width, width))

    def residual(branch, rate):
        if kind == "postnorm":
            layers = {"branch": branch, "drop": nn.Dropout(rate), "norm": norm()}
            return Call(lambda s, x: s.norm(x + s.drop(s.branch(x))), **layers)
        branch = nn.Sequential(norm(), branch, nn.Dropout(rate))
        return Call(lambda s, x: s.branch(x) + x, branch=branch)

    embed = table = nn.Embedding(65, width)
    if kind == "prenorm":
        tables = {"tokens": table, "places": nn.Embedding(64, width)}
        embed = Call(lambda s, x: s.tokens(x) + s.places(torch.arange(x.shape[1])), **tables)
    blocks = nn.Sequential()
    for number in range(depth):
        attention = Attention(width, rope=kind != "prenorm", by_hand=by_hand, fused=fused)
        pair = [residual(branch, dropout * number / depth) for branch in (attention, mlp())]
        blocks = nn.Sequential(blocks, *pair) if nest else blocks.extend(nn.Sequential(*pair))
    last, head = nn.Identity() if kind == "postnorm" else norm(), linear(width, 65)
    if kind == "tied":
        head.weight = table.weight
    return nn.Sequential(embed, blocks, last, head)
