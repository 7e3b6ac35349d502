"""`modspec check`."""

from argparse import Namespace

from modspec.commands.options import Commands, add_json_option, add_spec_command, checked
from modspec.reports.formats import to_json
from modspec.reports.verdict import check_json


def add_command(commands: Commands) -> None:
    summary = "say whether one rate holds as a spec grows"
    add_json_option(add_spec_command(commands, "check", summary, _run))


def _run(options: Namespace) -> int:
    report = checked(options)
    print(to_json(check_json(report)) if options.json else report.summary())
    return 0
