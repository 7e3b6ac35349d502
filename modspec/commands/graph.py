"""`modspec graph`."""

from argparse import Namespace

from modspec.commands.options import Commands, add_output_option, add_spec_command, checked
from modspec.files import beside, check_picture
from modspec.writing import write_file


def add_command(commands: Commands) -> None:
    parser = add_spec_command(commands, "graph", "draw the model as an SVG", _run)
    add_output_option(parser, "SVG", "STEM.svg, beside the spec")


def _run(options: Namespace) -> int:
    from modspec.drawing.svg import SIGNATURE, draw

    report, path = checked(options), options.output or beside(options.spec, ".svg")
    check_picture(path, SIGNATURE)
    write_file(path, draw(report.model).encode())
    print(f"wrote {path}")
    return 0
