"""Fine-tune on Python's manual: modspec at its default rate, beside AdamW at three."""

import argparse
import copy
import importlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import modspec
from measures import heading
from modspec.files import SpecFile
from modspec.training.sizes import Task
from modspec.training.start import start_from

LORA = Path(__file__).parents[1] / "examples" / "lora.mod"
CONTEXT, BATCH = 64, 2
TASKS = {
    "full": ("distilbert/distilgpt2", (3e-5, 1e-4, 3e-4)),
    "lora": ("HuggingFaceTB/SmolLM2-135M-Instruct", (1e-3, 3e-3, 1e-2)),
}


def loss(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    logits = model(windows[:, :-1]).float()
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def manual(name: str, held_out: int) -> tuple[torch.Tensor, ...]:
    """Shuffled windows of tokens: so many that are held out, and the rest."""
    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return windows[torch.randperm(len(windows))].tensor_split([held_out])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    name, rates = TASKS[options.task]
    start = modspec.from_pretrained(name)
    torch.manual_seed(options.seed)
    held_out, training = manual(name, held_out=32)
    if options.task == "lora":
        (size,) = Task(SpecFile(LORA), start=start_from(start)).sizes([{}], None)
        start = size.model(options.seed)
    package = importlib.import_module(type(start).__module__.partition(".")[0])

    def trained(dtype: torch.dtype, adamw_lr: float | None) -> float:
        model = copy.deepcopy(start).to(dtype)
        if adamw_lr:
            optimizer = torch.optim.AdamW(model.parameters(), adamw_lr)
        else:
            optimizer = getattr(package, f"{type(model).__name__}Optimizer")(model)
        torch.manual_seed(options.seed)
        batches = iter(torch.randint(len(training), (options.steps, BATCH)))
        modspec.minimize(optimizer, lambda: loss(model, training[next(batches)]), options.steps)
        return loss(model.float().requires_grad_(False), held_out).item()

    with torch.no_grad():
        title = f"{name}, from {loss(start, held_out):.3f}"
    heading(title, "Weights", "modspec", *(f"AdamW, {rate:g}" for rate in rates))
    for dtype in (torch.float32, torch.bfloat16):
        cells = (f"{trained(dtype, rate):.3f}" for rate in (None, *rates))
        print(f"| {dtype} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
