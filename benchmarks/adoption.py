"""Whether the best rate of an adopted GPT holds over an eightfold range of width and of depth."""

import argparse
import functools
import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

import modspec
import ordinary
from measures import best_in_bold, heading
from workloads import HERE, plays

RATES = (0.075, 0.15, 0.3, 0.6, 1.2, 2.4)
SIZES = ((32, 2), (256, 2), (32, 16))
MODELS = {
    "ordinary": ordinary.gpt,
    "nanogpt": runpy.run_path(str(HERE.parent / "tests" / "torch_models.py"))["NanoGPT"],
}


def loss(model: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    outputs = model(inputs)
    return F.cross_entropy((outputs[0] if isinstance(outputs, tuple) else outputs).mT, targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dry-run", action="store_true", help="one small size, to test this")
    options = parser.parse_args()
    torch.set_num_threads(1)
    (inputs, targets), held_out = plays(options.text)

    def batch_loss(model: torch.nn.Module, order: torch.Generator) -> torch.Tensor:
        rows = torch.randint(len(inputs), (12,), generator=order)
        return loss(model, inputs[rows], targets[rows])

    def trained(name: str, width: int, depth: int, rate: float) -> float:
        torch.manual_seed(0)
        model = MODELS[name](int(inputs.max()) + 1, width, depth)
        optimizer = modspec.adopt(model, (inputs[:2],), lr=rate)
        order = torch.Generator().manual_seed(0)
        modspec.minimize(optimizer, functools.partial(batch_loss, model, order), options.steps)
        return loss(model.requires_grad_(False), *(part[:512] for part in held_out)).item()

    heading("Held-out loss at each rate", "Model", "Width", "Depth", *map(str, RATES))
    for name in options.models:
        for width, depth in [(32, 1)] if options.dry_run else SIZES:
            losses = [trained(name, width, depth, rate) for rate in RATES]
            print(f"| `{name}` | {width} | {depth} | {best_in_bold(losses)} |", flush=True)


if __name__ == "__main__":
    main()
