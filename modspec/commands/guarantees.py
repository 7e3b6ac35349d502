"""`certify` and `audit`. They import torch only when they run."""

import math
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modspec.analysis.bounds.certificate import FIRST_ORDER
from modspec.analysis.bounds.wide import show
from modspec.analysis.report import Report
from modspec.commands.compiling import checked
from modspec.commands.options import Commands, add_command, count
from modspec.commands.views import place, table, to_json
from modspec.diagnostics import UsageError
from modspec.loading import import_package

if TYPE_CHECKING:
    from modspec.experiments.data import Batch

_ROUNDING_EXAMPLES = 32


def add_commands(commands: Commands) -> None:
    certify = add_command(commands, "certify", "prove bounds for trained weights", _certify)
    certify.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help=".safetensors, or torch's"
    )
    certify.add_argument("--arrays", type=Path, metavar="FILE", help=".npz of inputs and targets")
    for flag, default in (("--l2", "0,0.1,0.25,0.5,1"), ("--linf", "0,0.01,0.02,0.05,0.1")):
        certify.add_argument(
            flag, type=_radii, default=default, metavar="RADII", help=f"default: {default}"
        )

    audit = add_command(commands, "audit", "search for a case that breaks a claim", _audit)
    for flag, usual in (("--iterations", 15), ("--restarts", 3), ("--length", 8)):
        audit.add_argument(flag, type=count, default=usual, metavar="N", help=f"default: {usual}")
    audit.add_argument("--seed", type=int, default=0)
    for parser in (certify, audit):
        parser.add_argument("--json", action="store_true", help="print JSON")


def _radii(text: str) -> list[float]:
    radii = [float(part) for part in text.split(",")]
    if not all(0 <= radius < math.inf for radius in radii):
        raise ArgumentTypeError(f"a radius is a number that is 0 or more; got {text!r}")
    return radii


def _certify(options: Namespace) -> int:
    import torch

    from modspec.experiments.checkpoints import read_weights
    from modspec.experiments.execution import random_inputs
    from modspec.experiments.trained import ROUNDINGS, Trained

    report = checked(options)
    examples, used = _examples(options.arrays, report) if options.arrays else (None, None)
    trained = Trained(
        report, import_package(report, options.spec), read_weights(options.checkpoint, report)
    )
    torch.manual_seed(0)
    inputs = random_inputs(report, _ROUNDING_EXAMPLES)
    if examples:
        inputs = {report.whole.inputs[0]: examples.inputs[:_ROUNDING_EXAMPLES]}
    inputs = {s: x.double() if x.is_floating_point() else x for s, x in inputs.items()}

    bounds = trained.bounds()
    found: dict[str, Any] = {
        "bounds": {name: getattr(bounds, name) for name in FIRST_ORDER},
        "assumptions": [str(each) for each in report.assumptions if each.underlies_bounds],
        "norms": trained.norms,
        "examples": used,
        "certified_accuracy": [
            {
                "norm": norm,
                "radius": r,
                "accuracy": trained.certified(examples, norm, r).double().mean().item(),
            }
            for norm in ("l2", "linf")
            if examples and _is_classification(report, examples)
            for r in getattr(options, norm)
        ],
        "rounding": {},
    }
    for format in ROUNDINGS:
        whole, alone = trained.rounding(format, inputs)
        layers = {key: change._asdict() for key, change in alone.items()}
        found["rounding"][format] = whole._asdict() | {"weights": layers}
    print(to_json(found) if options.json else _certificate_text(found))
    return 0


def _examples(path: Path, report: Report) -> tuple["Batch", dict[str, Any]]:
    from modspec.experiments.fit import check_fit
    from modspec.experiments.sources import all_of_arrays

    data, names = all_of_arrays(path)
    check_fit(report.model, data)
    return data.held_out, {"file": str(path), "arrays": names, "count": len(data.held_out.inputs)}


def _is_classification(report: Report, examples: "Batch") -> bool:
    if examples.targets.is_floating_point() or not examples.inputs.is_floating_point():
        return False
    if len(report.model.body.output[0].axes) > 1:
        raise UsageError("certified accuracy needs one class for each example")
    return True


def _certificate_text(found: dict[str, Any]) -> str:
    size, input, weights = map(show, found["bounds"].values())
    sections = [
        f"For every input of size 1 or less, the output's size is at most {size}, and it is\n"
        f"{input}-Lipschitz in the input. Among weights whose norms are each no larger than\n"
        f"these, it is {weights}-Lipschitz in the weights"
        + "".join(f",\nprovided that {each}" for each in found["assumptions"])
        + "."
    ]
    if used := found["examples"]:
        arrays = " and ".join(f"`{name}`" for name in used["arrays"])
        caution = (
            "" if "held_out" in arrays else ", which are not held out: it may have trained on them"
        )
        sections.append(
            f"The examples are the {used['count']:,} in {arrays} of {used['file']}{caution}."
        )
    if found["certified_accuracy"]:
        rows = [
            (a["norm"], f"{a['radius']:g}", f"{a['accuracy']:.2%}")
            for a in found["certified_accuracy"]
        ]
        sections.append(table(("norm", "radius", "certified accuracy"), rows, 1))

    def cell(change: dict[str, float]) -> str:
        return f"{change['measured']:.2g} <= {show(change['bound'], 2)}"

    roundings = found["rounding"]
    layers = [
        (key, f"{norm:.4g}", *(cell(each["weights"][key]) for each in roundings.values()))
        for key, norm in found["norms"].items()
    ]
    layers.append(("all", "", *map(cell, roundings.values())))
    heading = "Change in the output if weights are rounded: measured <= bound"
    return "\n\n".join(
        [*sections, f"{heading}\n{table(('weight', 'norm', *roundings), layers, 1)}"]
    )


def _audit(options: Namespace) -> int:
    import torch

    from modspec.experiments.audit import audit

    report = checked(options)
    torch.manual_seed(options.seed)
    search = {name: getattr(options, name) for name in ("iterations", "restarts", "length")}
    findings = audit(report, import_package(report, options.spec), **search)
    broken = [finding for finding in findings if finding.breaks_claim]
    if options.json:
        claims = [
            {"subject": c.subject, "line": c.span.line, "quantity": c.quantity, "worst": f.worst}
            | {"nominal": c.nominal, c.kind: c.value, "broken": f.breaks_claim}
            for f in findings
            for c in [f.claim]
        ]
        print(to_json({"claims": claims}))
    else:
        rows = [
            (
                f"{c.subject}, {place(c.span)}",
                c.quantity,
                f"{worst:.4g}",
                "" if c.nominal is None else show(c.nominal),
                f"{show(c.value)} {c.kind}",
                "BROKEN" if (c, worst) in broken else "",
            )
            for c, worst in findings
        ]
        print(table(("of", "quantity", "worst found", "nominal", "claim", ""), rows, 2))
        print(f"\nthe search broke {len(broken) or 'none'} of {len(findings)} claims")
    return 1 if broken else 0
