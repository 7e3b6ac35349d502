"""`probe`. It imports torch only when it runs."""

from argparse import Namespace
from pathlib import Path

from modspec.commands.experiment_options import (
    add_experiment_options,
    chosen_data,
    chosen_sizes,
)
from modspec.commands.options import Commands, add_command, count
from modspec.commands.views import place, table, to_json
from modspec.diagnostics import UsageError
from modspec.files import SpecFile

_DEFAULT_WIDTHS = ["64", "128", "256"]


def add_commands(commands: Commands) -> None:
    summary = "measure a model at several sizes, beside what the checker predicts"
    parser = add_command(commands, "probe", summary, _probe)
    add_experiment_options(parser, needs_data=False)
    parser.set_defaults(batch_size=4, context=16, held_out=16)
    parser.add_argument(
        "--steps", type=count, default=3, metavar="N", help="to train first (default: 3)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "-o",
        dest="output",
        type=Path,
        metavar="PNG",
        help="default: STEM-probe.png, beside the spec",
    )


def _probe(options: Namespace) -> int:
    from modspec.experiments import probe
    from modspec.experiments.devices import choose_device
    from modspec.experiments.probe_plot import plot

    picture = options.output or options.spec.with_name(f"{options.spec.stem}-probe.png")
    if picture.suffix.lower() != ".png":
        raise UsageError(f"the plot is a PNG, so name it with .png; got {picture}")
    given = {name for name, _ in (*options.overrides, *options.vary)}
    if not options.vary and "width" in set(SpecFile(options.spec).params()) - given:
        options.vary = [("width", _DEFAULT_WIDTHS)]
    device = choose_device(options.device)
    data = chosen_data(options) if options.text or options.arrays or options.function else None
    sizes = chosen_sizes(options, data)
    labels = [size.label for size in sizes]
    readings = [probe.measure(s, data, options.batch_size, options.steps, device) for s in sizes]
    faults = list(probe.faults(readings))
    plot(labels, readings, [fault.reading for fault in faults], picture)

    lines = probe.series(readings).items()
    problems = [f"{place(r.span)}: the {r.quantity} of `{r.part}` {what}" for r, what in faults]
    if options.json:
        found = [
            {"part": part, "line": span.line, "quantity": quantity}
            | {name: [getattr(r, name) for r in across] for name in ("measured", "predicted")}
            for (part, span, quantity), across in lines
        ]
        print(to_json({"sizes": labels, "readings": found, "faults": problems}))
    else:
        rows = [
            (quantity, part, *(f"{r.measured:.3g} / {r.predicted:.3g}" for r in across))
            for (part, _, quantity), across in sorted(
                lines, key=lambda line: line[0][2], reverse=True
            )
        ]
        print("measured / predicted", table(("", "part", *labels), rows, 2), sep="\n")
        print("", *([f"fault at {each}" for each in problems] or ["no faults"]), sep="\n")
        print(f"wrote {picture}")
    return 1 if faults else 0
