"""`modspec audit`."""

from argparse import Namespace

from modspec.commands.options import Commands, add_count, add_json_option, add_spec_command, checked
from modspec.loading import import_package
from modspec.reports.formats import to_json


def add_command(commands: Commands) -> None:
    parser = add_spec_command(commands, "audit", "search for a case that breaks a claim", _run)
    add_count(parser, "--iterations", 15, "of each search")
    add_count(parser, "--restarts", 3, "searches for each claim")
    add_count(parser, "--length", 8, "of dynamic axes")
    parser.add_argument("--seed", type=int, default=0)
    add_json_option(parser)


def _run(options: Namespace) -> int:
    import torch

    from modspec.reports.audit import audit_json, audit_text
    from modspec.verification.audit import audit

    report = checked(options)
    torch.manual_seed(options.seed)
    search = {name: getattr(options, name) for name in ("iterations", "restarts", "length")}
    findings = audit(report, import_package(report, options.spec), **search)
    print(to_json(audit_json(findings)) if options.json else audit_text(findings))
    return int(any(finding.breaks_claim for finding in findings))
