"""Fine-tune on Python's manual: modspec at its default rate, beside AdamW at three."""

import argparse
import copy
import importlib
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from measures import heading

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from finetune_lora import BATCH, loss, manual, with_adapters
from pretrained import converted
from training import train

TASKS = {
    "full": ("distilbert/distilgpt2", (3e-5, 1e-4, 3e-4)),
    "lora": ("HuggingFaceTB/SmolLM2-135M-Instruct", (1e-3, 3e-3, 1e-2)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    name, rates = TASKS[options.task]
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(options.seed)
    held_out, training = manual(AutoTokenizer.from_pretrained(name), held_out=32)
    start = converted(reference) if options.task == "full" else with_adapters(reference)[0]
    package = importlib.import_module(type(start).__module__.partition(".")[0])

    def trained(dtype: torch.dtype, adamw_lr: float | None) -> float:
        model = copy.deepcopy(start).to(dtype)
        if adamw_lr:
            optimizer = torch.optim.AdamW(model.parameters(), adamw_lr)
        else:
            optimizer = getattr(package, f"{type(model).__name__}Optimizer")(model)
        torch.manual_seed(options.seed)
        batches = iter(torch.randint(len(training), (options.steps, BATCH)))
        train(optimizer, lambda: loss(model, training[next(batches)]), options.steps)
        return loss(model.float().requires_grad_(False), held_out).item()

    with torch.no_grad():
        title = f"{name}, from {loss(start, held_out):.3f}"
    heading(title, "Weights", "modspec", *(f"AdamW, {rate:g}" for rate in rates))
    for dtype in (torch.float32, torch.bfloat16):
        cells = (f"{trained(dtype, rate):.3f}" for rate in (None, *rates))
        print(f"| {dtype} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
