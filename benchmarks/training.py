"""Time `modspec.train`, with its logs and checkpoints, beside a loop written by hand."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

import modspec
from measures import heading
from workloads import EXAMPLES

CONTEXT = 64
CASES = {
    "mlp.mod, width 64": ("mlp.mod", {"width": 64}, 64, 3000),
    "gpt.mod, width 32": ("gpt.mod", {"width": 32, "depth": 2}, 12, 600),
    "gpt.mod, width 128": ("gpt.mod", {"width": 128, "depth": 4}, 12, 80),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1.0, help="of each case's steps")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    text = "".join(topics.values())
    numbers = {letter: number for number, letter in enumerate(sorted(set(text)))}
    windows = torch.tensor([numbers[letter] for letter in text]).unfold(0, CONTEXT + 1, 1)
    rows = torch.randn(20_000, 16)
    classes = (rows[:, :10] + rows[:, 6:].abs()).argmax(1)

    def by_hand(spec: str, params: dict, batch: int, steps: int, _: Path) -> None:
        is_text = spec == "gpt.mod"
        inputs, targets = (windows[:, :-1], windows[:, 1:]) if is_text else (rows, classes)
        package = modspec.load(
            EXAMPLES / spec, **params, **{"vocab": len(numbers)} if is_text else {}
        )
        model_class, optimizer_class = (getattr(package, name) for name in package.__all__)
        optimizer = optimizer_class(model := model_class())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        for _ in range(steps):
            chosen = torch.randint(len(inputs), (batch,))
            logits = model(inputs[chosen])
            F.cross_entropy(logits.flatten(0, -2), targets[chosen].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    def by_train(spec: str, params: dict, batch: int, steps: int, folder: Path) -> None:
        (folder / "text.txt").write_text(text, encoding="utf-8")
        data = modspec.Text(folder / "text.txt") if spec == "gpt.mod" else (rows, classes)
        modspec.train(
            EXAMPLES / spec, data, folder / "run", params=params, steps=steps, batch_size=batch
        )

    def seconds(function: object, *case: object) -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            function(*case, Path(folder))
            return time.perf_counter() - start

    heading(
        "A step, and the rest of a run", "Model", "By hand, ms", "`train`, ms", "Ratio", "Rest, s"
    )
    for name, (*case, steps) in CASES.items():
        steps, found = max(round(steps * options.share), 3), []
        for _ in range(options.rounds):
            # A run of two steps has all that is not the loop: reading, scoring, sampling, plotting.
            rests = [seconds(each, *case, 2) for each in (by_hand, by_train) for _ in range(2)][
                1::2
            ]
            wholes = [seconds(each, *case, steps) for each in (by_hand, by_train)]
            theirs, ours = (1e3 * (a - b) / (steps - 2) for a, b in zip(wholes, rests, strict=True))
            found.append((theirs, ours, ours / theirs, rests[1]))
        print(
            f"| {name} |",
            *(f"{statistics.median(each):.3f} |" for each in zip(*found, strict=True)),
        )


if __name__ == "__main__":
    main()
