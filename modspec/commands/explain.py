"""`modspec explain`."""

from argparse import Namespace

from modspec.commands.options import Commands, add_count, add_json_option, add_spec_command, checked
from modspec.reports.explanation import Explanation
from modspec.reports.formats import to_json


def add_command(commands: Commands) -> None:
    parser = add_spec_command(commands, "explain", "check, and list the parts and weights", _run)
    add_count(parser, "--length", 128, "of dynamic axes, for FLOPs")
    parser.add_argument("--bounds", action="store_true", help="list the bounds, however large")
    add_json_option(parser)


def _run(options: Namespace) -> int:
    explanation = Explanation(checked(options), options.length)
    if options.json:
        print(to_json(explanation.json()))
    else:
        print(explanation.text(every_bound=options.bounds))
    return 0
