"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import contextlib
import re
import runpy
import shlex
import shutil
import sys

import pytest

from modspec import limits
from modspec.commands.cli import main
from modspec.driver import format_source
from support import EXAMPLES, ROOT, check

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"(?s)```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"))


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if anchor else []
        assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "source", [text for page in PAGES for kind, text in blocks(page) if kind == "modspec"]
)
def test_specs_are_accepted_and_formatted(source):
    assert not check(source).warnings
    assert format_source(source, "spec") == source


@pytest.mark.parametrize(
    "name",
    ["tutorial.md", "api.md", "optimizer.md", "importing.md", "frameworks.md", "training.md"],
)
def test_a_page_can_be_followed_from_top_to_bottom(name, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {}
    with contextlib.chdir(tmp_path):
        for kind, text in blocks(DOCS / name):
            if named := re.match(r"# (\w+\.\w+)\n", text):
                (tmp_path / named[1]).write_text(text, encoding="utf-8")
            elif kind == "python":
                exec(text, namespace)  # noqa: S102
            elif kind == "sh":
                assert not any(main(shlex.split(line)[1:]) for line in text.splitlines())
    for module in [
        name for name in sys.modules if name.partition(".")[0] in ("net", "data", "mine")
    ]:
        del sys.modules[module]


def test_the_primitives_page_is_current():
    page = runpy.run_path(str(DOCS / "primitives.py"))["page"]()
    assert (DOCS / "primitives.md").read_text("utf-8") == page, "run python docs/primitives.py"


def test_the_stated_limits_are_the_real_ones():
    stated = (DOCS / "language.md").read_text("utf-8").partition("## Limits")[2]
    for name in (
        "SOURCE_CHARACTERS",
        "NESTING",
        "ELABORATION_STEPS",
        "UNROLLED_PARTS",
        "USED_FILES",
    ):
        assert f"| {getattr(limits, name):,} |" in stated
