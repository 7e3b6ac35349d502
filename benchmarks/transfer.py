"""Whether the best rate of a small transformer, written the ordinary way, holds as it grows."""

import argparse
from pathlib import Path

import modspec

ROOT = Path(__file__).parents[1]
ORDINARY = ROOT / "tests" / "specs" / "ordinary"
MODELS = {
    "prenorm": (ORDINARY / "prenorm.mod", {}),
    "tied": (ORDINARY / "tied.mod", {}),
    "postnorm": (ORDINARY / "postnorm.mod", {}),
    "gpt2": (ROOT / "examples" / "gpt2.mod", {"longest": "64"}),
    "llama": (ROOT / "examples" / "llama.mod", {}),
    "llama-untied": (ROOT / "examples" / "llama.mod", {"tied": "false"}),
}
SIZES = ((32, 2), (256, 2), (32, 16))
RATES = (0.15, 0.3, 0.6, 1.2)


def params(model: str, width: int, depth: int) -> dict[str, str]:
    """Heads are 16 wide."""
    values = {"width": width, "depth": depth, "heads": width // 16}
    if model.startswith("llama"):
        values |= {"kv_heads": width // 32, "hidden": 3 * width}
    return {name: str(value) for name, value in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dry-run", action="store_true", help="two steps, to test this script")
    options = parser.parse_args()
    protocol = {"steps": 2 if options.dry_run else 200, "batch_size": 12, "most_held_out": 512}
    data = modspec.Text(options.text)
    print("model", "width", "depth", *RATES, sep="\t")
    for model in options.models:
        spec, fixed = MODELS[model]
        for width, depth in SIZES[:1] if options.dry_run else SIZES:
            given = protocol | {"params": fixed | params(model, width, depth), "seed": options.seed}
            losses = [modspec.train(spec, data, lr=rate, **given).loss for rate in RATES]
            print(model, width, depth, *(f"{loss:.3f}" for loss in losses), sep="\t", flush=True)


if __name__ == "__main__":
    main()
