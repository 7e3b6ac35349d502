"""Compile the packages that gpu.py needs, so that the GPU's machine can do without modspec."""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = {
    "checked": ("whole", {"vocab": 1001, "width": 328, "depth": 2}),
    "bounded": ("blocks", {"width": 328, "bounded": "true"}),
    "gpt2_blocks": ("blocks", {"width": 768, "depth": 12}),
    "gpt2_whole": ("whole", {"vocab": 50257, "width": 768, "depth": 12}),
    "billion": ("blocks", {"width": 2048, "depth": 20}),
    "tower": ("tower", {"width": 64, "depth": 1000}),
}
TINY = {"vocab": 7, "width": 34, "depth": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packages", type=Path, default=HERE / "generated", help="where to write")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, for gpu.py --dry-run")
    options = parser.parse_args()
    options.packages.mkdir(parents=True, exist_ok=True)
    for name, (spec, params) in PACKAGES.items():
        small = TINY if options.dry_run else {}
        sizes = [f"-D{key}={small.get(key, value)}" for key, value in params.items()]
        command = [
            "modspec",
            "compile",
            HERE / f"{spec}.mod",
            *sizes,
            "-o",
            options.packages / name,
        ]
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
    print(f"wrote {len(PACKAGES)} packages to {options.packages}")


if __name__ == "__main__":
    main()
