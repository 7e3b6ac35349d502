"""The time and memory that `adopt` takes on a pretrained model, beside a training pass."""

import argparse
import resource
import time

import torch
import transformers

import modspec
from measures import heading, seconds


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, nargs=2, default=[2, 64], metavar=("SIZE", "LENGTH"))
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, options.batch)
    example = {"input_ids": tokens, "labels": tokens}
    model(**example)  # So that the peak so far includes the weights and a forward pass.

    before, start = peak_megabytes(), time.perf_counter()
    modspec.adopt(model, example)
    taken, grown = time.perf_counter() - start, peak_megabytes() - before
    weights = sum(weight.nbytes for weight in model.parameters()) / 2**20

    def one_pass() -> None:
        model.zero_grad()
        model(**example).loss.backward()

    passes = min(seconds(one_pass, torch.device("cpu")) for _ in range(3))
    columns = "Batch", "A pass, s", "`adopt`, s", "Growth of the peak, MB", "Weights, MB"
    heading(options.model, *columns)
    size = " × ".join(map(str, options.batch))
    print(f"| {size} | {passes:.2f} | {taken:.2f} | {grown:.0f} | {weights:.0f} |")


if __name__ == "__main__":
    main()
