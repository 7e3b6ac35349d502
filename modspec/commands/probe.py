"""`modspec probe`."""

from argparse import Namespace

from modspec.commands import training_options as shared
from modspec.commands.options import (
    Commands,
    add_count,
    add_json_option,
    add_output_option,
    add_spec_command,
)
from modspec.diagnostics import UsageError
from modspec.files import beside, check_picture
from modspec.reports.formats import to_json
from modspec.writing import write_file

_RANDOM_LENGTH = 8


def add_command(commands: Commands) -> None:
    summary = "measure how a step's effect changes as the model grows"
    parser = add_spec_command(commands, "probe", summary, _run, takes_modules=True)
    shared.add_data_options(parser, required=False)
    shared.add_vary_option(parser)
    add_count(parser, "--batch-size", 4, "examples in the one batch")
    add_count(parser, "--steps", 10, "taken before measuring")
    add_count(parser, "--seeds", 3, "how many to average over")
    parser.set_defaults(usual_context=16, held_out=16, start=None)
    add_json_option(parser)
    add_output_option(parser, "PNG", "STEM-probe.png, beside the spec")


def _run(options: Namespace) -> int:
    from modspec.reports.probe import by_ladder, probe_json, probe_text
    from modspec.reports.probe_plot import SIGNATURE, plot
    from modspec.training.devices import choose_device
    from modspec.training.modules import ModuleTask
    from modspec.training.sizes import Size
    from modspec.verification.execution import whole_length
    from modspec.verification.probe.faults import all_series, faults
    from modspec.verification.probe.ladders import ladders
    from modspec.verification.probe.measuring import measure_all
    from modspec.verification.probe.readings import Protocol

    picture = options.output or beside(options.spec, "-probe.png")
    if picture.suffix.lower() != ".png":
        raise UsageError(f"the plot is a PNG, so name it with .png; got {picture}")
    check_picture(picture, SIGNATURE)
    device = choose_device(options.device)
    task, data = shared.task_and_data(options)
    rungs = {}
    if not options.vary:
        if isinstance(task, ModuleTask):
            raise UsageError("give the sizes to probe a module at, as in --vary width=32,64,128")
        rungs = ladders(task.file, task.overrides(data), task.fixed)
    choices = [{name: value} for name, values in rungs.items() for value in values]
    sizes = shared.chosen_sizes(options, task, data, choices)
    specs = (size.report.model for size in sizes if isinstance(size, Size))
    length = max((whole_length(model, _RANDOM_LENGTH) for model in specs), default=0)
    protocol = Protocol(data, options.batch_size, length, options.steps, device)
    series = all_series(measure_all(sizes, protocol, options.seeds))
    rows, found = by_ladder(sizes), list(faults(series))
    write_file(picture, plot(rows, series, found))
    if options.json:
        print(to_json(probe_json(rows, series, found)))
    else:
        print(probe_text(rows, series, found), f"wrote {picture}", sep="\n")
    return 1 if found else 0
