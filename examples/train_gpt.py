"""Train gpt.mod from Python on the characters of a text, and print its loss and a sample."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import modspec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="UTF-8; default: Python's own manual")
    for flag, default in (("--steps", 600), ("--width", 128), ("--depth", 4)):
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (manual := Path(folder, "manual.txt")).write_text("\n".join(topics.values()), "utf-8")
        try:
            run = modspec.train(
                Path(__file__).with_name("gpt.mod"),
                modspec.Text(options.text or manual),
                params={"width": options.width, "depth": options.depth},
                steps=options.steps,
                batch_size=12,
            )
        except modspec.SpecError as rejection:
            parser.exit(1, f"{rejection}\n")
        except (modspec.UsageError, OSError) as mistake:
            parser.error(str(mistake))
    print(f"held-out loss: {run.loss:.3f} nats a character\n\n{run.result['sample']}")


if __name__ == "__main__":
    main()
