"""`fmt`, `graph`, `compile --check`, colour and syntax colouring."""

import fnmatch
import json
import random
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pygments.lexers
import pytest
from pygments.token import Error, Keyword, Name

from modspec.commands.cli import main
from modspec.driver import format_source
from modspec.syntax.colouring import KEYWORDS
from modspec.syntax.parser import parser
from random_specs import random_spec
from support import EXAMPLES, ROOT, net

EXAMPLE_SPECS = sorted(EXAMPLES.rglob("*.mod"))
every_example = pytest.mark.parametrize("spec", EXAMPLE_SPECS, ids=lambda spec: spec.name)


@every_example
def test_the_examples_are_formatted(spec):
    assert main(["fmt", "--check", str(spec)]) == 0


def test_fmt_spaces_and_indents(spec_file):
    spec = spec_file(
        "\n\n param a=- 1-2 input x :float [ ? t,8 ]#one  \n\n\n\nmodel Net=\n# two\n"
        "(a : Linear( 8,\nmass=2),\n\t-ReLU)>>Concat\n>>Repeat(\n2,Bias\n)"
    )
    assert main(["fmt", "--check", str(spec)]) == 1
    assert main(["fmt", str(spec)]) == 0
    assert spec.read_text().splitlines() == [
        "param a = -1 - 2",
        "input x: float[?t, 8]  #one",
        "",
        "model Net =",
        "    # two",
        "    (a: Linear(8,",
        "               mass = 2),",
        "     -ReLU) >> Concat",
        "    >> Repeat(",
        "        2, Bias",
        "    )",
    ]


@pytest.mark.parametrize("seed", range(30))
def test_fmt_is_idempotent_and_keeps_words_and_comments(seed):
    def words(source):
        return [t.strip() for t in parser().lex(source, dont_ignore=True) if not t.isspace()]

    generator = random.Random(seed)
    clean = generator.choice([random_spec(seed, 1)[0], generator.choice(EXAMPLE_SPECS).read_text()])
    gaps = [" ", " ", "\t ", "\n", "\n\n\n  ", " # é )\n", "\n#\n"]
    messy = "".join(word + generator.choice(gaps) for word in parser().lex(clean))
    tidy = format_source(messy, "spec")
    assert words(tidy) == words(messy)
    assert format_source(tidy, "spec") == tidy


def test_fmt_changes_nothing_if_any_spec_has_a_syntax_error(spec_file):
    good, bad = spec_file("param  a=1"), spec_file("param a = = 1")
    assert main(["fmt", str(good), str(bad)]) == 1
    assert good.read_text() == "param  a=1"


@every_example
def test_graphs_are_svg_whose_boxes_do_not_overlap(spec, tmp_path):
    assert main(["graph", str(spec), "-o", str(tmp_path / "net.svg")]) == 0
    svg = ElementTree.parse(tmp_path / "net.svg").getroot()
    solid = [each for each in svg if each.get("rx") and each.get("stroke") != "#cbd2d9"]
    solid = [each for each in solid if each.get("fill") != "none"]
    boxes = [[float(each.get(key)) for key in ("x", "y", "width", "height")] for each in solid]
    assert len(boxes) > 3
    for number, (x, y, width, height) in enumerate(boxes):
        assert 0 < x < x + width < float(svg.get("width"))
        for left, top, across, down in boxes[:number]:
            assert x > left + across or left > x + width or y > top + down or top > y + height


def test_a_graph_has_shapes_and_shares_and_no_text_of_comments_or_paths(spec_file):
    source = net("Repeat(3, a: Linear(8)) >> b: Linear(2)  # </svg><script>")
    spec = spec_file(source, "<b>&.mod")
    assert main(["graph", str(spec)]) == 0
    svg = spec.with_suffix(".svg")
    texts = [each.text for each in ElementTree.parse(svg).iter() if each.tag.endswith("text")]
    assert {"× 3", "a: Linear", "[8] 16.7%", "b: Linear", "[2] 50%"} <= set(texts)
    assert "script" not in svg.read_text()
    assert main(["graph", str(spec)]) == 0
    svg.write_text("<svg>my own</svg>")
    assert main(["graph", str(spec)]) == 2


def test_compile_check_tells_a_stale_package(spec_file, capsys):
    spec = spec_file(net("Linear(n)", before="param n = 2"), "tiny.mod")
    assert main(["compile", "--check", str(spec)]) == 1
    assert not spec.with_suffix("").exists()
    assert main(["compile", str(spec)]) == 0
    spec.write_text("# A comment changes nothing.\n" + spec.read_text())
    assert main(["compile", "--check", str(spec)]) == 0
    assert main(["compile", "--check", str(spec), "-Dn=3"]) == 1
    assert "is stale: model.py, plan.py" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_follows_the_terminal(terminal, no_color, coloured, spec_file, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    assert main(["check", str(spec_file(net("Relu  # \x1b[2J")))]) == 1
    printed = capsys.readouterr().err
    assert ("\x1b[1;31merror[unknown-name]" in printed) == coloured
    assert "\x1b[2J" not in printed


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_pygments_colours_specs_and_leaves_go_mod_alone():
    lexer = pygments.lexers.get_lexer_for_filename("gpt.mod")
    tokens = [token for spec in EXAMPLE_SPECS for token in lexer.get_tokens(spec.read_text())]
    assert {(Keyword, "model"), (Name.Label, "head"), (Name.Class, "Linear")} <= set(tokens)
    assert Error not in dict(tokens)
    assert pygments.lexers.get_lexer_for_filename("go.mod").name != "modspec"


def test_the_vs_code_grammar_has_every_keyword_and_leaves_go_mod_alone():
    folder = ROOT / "grammar" / "vscode"
    assert f"({'|'.join(KEYWORDS)})" in (folder / "modspec.tmLanguage.json").read_text()
    (language,) = json.loads((folder / "package.json").read_text())["contributes"]["languages"]
    names = ["go.mod", "g.mod", "gpt.mod", "good.mod", "vit.mod"]
    patterns = language["filenamePatterns"]
    assert [n for n in names if any(fnmatch.fnmatch(n, p) for p in patterns)] == names[1:]


def test_a_new_elementwise_bond_takes_one_source_file(tmp_path, spec_file):
    for source, target in (("modspec", ""), ("grammar", "grammar"), ("templates", "templates")):
        shutil.copytree(ROOT / source, tmp_path / "modspec" / target)
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    (tmp_path / "modspec/primitives/softsign.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", page)[1]
    )
    audit = ["audit", str(spec_file(net("Linear(4) >> Softsign"))), "--restarts=1"]
    done = subprocess.run([sys.executable, "-m", "modspec", *audit], cwd=tmp_path, check=False)
    assert done.returncode == 0
