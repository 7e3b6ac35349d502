"""`modspec certify`."""

import math
import sys
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from modspec.commands.options import Commands, add_json_option, add_spec_command, checked
from modspec.loading import import_package
from modspec.reports.certificate import certificate_text
from modspec.reports.formats import to_json


def add_command(commands: Commands) -> None:
    parser = add_spec_command(commands, "certify", "prove bounds for trained weights", _run)
    parser.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help=".safetensors, or torch's"
    )
    parser.add_argument("--arrays", type=Path, metavar="FILE", help=".npz of inputs and targets")
    for flag, default in (("--l2", "0,0.1,0.25,0.5,1"), ("--linf", "0,0.01,0.02,0.05,0.1")):
        parser.add_argument(
            flag, type=_radii, default=default, metavar="RADII", help=f"default: {default}"
        )
    add_json_option(parser)


def _radii(text: str) -> list[float]:
    radii = [float(part) for part in text.split(",")]
    if not all(0 <= radius < math.inf for radius in radii):
        raise ArgumentTypeError(f"a radius is a number that is 0 or more; got {text!r}")
    return radii


def _run(options: Namespace) -> int:
    from modspec.training.data.arrays import Arrays
    from modspec.training.weights import read_weights
    from modspec.verification.certify import Trained, certificate

    report, examples, used = checked(options), None, None
    if options.arrays:
        examples, names, notes = Arrays(options.arrays).for_judging(report)
        for note in notes:
            print(f"note: {note}", file=sys.stderr)
        used = {"file": str(options.arrays), "arrays": names, "count": examples.size}
    weights = read_weights(options.checkpoint, report)
    trained = Trained(report, import_package(report, options.spec), weights)
    found = certificate(trained, examples, {"l2": options.l2, "linf": options.linf})
    found["examples"] = used
    print(to_json(found) if options.json else certificate_text(found))
    return 0
