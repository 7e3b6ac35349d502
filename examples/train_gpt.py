"""Compile gpt.mod, train it on the characters of a text, and print its loss and a sample."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

import modspec
from training import train

CONTEXT, BATCH = 64, 12


def next_character_loss(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def fit(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, data: torch.Tensor, steps: int
) -> None:
    windows = data.unfold(0, CONTEXT + 1, 1)

    def batch_loss() -> torch.Tensor:
        return next_character_loss(model, windows[torch.randint(len(windows), (BATCH,))])

    train(optimizer, batch_loss, steps)


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, data: torch.Tensor) -> float:
    windows = data.unfold(0, CONTEXT + 1, CONTEXT)[:2048]
    total = sum(next_character_loss(model, some).item() * len(some) for some in windows.split(64))
    return total / len(windows)


@torch.no_grad()
def continued(model: torch.nn.Module, tokens: torch.Tensor, length: int) -> list[int]:
    for _ in range(length):
        logits = model(tokens[None, -CONTEXT:])[0, -1]
        tokens = torch.cat([tokens, torch.multinomial((logits / 0.8).softmax(-1), 1)])
    return tokens[-length:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="UTF-8; default: Python's own manual")
    for flag, default in (("--steps", 600), ("--width", 128), ("--depth", 4)):
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as failure:
        parser.error(f"cannot read {options.text} as UTF-8 text: {failure}")
    if len(text) < 10 * (CONTEXT + 1):
        parser.error(f"the text has {len(text)} characters, and needs {10 * (CONTEXT + 1)} or more")
    if options.steps < 1:
        parser.error("--steps must be 1 or more")

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    alphabet = sorted(set(text))
    index = {character: number for number, character in enumerate(alphabet)}
    data = torch.tensor([index[character] for character in text], device=device)
    training, held_out = data.tensor_split([len(data) * 9 // 10])

    spec = Path(__file__).with_name("gpt.mod")
    try:
        gpt = modspec.load(spec, vocab=len(alphabet), width=options.width, depth=options.depth)
    except modspec.SpecError as rejection:
        parser.exit(1, f"{rejection}\n")
    torch.manual_seed(0)
    model = gpt.GPT().to(device)
    print(f"{sum(p.numel() for p in model.parameters()):,} weights, on {device}")
    fit(model, gpt.GPTOptimizer(model), training, options.steps)

    model.eval()
    print(f"held-out loss: {held_out_loss(model, held_out):.3f} nats a character\n")
    print("".join(alphabet[token] for token in continued(model, training[:CONTEXT], 400)))


if __name__ == "__main__":
    main()
