"""Time greedy decoding beside `transformers`' `generate`, and compare the tokens."""

import argparse
import runpy
import statistics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import modspec
from measures import heading, seconds

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "pretrained.py"))
CPU = torch.device("cpu")


def compare(name: str, dtype: torch.dtype, batch: int, prompt_length: int, tokens: int) -> None:
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    reference.generation_config.eos_token_id = None
    model = modspec.from_pretrained(reference, dtype=dtype)
    random = torch.Generator().manual_seed(0)
    prompt = torch.randint(reference.config.vocab_size, (batch, prompt_length), generator=random)

    def theirs() -> torch.Tensor:
        mask = torch.ones_like(prompt)
        return reference.generate(
            prompt, attention_mask=mask, do_sample=False, max_new_tokens=tokens
        )

    def ours() -> torch.Tensor:
        return EXAMPLE["greedy"](model, prompt, tokens)

    is_same = theirs().equal(ours())
    turns = [[seconds(each, CPU) for each in (theirs, ours)] for _ in range(3)]
    times = (f"{1e3 * statistics.median(each) / tokens:.1f}" for each in zip(*turns, strict=True))
    speed = statistics.median(other / own for other, own in turns)
    case = f"{str(dtype).removeprefix('torch.')} | {batch} × {prompt_length}"
    print(f"| {case} | {' | '.join(times)} | {speed:.2f} | {'yes' if is_same else 'no'} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    columns = "Weights", "Prompt", "`generate`, ms", "modspec, ms", "Speed", "Same tokens"
    heading("Each new token, with its share of the prompt", *columns)
    for dtype, batch, length in [
        (torch.float32, 1, 16),
        (torch.float32, 1, 256),
        (torch.float32, 4, 16),
        (torch.bfloat16, 1, 16),
    ]:
        compare(options.model, dtype, batch, length, options.tokens)


if __name__ == "__main__":
    main()
