"""The whole pipeline: text → syntax tree → IR → report → package. It touches no user's file."""

import contextlib
from collections.abc import Iterator, Mapping

from modspec import ir
from modspec.analysis.check.verdict import check
from modspec.analysis.growth.estimate import with_estimate
from modspec.analysis.growth.variants import Variants
from modspec.analysis.report import Report
from modspec.diagnostics import START, Sources, SpecError
from modspec.elaboration.model import elaborate
from modspec.resources import SHIPPED, shipped_spec
from modspec.syntax.formatting import formatted
from modspec.syntax.tree import Param
from modspec.syntax.uses import Reader, check_length, parse_with_uses


def _no_files(path: str) -> str:
    if path.startswith(SHIPPED):
        return shipped_spec(path)
    raise FileNotFoundError(0, "this spec is not in a file")


def check_source(
    source: str, overrides: Mapping[str, str], name: str = "<spec>", read: Reader = _no_files
) -> Report:
    """Raises `SpecError` if the spec is rejected, and `UsageError` if an override is wrong."""
    sources = Sources(name, {"": source})
    with _shown_in(sources):
        spec = parse_with_uses(sources.texts, read)
        model, warnings = elaborate(spec, overrides)
        variants = Variants(spec, overrides, model, sum(map(len, sources.texts.values())))
        return with_estimate(check(model, sources, warnings), variants)


def elaborate_source(
    source: str, overrides: Mapping[str, str], name: str, read: Reader
) -> ir.Model:
    """The model, unchecked."""
    sources = Sources(name, {"": source})
    with _shown_in(sources):
        return elaborate(parse_with_uses(sources.texts, read), overrides)[0]


def declared_params(source: str, name: str, read: Reader) -> list[str]:
    sources = Sources(name, {"": source})
    with _shown_in(sources):
        return [param.name.text for param in parse_with_uses(sources.texts, read).every(Param)]


def format_source(source: str, name: str) -> str:
    with _shown_in(Sources(name, {"": source})):
        check_length(len(source), START)
        return formatted(source)


@contextlib.contextmanager
def _shown_in(sources: Sources) -> Iterator[None]:
    try:
        yield
    except SpecError as failure:
        raise SpecError(failure.diagnostics, sources) from None


def package_files(report: Report) -> dict[str, str]:
    # Imported here so that checking a spec does not wait for jinja2.
    from modspec.codegen.package import generate

    return generate(report)
