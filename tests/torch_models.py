"""Modules as people write them in torch, each with example inputs."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class CausalSelfAttention(nn.Module):
    def __init__(self, width, heads, dropout, fused):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attn_dropout, self.resid_dropout = nn.Dropout(dropout), nn.Dropout(dropout)
        self.heads, self.fused = heads, fused
        self.register_buffer("bias", torch.ones(64, 64).tril().view(1, 1, 64, 64))

    def forward(self, x):
        batch, time, width = x.size()
        q, k, v = (
            each.view(batch, time, self.heads, -1).transpose(1, 2)
            for each in self.c_attn(x).split(width, dim=2)
        )
        if self.fused:
            dropout = self.attn_dropout.p if self.training else 0
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        else:
            logits = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            logits = logits.masked_fill(self.bias[:, :, :time, :time] == 0, float("-inf"))
            y = self.attn_dropout(F.softmax(logits, dim=-1)) @ v
        return self.resid_dropout(self.c_proj(y.transpose(1, 2).contiguous().view(x.shape)))


class MLP(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.c_fc, self.gelu = nn.Linear(width, 4 * width), nn.GELU()
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, x):
        return self.c_proj(self.gelu(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, width, *attention):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(width), CausalSelfAttention(width, *attention)
        self.ln_2, self.mlp = nn.LayerNorm(width), MLP(width)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class NanoGPT(nn.Module):
    """In nanoGPT's style: fused q, k and v, a tied head, and the loss inside."""

    def __init__(self, vocab=65, width=32, depth=3, dropout=0.0, fused=True):
        super().__init__()
        blocks = (Block(width, width // 16, dropout, fused) for _ in range(depth))
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(vocab, width),
                "wpe": nn.Embedding(64, width),
                "drop": nn.Dropout(dropout),
                "h": nn.ModuleList(blocks),
                "ln_f": nn.LayerNorm(width),
            }
        )
        self.lm_head = nn.Linear(width, vocab, bias=False)
        self.transformer.wte.weight = self.lm_head.weight
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                shrunk = math.sqrt(2 * depth) if name.endswith("c_proj.weight") else 1
                nn.init.normal_(weight, std=0.02 / shrunk)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, idx, targets=None):
        parts = self.transformer
        x = parts.drop(parts.wte(idx) + parts.wpe(torch.arange(idx.size(1), device=idx.device)))
        for block in parts.h:
            x = block(x)
        logits = self.lm_head(parts.ln_f(x))
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


class ViT(nn.Module):
    def __init__(self, width=32, norm_first=True):
        super().__init__()
        self.patch = nn.Conv2d(3, width, 4, stride=4)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.randn(1, 17, width) * 0.02)
        layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, activation="gelu", batch_first=True, norm_first=norm_first
        )
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, images):
        x = self.patch(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], dim=1) + self.pos_embed
        return self.head(self.norm(self.encoder(x)[:, 0]))


class ResBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(4, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(4, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.time = nn.Linear(32, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, time):
        h = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.conv2(F.silu(self.norm2(h))) + self.skip(x)


class UNet(nn.Module):
    """A denoiser, with a sinusoidal embedding of the step."""

    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 32))
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        pairs = list(zip(widths, widths[1:], strict=False))  # noqa: RUF007
        self.down = nn.ModuleList(ResBlock(a, b) for a, b in pairs)
        self.middle = ResBlock(widths[-1], widths[-1])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, b, 2, stride=2) for _, b in pairs[::-1])
        self.up = nn.ModuleList(ResBlock(2 * b, a) for a, b in pairs[::-1])
        self.out = nn.Sequential(nn.GroupNorm(4, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 1))

    def forward(self, x, step):
        angles = step[:, None].float() * torch.exp(-torch.arange(8) * 1.15)[None]
        time = self.time(torch.cat([angles.sin(), angles.cos()], -1))
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x := block(x, time))
            x = F.max_pool2d(x, 2)
        x = self.middle(x, time)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1), time)
        return self.out(x)


def tokens(length=12, vocab=50):
    return torch.randint(vocab, (4, length))


MODELS = {
    "nanogpt": lambda: (NanoGPT(), (tokens(), tokens())),
    "nanogpt-by-hand": lambda: (NanoGPT(dropout=0.1, fused=False), (tokens(),)),
    "vit": lambda: (ViT(), (torch.randn(1, 3, 16, 16),)),
    "vit-post-norm": lambda: (ViT(norm_first=False), (torch.randn(3, 3, 16, 16),)),
    "unet": lambda: (UNet(), (torch.randn(2, 3, 8, 8), torch.randint(100, (2,)))),
}
