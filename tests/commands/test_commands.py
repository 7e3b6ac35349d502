"""The command line, and how it treats the user's files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from modspec.commands.cli import main
from support import SPECS, net

SOURCE = net("a: Linear(width)  # ширина", before="param width = 4")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def compiled(spec_file):
    spec = spec_file(SOURCE, "tiny.mod")
    assert main(["compile", str(spec)]) == 0
    return spec, spec.with_name("tiny")


def test_no_command_imports_torch(tmp_path):
    spec = str(SPECS / "gpt.mod")
    calls = [["check", spec], ["explain", spec], ["compile", spec, "-o", str(tmp_path / "gpt")]]
    program = (
        "import sys; from modspec.commands.cli import main;"
        f"sys.exit(sum(map(main, {calls})) + ('torch' in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_explain_leads_with_the_verdict_and_folds_repeats(capsys):
    assert main(["explain", str(SPECS / "ordinary/prenorm.mod"), "-D", "depth=8"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "GPT: the best rate is expected to hold over vocab, width, depth."
    assert "- the heads of `Heads` share the size evenly (line 11)" in lines
    # The stream enters at size 2 and leaves at 6, and each of 12 weights has 1/12 of the mass.
    assert "blocks.{0..7}.mlp.down.weight [64, 256] Spectral - 0.25 0.0625" in lines
    assert "head float[?time, 65] 4,160 1.06M 8.3% 1" in lines


def test_explain_shows_vast_bounds_only_when_asked(capsys):
    assert main(["explain", str(SPECS / "gpt.mod")]) == 0
    assert "e+" not in capsys.readouterr().out
    assert main(["explain", str(SPECS / "gpt.mod"), "--bounds"]) == 0
    assert "e+" in capsys.readouterr().out
    assert main(["explain", str(SPECS / "mlp.mod")]) == 0
    assert "sensitivity to the weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [["missing.mod"], ["."], [str(SPECS / "mlp.mod"), "-D", "depth=2"]]
)
def test_a_wrong_call_has_status_2(arguments, capsys):
    assert main(["check", *arguments]) == 2
    assert capsys.readouterr().err.startswith("modspec: error:")


@pytest.mark.parametrize("arguments", [[], ["check"], ["check", "a.mod", "-D", "width"]])
def test_a_malformed_call_has_status_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@pytest.mark.parametrize(
    "saved",
    [
        SOURCE.encode("utf-8-sig"),
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("\n", "\r").encode(),
        SOURCE.replace(" ", "\t").encode(),
        SOURCE.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        SOURCE.rstrip().encode(),
    ],
    ids=["byte-order mark", "CRLF", "CR", "tabs", "no-break spaces", "no last newline"],
)
def test_a_spec_as_people_save_it_gives_the_same_package(saved, compiled, tmp_path):
    other = tmp_path / 'it\'s a """copy""".mod'
    other.write_bytes(saved)
    assert main(["compile", str(other), "-o", str(tmp_path / "copy")]) == 0
    assert contents(tmp_path / "copy") == contents(compiled[1])


def test_another_encoding_is_named(tmp_path, capsys):
    (spec := tmp_path / "wide.mod").write_text(SOURCE, encoding="utf-16")
    assert main(["check", str(spec), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["diagnostics"][0]["code"] == "encoding"
    assert main(["check", str(spec)]) == 1
    assert "save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["my-model.v2.mod", "torch.mod", "class.mod", "random.mod"])
def test_a_stem_that_python_cannot_import_asks_for_a_folder(name, spec_file, tmp_path, capsys):
    assert main(["compile", str(spec_file(SOURCE, name))]) == 2
    assert "name one with -o" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_compiling_again_replaces_the_package(compiled):
    spec, folder = compiled
    (folder / "__pycache__").mkdir()
    (folder / "__pycache__" / "model.pyc").touch()
    model = folder / "model.py"
    model.write_bytes(model.read_bytes().replace(b"\n", b"\r\n"))
    assert main(["compile", str(spec), "-D", "width=9"]) == 0
    assert "WIDTH = 9" in model.read_text()
    assert sorted(path.name for path in spec.parent.iterdir()) == ["tiny", "tiny.mod"]


@pytest.mark.parametrize("name", ["model.py", "_runtime/norms.py", "notes.txt", "modspec.json"])
def test_the_users_files_are_never_replaced(name, compiled, capsys):
    spec, folder = compiled
    (folder / name).write_text("mine")
    before = contents(spec.parent)
    assert main(["compile", str(spec), "-D", "width=9"]) == 2
    assert "will not replace" in capsys.readouterr().err
    assert contents(spec.parent) == before


def test_a_rejected_spec_writes_nothing(compiled):
    spec, _ = compiled
    before = contents(spec.parent)
    assert main(["compile", str(spec), "-D", "width=0"]) == 1
    assert contents(spec.parent) == before


def test_a_failed_swap_leaves_the_old_package(compiled, monkeypatch):
    spec, _ = compiled
    before, rename = contents(spec.parent), Path.rename

    def failing(source, target):
        if source.name.startswith(".modspec") and not source.suffix:
            raise OSError("no room")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    monkeypatch.setattr("modspec.writing._exchange", lambda *_: False)
    assert main(["compile", str(spec), "-D", "width=9"]) == 2
    assert contents(spec.parent) == before
