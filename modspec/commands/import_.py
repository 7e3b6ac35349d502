"""`modspec import`."""

import re
from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from modspec.commands.options import Commands
from modspec.diagnostics import UsageError
from modspec.reports.verdict import print_diagnostics
from modspec.writing import write_file


def add_command(commands: Commands) -> None:
    summary = "write a spec for a torch module"
    parser = commands.add_parser("import", help=summary, description=summary)
    meaning = "a module, a class, or a function that gives a module or (module, example inputs)"
    parser.add_argument("reference", metavar="FILE.py:NAME", help=meaning)
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        type=_example,
        metavar="TYPE",
        help="of one example, as in index[64] or image[3,32,32]; one for each argument",
    )
    parser.add_argument("-o", dest="output", type=Path, metavar="SPEC", help="default: print it")
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="write the module's, for the spec, as safetensors",
    )
    parser.set_defaults(run=_run)


def _example(text: str) -> tuple[str, list[int]]:
    found = re.fullmatch(r"(float|image|index|mask)\[((?:[1-9]\d*,?)*)\]", text.replace(" ", ""))
    if not found:
        raise ArgumentTypeError(f"expected a type with lengths, as in float[16,64]; got {text!r}")
    return found[1], list(map(int, re.findall(r"\d+", found[2])))


def _run(options: Namespace) -> int:
    import safetensors.torch

    from modspec.interop.torch_modules.importing import imported
    from modspec.interop.torch_modules.references import module_and_examples

    for path in (options.output, options.weights):
        if path and path.is_file():
            raise UsageError(f"will not replace {path}; remove it, or name another")
    module, examples = module_and_examples(options.reference, options.input)
    found = imported(module, examples)
    print_diagnostics(found.report.warnings, found.report.sources)
    if options.weights:
        state = found.model(module).state_dict()
        write_file(options.weights, safetensors.torch.save(state))
    if options.output:
        write_file(options.output, found.text.encode())
        print(found.report.summary(), f"wrote {options.output}", sep="\n")
    else:
        print(found.text, end="")
    return 0
