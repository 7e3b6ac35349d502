"""Train examples/lipschitz_gpt.mod on a text at several certified bounds, and without one."""

import argparse
from pathlib import Path

import modspec
from measures import heading
from modspec.analysis.bounds.wide import show
from modspec.loading import compiled, origin_of
from modspec.verification.certify import Trained

SPEC = Path(__file__).parents[1] / "examples" / "lipschitz_gpt.mod"
CONTEXT, BATCH = 32, 32


def run(text: Path, bound: float, width: int, steps: int) -> str:
    """A `bound` of 0 stands for none."""
    done = modspec.train(
        SPEC,
        modspec.Text(text, CONTEXT),
        params={"width": width, "lipschitz": bound or 4, "bounded": bound > 0},
        steps=steps,
        batch_size=BATCH,
        most_held_out=10**6,
        # The rate is a distance in logits, and the spec multiplies those by its bound.
        lr=max(bound, 1) ** 0.75 / 2,
        weight_decay=0 if bound else 0.03,
    )
    proven = Trained(*compiled(origin_of(done.model)), done.model.state_dict()).bounds().input
    accuracy = done.result["accuracy"]
    return f"| {bound or 'none'} | {show(proven, 3)} | {accuracy:.1%} | {done.loss:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--bounds", type=float, nargs="+", default=[2, 4, 16, 0])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    heading("Held out", "Enforced bound", "Bound from the weights", "Accuracy", "Loss")
    for bound in options.bounds:
        print(run(options.text, bound, options.width, options.steps), flush=True)


if __name__ == "__main__":
    main()
