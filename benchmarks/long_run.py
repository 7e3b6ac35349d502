"""Train examples/mlp.mod on scikit-learn's digits for far longer than they need."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import modspec
from measures import heading
from modspec.training.loop import descend, linear_decay

SPEC = Path(__file__).parents[1] / "examples" / "mlp.mod"
TRAINING = 1400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    package = modspec.load(SPEC, features=64)
    pixels, classes = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(0))
    pixels, classes = pixels[order].float() / 16, classes[order]

    def backward(model: torch.nn.Module, batches: torch.Tensor) -> Callable[[int], torch.Tensor]:
        def at(step: int) -> torch.Tensor:
            loss = F.cross_entropy(model(pixels[batches[step]]), classes[batches[step]])
            loss.backward()
            return loss

        return at

    heading(f"{steps} steps", "Optimizer", "Rate", "Held-out loss", "Largest logit")
    for name in ("modspec", "AdamW"):
        for rate, schedule in (("constant", lambda *_: 1), ("decaying", linear_decay)):
            torch.manual_seed(0)
            model = package.MLP()
            is_ours = name == "modspec"
            optimizer = (
                package.MLPOptimizer(model) if is_ours else torch.optim.AdamW(model.parameters())
            )
            batches = torch.randint(TRAINING, (steps, 64))
            for _ in descend(optimizer, backward(model, batches), steps, schedule=schedule):
                pass
            logits = model(pixels[TRAINING:]).detach()
            loss = F.cross_entropy(logits, classes[TRAINING:])
            print(f"| {name} | {rate} | {loss:.3f} | {logits.abs().max():.0f} |", flush=True)


if __name__ == "__main__":
    main()
