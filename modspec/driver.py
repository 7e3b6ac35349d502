"""The whole pipeline: text → syntax tree → IR → report → package. It touches no user's file."""

from collections.abc import Mapping

from modspec.analysis.check import check
from modspec.analysis.report import Report
from modspec.diagnostics import SpecError
from modspec.elaboration.model import elaborate
from modspec.syntax.parser import parse_spec


def check_source(source: str, overrides: Mapping[str, str], name: str = "<spec>") -> Report:
    """Raises `SpecError` if the spec is rejected, and `UsageError` if an override is wrong."""
    try:
        model, warnings = elaborate(parse_spec(source), overrides)
        return check(model, warnings)
    except SpecError as failure:
        raise SpecError(failure.diagnostics, name, source) from None


def package_files(report: Report) -> dict[str, str]:
    # Imported here so that checking a spec does not wait for jinja2.
    from modspec.codegen.package import generate

    return generate(report)
