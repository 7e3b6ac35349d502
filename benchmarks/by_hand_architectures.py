"""The six models of examples/train_architecture.py, as a person would write them in PyTorch.

Each has its parameters in the order of the generated model's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from by_hand import LONGEST, norm, rotate


def dense(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, width: int, head: int, scale: float, *, causal: bool, rope: bool) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (dense(width, width) for _ in range(4))
        self.head, self.scale, self.causal, self.rope = head, scale / head, causal, rope
        angles = torch.arange(LONGEST)[:, None] * 1e4 ** (-torch.arange(0, head, 2) / head)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        q, k, v = (
            f(x).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = norm(q), norm(k)
        if self.rope:
            q, k = (rotate(each, *self.turns[:, : x.shape[1]]) for each in (q, k))
        mask = None if keep is None else keep[:, None, None]
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal, scale=self.scale)
        return self.out(y.transpose(1, 2).flatten(2))


def mlp(width: int) -> nn.Module:
    return nn.Sequential(dense(width, 4 * width), nn.GELU(), dense(4 * width, width))


class Block(nn.Module):
    def __init__(self, mixer: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.mixer, self.mlp = mixer, mlp

    def forward(self, x: Tensor, *keep: Tensor) -> Tensor:
        x = x + self.mixer(norm(x), *keep)
        return x + self.mlp(norm(x))


def language_model(vocab: int, width: int, blocks: list[nn.Module]) -> nn.Module:
    final = nn.RMSNorm(width, elementwise_affine=False)
    return nn.Sequential(nn.Embedding(vocab, width), *blocks, final, dense(width, vocab))


class Mixture(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = dense(width, count)
        self.experts = nn.ParameterList(torch.empty(count, width, width) for _ in range(3))
        self.gate, self.up, self.down = (dense(width, width) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        logits, chosen = self.router(tokens).topk(2)
        order = chosen.flatten().argsort()
        groups = tokens[order // 2].split(chosen.flatten().bincount().tolist())
        outputs = [
            F.linear(F.silu(F.linear(rows, gate)) * F.linear(rows, up), down)
            for rows, gate, up, down in zip(groups, *self.experts, strict=False)
        ]
        weighted = torch.cat(outputs) * logits.softmax(-1).flatten()[order, None]
        common = self.down(F.silu(self.gate(tokens)) * self.up(tokens))
        return common.index_add(0, order // 2, weighted).view_as(x)


def moe(vocab: int, width: int) -> nn.Module:
    mixers = (Attention(width, 32, 8, causal=True, rope=True) for _ in range(2))
    return language_model(vocab, width, [Block(each, Mixture(width, 8)) for each in mixers])


class Recurrence(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.value = dense(width, width), dense(width, width)
        self.shift = nn.Conv1d(width, width, 4, groups=width, bias=False)
        self.keep, self.out = nn.Linear(width, width), dense(width, width)

    def forward(self, x: Tensor) -> Tensor:
        values = self.shift(F.pad(self.value(x).mT, (3, 0))).mT
        kept = torch.sigmoid(1 + self.keep(values))
        states = [torch.zeros_like(values[:, 0])]
        for gate, added in zip(kept.unbind(1), ((1 - kept) * values).unbind(1), strict=True):
            states.append(torch.addcmul(added, gate, states[-1]))
        return self.out(F.gelu(self.gate(x)) * torch.stack(states[1:], 1))


def recurrent(vocab: int, width: int) -> nn.Module:
    return language_model(vocab, width, [Block(Recurrence(width), mlp(width)) for _ in range(2)])


def encoder(width: int, head: int, scale: float, *, rope: bool) -> nn.ModuleList:
    mixers = (Attention(width, head, scale, causal=False, rope=rope) for _ in range(2))
    return nn.ModuleList(Block(each, mlp(width)) for each in mixers)


class BERT(nn.Module):
    def __init__(self, vocab: int, width: int) -> None:
        super().__init__()
        self.words, self.sentences = nn.Embedding(vocab, width), nn.Embedding(2, width)
        self.blocks, self.head = encoder(width, 32, 8, rope=True), dense(width, vocab)
        self.classifier = nn.Sequential(dense(width, width), nn.Tanh(), dense(width, 2))

    def forward(self, tokens: Tensor, segments: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        x = self.words(tokens) + self.sentences(segments)
        for block in self.blocks:
            x = block(x, keep)
        x = norm(x)
        return self.head(x), self.classifier(x[:, 0])


def patches(images: Tensor, size: int) -> Tensor:
    return F.pixel_unshuffle(images, size).flatten(2).mT


class CLIP(nn.Module):
    def __init__(self, vocab: int, width: int) -> None:
        super().__init__()
        self.embed, self.positions = dense(16, width), nn.Embedding(4, width)
        self.token = nn.ParameterList([torch.empty(width)])
        self.vision, self.from_vision = encoder(width, 16, 4, rope=False), dense(width, width)
        self.letters = nn.Embedding(vocab, width)
        self.text, self.from_text = encoder(width, 16, 4, rope=True), dense(width, width)
        self.temperature = nn.ParameterList([torch.empty(1)])

    def forward(self, images: Tensor, captions: Tensor, keep: Tensor) -> Tensor:
        x, y = self.embed(patches(images, 4)) + self.positions.weight, self.letters(captions)
        x = torch.cat([self.token[0].expand(len(x), 1, -1), x], 1)
        for seeing, reading in zip(self.vision, self.text, strict=True):
            x, y = seeing(x), reading(y, keep)
        y = (y * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)
        x, y = norm(self.from_vision(norm(x[:, 0]))), norm(self.from_text(norm(y)))
        return (self.temperature[0] * x @ y.T / x.shape[1])[..., None]


class AdaNorm(nn.Module):
    def __init__(self, width: int, inner: nn.Module) -> None:
        super().__init__()
        self.scale, self.shift, self.inner = dense(width, width), dense(width, width), inner

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.inner(norm(x) * (1 + self.scale(condition)) + self.shift(condition))


class DiT(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.waves, self.time = nn.Linear(1, width), dense(width, width)
        self.kind = nn.Embedding(10, width)
        self.embed, self.positions = dense(4, width), nn.Embedding(16, width)
        pairs = ((Attention(width, 16, 4, causal=False, rope=False), mlp(width)) for _ in range(2))
        self.branches = nn.ModuleList(AdaNorm(width, each) for pair in pairs for each in pair)
        self.head = AdaNorm(width, dense(width, 4))

    def forward(self, images: Tensor, level: Tensor, label: Tensor) -> Tensor:
        condition = norm(self.time(torch.sin(4 * self.waves(level))) + self.kind(label))[:, None]
        x = self.embed(patches(images, 2)) + self.positions.weight
        for branch in self.branches:
            x = x + branch(x, condition)
        return F.pixel_shuffle(self.head(x, condition).mT.unflatten(2, (4, 4)), 2)


class GNN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = dense(64, width)
        self.layers = nn.ModuleList(
            nn.ModuleList(dense(width, width) for _ in range(3)) for _ in range(2)
        )
        self.head = dense(width, 10)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        weights = edges.float()
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1)
        x = self.embed(nodes)
        for own, others, out in self.layers:
            h = norm(x)
            x = x + out(F.gelu(own(h) + others(weights @ h)))
        return self.head(norm(x))


MODELS = {"moe": moe, "recurrent": recurrent, "bert": BERT, "dit": DiT, "clip": CLIP, "gnn": GNN}
