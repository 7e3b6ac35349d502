"""Train certified_digits.mod, and plot its certified accuracy beside that under attack."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import modspec
from digit_images import HELD_OUT, TRAINING
from modspec.files import SpecFile
from modspec.loading import import_package
from modspec.training.data.batches import Batch
from modspec.verification.certify import Trained

EXAMPLES = Batch((HELD_OUT.images.flatten(1).double(),), (HELD_OUT.classes,))
RADII = [radius / 10 for radius in range(11)]


def trained_classifier(steps: int) -> Trained:
    report = SpecFile(Path(__file__).with_suffix(".mod")).check({})
    package = import_package(report)
    torch.manual_seed(0)
    model = package.Classifier()

    def batch_loss() -> Tensor:
        images, classes = TRAINING.sample(256)
        return F.cross_entropy(model(images.flatten(1)), classes)

    # The rate is a distance in logits, which the spec has multiplied by 20.
    modspec.minimize(package.ClassifierOptimizer(model, lr=4.0, weight_decay=0), batch_loss, steps)
    return Trained(report, package, model.state_dict())


def survives_attack(model: torch.nn.Module, radius: float, steps: int = 40) -> Tensor:
    """Projected gradient descent on the margin, within a Euclidean radius."""
    pixels, right = EXAMPLES.inputs[0], EXAMPLES.targets[0][:, None]
    change, survives = torch.zeros_like(pixels), torch.ones(len(pixels), dtype=torch.bool)
    for _ in range(steps):
        logits = model(pixels + change.requires_grad_())
        margins = logits.gather(1, right)[:, 0] - logits.scatter(1, right, -torch.inf).amax(1)
        survives &= margins > 0
        (gradient,) = torch.autograd.grad(margins.sum(), change)
        change = (change.detach() - radius / 8 * F.normalize(gradient)).renorm(2, 0, radius)
    return survives


def proven_and_surviving(trained: Trained, radius: float) -> tuple[Tensor, Tensor]:
    return trained.certified(EXAMPLES, "l2", radius), survives_attack(trained.model, radius)


def main() -> None:
    trained = trained_classifier(steps=600)
    outcomes = [proven_and_surviving(trained, radius) for radius in RADII]
    proven, surviving = (torch.stack(each) for each in zip(*outcomes, strict=True))
    print(f"certified examples that the attack flipped: {(proven & ~surviving).sum()}")

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    panel = figure.subplots()
    for label, outcome in (("under attack", surviving), ("certified", proven)):
        percentages = 100 * outcome.double().mean(1)
        print(f"{label}: {' '.join(f'{each:.1f}' for each in percentages)}")
        panel.plot(RADII, percentages.tolist(), ".-", label=label)
    panel.set(xlabel="Euclidean radius (pixels run from 0 to 1)", ylabel="held-out accuracy, %")
    panel.grid(alpha=0.25)
    panel.legend()
    figure.savefig("certified_digits.png", dpi=100)
    print("wrote certified_digits.png")


if __name__ == "__main__":
    main()
