"""Whether the best rate of other libraries' models holds as they grow, under `adopt`.

Each starts from its library's own initialisation. The ViT needs `timm`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

import modspec
from measures import best_in_bold, heading
from workloads import Data, clothes, cross_entropy, plays

RATES = (0.15, 0.3, 0.6, 1.2, 2.4)
VOCAB, HELD_OUT = 65, {"llama": 600, "lstm": 600, "vit": 3000}


def llama(width: int, depth: int) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    config = transformers.LlamaConfig(vocab_size=VOCAB, num_attention_heads=width // 16, **sizes)
    return transformers.LlamaForCausalLM(config)


def vit(width: int, depth: int) -> nn.Module:
    import timm

    sizes = {"img_size": 28, "patch_size": 7, "in_chans": 1, "num_classes": 10, "depth": depth}
    return timm.create_model(
        "vit_tiny_patch16_224", embed_dim=width, num_heads=width // 16, **sizes
    )


class Lstm(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, width), nn.Linear(width, VOCAB)
        self.lstm = nn.LSTM(width, width, depth, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0])


class Job(NamedTuple):
    build: Callable[[int, int], nn.Module]
    batch_size: int
    deepest: int


JOBS = {"llama": Job(llama, 12, 12), "vit": Job(vit, 32, 12), "lstm": Job(Lstm, 12, 4)}


def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    outputs = model(inputs)
    return cross_entropy(getattr(outputs, "logits", outputs), targets)


def trained(model: nn.Module, data: Data, batch_size: int, rate: float, steps: int) -> float:
    (inputs, targets), held_out = data
    order = torch.Generator().manual_seed(0)

    def batch_loss() -> Tensor:
        rows = torch.randint(len(inputs), (batch_size,), generator=order)
        return loss(model, inputs[rows], targets[rows])

    modspec.minimize(modspec.adopt(model, (inputs[:2],), lr=rate), batch_loss, steps)
    return loss(model.eval().requires_grad_(False), *held_out).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--dry-run", action="store_true", help="one small size, to test this")
    options = parser.parse_args()
    torch.set_num_threads(1)

    heading("Held-out loss at each rate", "Model", "Width", "Depth", *map(str, RATES), "Cost")
    for name in options.models:
        build, batch_size, deepest = JOBS[name]
        if name == "vit":
            training, held_out = (((x - 0.286) / 0.353, y) for x, y in clothes())
        else:
            training, held_out = plays(options.text)
        data, best = [training, tuple(part[: HELD_OUT[name]] for part in held_out)], None
        for width, depth in [(16, 1)] if options.dry_run else [(32, 2), (192, 2), (32, deepest)]:
            losses = []
            for rate in RATES:
                torch.manual_seed(0)
                losses.append(trained(build(width, depth), data, batch_size, rate, options.steps))
            best = losses.index(min(losses)) if best is None else best
            cells = f"{best_in_bold(losses)} | {losses[best] - min(losses):.3f}"
            print(f"| `{name}` | {width} | {depth} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
