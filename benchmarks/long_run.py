"""Train the README's MLP on scikit-learn's digits for far longer than they need."""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import modspec
from measures import heading

README = Path(__file__).parents[1] / "README.md"
TRAINING = 1400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    spec = README.read_text(encoding="utf-8").split("```modspec")[1].partition("```")[0]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "mlp.mod")).write_text(spec.replace("784", "64"), encoding="utf-8")
        package = modspec.load(path)
    pixels, classes = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(0))
    pixels, classes = pixels[order].float() / 16, classes[order]

    heading(f"{steps} steps", "Optimizer", "Rate", "Held-out loss", "Largest logit")
    for name in ("modspec", "AdamW"):
        for rate, last in (("constant", 1.0), ("decaying", 0.0)):
            torch.manual_seed(0)
            model = package.MLP()
            is_ours = name == "modspec"
            optimizer = (
                package.MLPOptimizer(model) if is_ours else torch.optim.AdamW(model.parameters())
            )
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, last, steps)
            for rows in torch.randint(TRAINING, (steps, 64)):
                F.cross_entropy(model(pixels[rows]), classes[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            logits = model(pixels[TRAINING:]).detach()
            loss = F.cross_entropy(logits, classes[TRAINING:])
            print(f"| {name} | {rate} | {loss:.3f} | {logits.abs().max():.0f} |", flush=True)


if __name__ == "__main__":
    main()
