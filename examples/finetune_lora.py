"""Fine-tune a pretrained Llama on Python's manual, through lora.mod's low-rank updates."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import modspec
from pretrained import HERE, llama
from training import train

CONTEXT, BATCH = 64, 2


def with_adapters(reference: Any) -> tuple[nn.Module, torch.optim.Optimizer]:
    params, weights = llama(reference)
    package = modspec.load(HERE / "lora.mod", **params)
    model = package.LoRA()
    # The adapters keep their initial values, with which they add nothing.
    own = model.state_dict()
    model.load_state_dict(own | {key: weights[key.replace(".base", "")] for key in frozen(model)})
    return model, package.LoRAOptimizer(model)


def frozen(model: nn.Module) -> dict[str, Tensor]:
    return {key: p for key, p in model.named_parameters() if not p.requires_grad}


def loss(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1]).float()
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def manual(tokenizer: Any, held_out: int) -> tuple[Tensor, ...]:
    """Shuffled windows of tokens: so many that are held out, and the rest."""
    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return windows[torch.randperm(len(windows))].tensor_split([held_out])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model, optimizer = with_adapters(reference)

    held_out, training = manual(AutoTokenizer.from_pretrained(options.model), held_out=8)
    with torch.no_grad():
        before = loss(model, held_out)
    train(
        optimizer,
        lambda: loss(model, training[torch.randint(len(training), (BATCH,))]),
        options.steps,
    )
    with torch.no_grad():
        print(f"held-out loss: {before:.3f} before, {loss(model, held_out):.3f} after")

    originals = llama(reference)[1]
    intact = all(
        p.equal(originals[key.replace(".base", "")]) and p.grad is None and p not in optimizer.state
        for key, p in frozen(model).items()
    )
    print(f"frozen weights are bit-identical, with no gradient and no state: {intact}")


if __name__ == "__main__":
    main()
