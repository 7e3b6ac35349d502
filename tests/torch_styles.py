"""More modules, each in the style of a well-known code base, with example inputs."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, dim, eps=1e-5):
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(dim))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).type_as(
            x
        ) * self.weight


class GroupedAttention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.wq, self.wo = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.wk, self.wv = (nn.Linear(dim, dim // 2, bias=False) for _ in "kv")

    def forward(self, x, turns, mask):
        def rotated(each):
            pairs = torch.view_as_complex(each.float().reshape(*each.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * turns[None, :, None]).flatten(3).type_as(each)

        def repeated(each):
            return each[:, :, :, None].expand(-1, -1, -1, 2, -1).reshape(*each.shape[:2], 4, -1)

        batch, time, _ = x.shape
        q = rotated(self.wq(x).view(batch, time, 4, -1)).transpose(1, 2)
        k = repeated(rotated(self.wk(x).view(batch, time, 2, -1))).transpose(1, 2)
        v = repeated(self.wv(x).view(batch, time, 2, -1)).transpose(1, 2)
        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(q.shape[-1]) + mask
        mixed = torch.matmul(F.softmax(scores.float(), dim=-1).type_as(q), v)
        return self.wo(mixed.transpose(1, 2).contiguous().view(batch, time, -1))


class LlamaBlock(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.attention, self.attention_norm, self.ffn_norm = (
            GroupedAttention(dim),
            RMSNorm(dim),
            RMSNorm(dim),
        )
        self.w1, self.w3 = (nn.Linear(dim, 3 * dim, bias=False) for _ in range(2))
        self.w2 = nn.Linear(3 * dim, dim, bias=False)

    def forward(self, x, turns, mask):
        h = x + self.attention(self.attention_norm(x), turns, mask)
        normed = self.ffn_norm(h)
        return h + self.w2(F.silu(self.w1(normed)) * self.w3(normed))


class ComplexLlama(nn.Module):
    """Rotary positions by complex numbers, and grouped heads."""

    def __init__(self, dim=32):
        super().__init__()
        self.tok_embeddings, self.output = nn.Embedding(50, dim), nn.Linear(dim, 50, bias=False)
        self.layers, self.norm = nn.ModuleList(LlamaBlock(dim) for _ in range(2)), RMSNorm(dim)
        angles = torch.outer(torch.arange(64.0), 500000 ** (-torch.arange(0, 8, 2) / 8))
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, tokens):
        h, time = self.tok_embeddings(tokens), tokens.shape[1]
        mask = torch.triu(torch.full((time, time), float("-inf")), diagonal=1).type_as(h)
        for layer in self.layers:
            h = layer(h, self.turns[:time], mask)
        return self.output(self.norm(h)).float()


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.conv2, self.bn2 = (
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        squeeze, excite = nn.Conv2d(outputs, 4, 1), nn.Conv2d(4, outputs, 1)
        self.se = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, nn.Sigmoid())
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out = out * self.se(out)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class SEResNet(nn.Module):
    """With operations in place, as torchvision has them."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8)
        self.maxpool, self.fc = nn.MaxPool2d(3, 2, 1), nn.Linear(16, 5)
        self.layer1 = nn.Sequential(BasicBlock(8, 8, 1), BasicBlock(8, 8, 1))
        self.layer2 = nn.Sequential(BasicBlock(8, 16, 2), BasicBlock(16, 16, 1))

    def forward(self, x):
        x = self.layer2(self.layer1(self.maxpool(F.relu(self.bn1(self.conv1(x)), inplace=True))))
        return self.fc(torch.flatten(F.adaptive_avg_pool2d(x, (1, 1)), 1))


class PreNormResidual(nn.Module):
    def __init__(self, dim, fn):
        super().__init__()
        self.fn, self.norm = fn, nn.LayerNorm(dim)

    def forward(self, x):
        return self.fn(self.norm(x)) + x


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mixer(dim=24, patches=16):
    """All in one `Sequential`, with positions mixed by a convolution of size 1."""

    def mlp(size, dense):
        return nn.Sequential(
            dense(size, 2 * size), nn.GELU(), nn.Dropout(0.1), dense(2 * size, size)
        )

    def cut(x):
        return x.reshape(-1, 3, 4, 4, 4, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 16, 48)

    blocks = (
        nn.Sequential(
            PreNormResidual(dim, mlp(patches, lambda a, b: nn.Conv1d(a, b, 1))),
            PreNormResidual(dim, mlp(dim, nn.Linear)),
        )
        for _ in range(3)
    )
    ending = nn.LayerNorm(dim), Lambda(lambda x: x.mean(1)), nn.Linear(dim, 10)
    return nn.Sequential(Lambda(cut), nn.Linear(48, dim), *blocks, *ending)


class Translator(nn.Module):
    """`nn.Transformer` with time first, fixed positions, and padding found from the tokens."""

    def __init__(self, dim=16):
        super().__init__()
        self.source, self.target = nn.Embedding(20, dim), nn.Embedding(30, dim)
        self.transformer, self.generator = nn.Transformer(dim, 2, 2, 2, 32), nn.Linear(dim, 30)
        angles = torch.arange(100)[:, None] * torch.exp(
            -torch.arange(0, dim, 2) * math.log(1e4) / dim
        )
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).view(100, 1, dim))

    def forward(self, src, tgt):
        def embedded(table, tokens):
            return table(tokens.T) * math.sqrt(table.embedding_dim) + self.pe[: tokens.shape[1]]

        decoded = self.transformer(
            embedded(self.source, src),
            embedded(self.target, tgt),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(tgt.shape[1]),
            src_key_padding_mask=src == 0,
            memory_key_padding_mask=src == 0,
        )
        return self.generator(decoded).transpose(0, 1)


class AdaptiveBlock(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm, self.modulation = nn.LayerNorm(dim, 1e-6, False), nn.Linear(dim, 6 * dim)
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU("tanh"), nn.Linear(4 * dim, dim))
        nn.init.zeros_(self.modulation.weight)

    def forward(self, x, c):
        shift, scale, gate, shift2, scale2, gate2 = self.modulation(F.silu(c))[:, None].chunk(6, -1)
        qkv = self.qkv(self.norm(x) * (1 + scale) + shift).reshape(*x.shape[:2], 3, 4, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        weights = torch.einsum("b h i d, b h j d -> b h i j", q * q.shape[-1] ** -0.5, k).softmax(
            -1
        )
        x = x + gate * self.proj(torch.einsum("bhij,bhjd->bihd", weights, v).flatten(2))
        return x + gate2 * self.mlp(self.norm(x) * (1 + scale2) + shift2)


class DiT(nn.Module):
    """Conditioned by scales, shifts and gates, with `einsum` for attention and for the patches."""

    def __init__(self, dim=32):
        super().__init__()
        self.patches, self.labels = nn.Conv2d(3, dim, 2, 2), nn.Embedding(10, dim)
        self.pos = nn.Parameter(torch.randn(1, 16, dim), requires_grad=False)
        self.blocks, self.final = (
            nn.ModuleList(AdaptiveBlock(dim) for _ in range(2)),
            nn.Linear(dim, 12),
        )

    def forward(self, x, y):
        x, c = self.patches(x).flatten(2).transpose(1, 2) + self.pos, self.labels(y)
        for block in self.blocks:
            x = block(x, c)
        x = self.final(x).reshape(-1, 4, 4, 2, 2, 3)
        return torch.einsum("nhwpqc->nchpwq", x).reshape(-1, 3, 8, 8)


STYLES = {
    "llama": lambda: (ComplexLlama(), (torch.randint(50, (2, 9)),)),
    "se-resnet": lambda: (SEResNet(), (torch.randn(2, 3, 32, 32),)),
    "mixer": lambda: (mixer(), (torch.randn(2, 3, 16, 16),)),
    "translator": lambda: (Translator(), (torch.randint(1, 20, (3, 7)), torch.randint(30, (3, 5)))),
    "dit": lambda: (DiT(), (torch.randn(2, 3, 8, 8), torch.randint(10, (2,)))),
}
