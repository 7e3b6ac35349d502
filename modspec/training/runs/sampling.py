"""Continues a sequence of tokens with a language model."""

from typing import Any

import torch


@torch.no_grad()
def continued(
    model: Any,
    prompt: list[int],
    count: int,
    context: int,
    vocab: int,
    temperature: float,
    seed: int = 0,
) -> list[int]:
    """The prompt and `count` more. The model never sees more than the `context` it trained on."""
    tokens, device = list(prompt), next(model.parameters()).device
    random, cache = torch.Generator().manual_seed(seed), None
    for _ in range(count):
        if cache is not None and cache.length < context:
            unseen = tokens[-1:]
        else:
            # Leaving room in a new cache spares reading the whole context for every token.
            kept = context if cache is None else (context + 1) // 2
            cache, unseen = (
                model.new_cache() if hasattr(model, "new_cache") else None,
                tokens[-kept:],
            )
        inputs = torch.tensor([unseen], device=device)
        logits = (model(inputs) if cache is None else model(inputs, cache))[0, -1, :vocab]
        if temperature:
            chances = (logits.cpu().float() / temperature).softmax(-1)
            tokens.append(int(torch.multinomial(chances, 1, generator=random)))
        else:
            tokens.append(int(logits.argmax()))
    return tokens
