"""The gradients that every benchmark uses, and how a step on them is judged."""

import functools
import time
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn

from contenders import Contender


@functools.cache
def gradient(rows: int, columns: int, device: torch.device) -> Tensor:
    """A random matrix whose singular values are 1, 1/2, 1/3 and so on."""
    rank, random = min(rows, columns), torch.Generator(device).manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(side, rank, generator=random, device=device)).Q
        for side in (rows, columns)
    )
    return (left / torch.arange(1, rank + 1, device=device)) @ right.T


def prepared(package: ModuleType, device: torch.device) -> nn.Module:
    """The package's model, ready for a first step."""
    with torch.device("meta"):
        model = package.Net()
    return reset(model.to_empty(device=device))


@torch.no_grad()
def reset(model: nn.Module) -> nn.Module:
    """Zero the weights, so that after one step they are minus the update, and set the gradients."""
    for weight in model.parameters():
        weight.zero_().grad = gradient(*weight.shape, weight.device).clone()
    return model


def quality(update: Tensor, gradient: Tensor) -> tuple[float, float]:
    """By float64 SVD: the update's norm, and its share of the most descent that the norm allows."""
    update, gradient = update.double(), gradient.double()
    norm = torch.linalg.svdvals(update)[0]
    best = torch.linalg.svdvals(gradient).sum() * norm
    return norm.item(), ((update * gradient).sum() / best).item()


@torch.no_grad()
def first_step_quality(contender: Contender, model: nn.Module) -> str:
    """Table cells: the worst norm and efficiency over one linear layer of each shape."""
    if contender.gain is None:
        return " | "
    weights = {m.weight.shape: m.weight for m in model.modules() if isinstance(m, nn.Linear)}
    norms, efficiencies = zip(
        *(
            quality(-weight / contender.gain(model, weight), gradient(*shape, weight.device))
            for shape, weight in weights.items()
        ),
        strict=True,
    )
    return f"{max(norms):.4f} | {min(efficiencies):.3f}"


def require_movement(name: str, step: Callable[[], object], model: nn.Module) -> None:
    """Take one more step, since the time of one that does nothing would mean nothing."""
    weights = [weight.detach().zero_() for weight in model.parameters()]
    step()
    if not all(weight.any() for weight in weights):
        raise RuntimeError(f"{name} left a weight where it was")


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The mean time of a call, including what it leaves queued on the device."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    # One thread's processor time leaves out the turns that other programs take.
    alone = device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    wait()
    start = clock()
    for _ in range(repeats):
        work()
    wait()
    return (clock() - start) / repeats


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def best_in_bold(losses: list[float]) -> str:
    return " | ".join(f"**{x:.3f}**" if x == min(losses) else f"{x:.3f}" for x in losses)
