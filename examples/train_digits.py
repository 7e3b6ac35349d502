"""Train resnet.mod or vit.mod to classify handwritten digits, or unet.mod to denoise them."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F

import modspec
from digit_images import HELD_OUT, TRAINING

BATCH, NOISE = 64, 0.3


def noisy(images: torch.Tensor) -> torch.Tensor:
    return images + NOISE * torch.randn_like(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["ResNet", "ViT", "UNet"])
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    package = modspec.load(Path(__file__).with_name(f"{options.model.lower()}.mod"))
    torch.manual_seed(0)
    model, denoises = getattr(package, options.model)(), options.model == "UNet"

    def batch_loss() -> torch.Tensor:
        images, classes = TRAINING.sample(BATCH)
        if denoises:
            return F.mse_loss(model(noisy(images)), images)
        return F.cross_entropy(model(images), classes)

    modspec.minimize(
        getattr(package, f"{options.model}Optimizer")(model), batch_loss, options.steps
    )
    model.eval().requires_grad_(False)
    images, classes = HELD_OUT
    if denoises:
        error = F.mse_loss(model(noisy(images)), images).sqrt()
        print(f"held-out RMS error: {error:.3f}, from noise of {NOISE}")
    else:
        print(f"held-out accuracy: {(model(images).argmax(1) == classes).float().mean():.1%}")


if __name__ == "__main__":
    main()
