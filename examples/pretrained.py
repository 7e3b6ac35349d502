"""Load a language model from the Hugging Face hub or a folder, and continue a prompt with it."""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import modspec


@torch.no_grad()
def greedy(model: Any, prompt: Tensor, count: int) -> Tensor:
    cache, pieces = model.new_cache(), [prompt]
    for _ in range(count):
        pieces.append(model(pieces[-1], cache)[:, -1:].argmax(-1))
    return torch.cat(pieces, 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as distilbert/distilgpt2, or a folder")
    parser.add_argument("prompt", nargs="?", default="The three laws of motion were stated by")
    parser.add_argument("--tokens", type=int, default=30)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    model = modspec.from_pretrained(reference)

    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    tokens = greedy(model, prompt, options.tokens)
    print(tokenizer.decode(tokens[0]))
    expected = reference(tokens).logits
    print(f"largest gap to transformers' logits: {(model(tokens) - expected).abs().max():.1e}")
    same = expected.argmax(-1)[:, prompt.shape[1] - 1 : -1].equal(tokens[:, prompt.shape[1] :])
    print(f"transformers picks the same tokens: {same}")


if __name__ == "__main__":
    main()
