"""Commands that fail, are stopped, or meet the user's own files, and lose nothing."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

import modspec
from modspec.commands.cli import main
from support import MIXED, ROOT, assert_identical, net, snapshot, train

PLAIN = net("Linear(8) >> ReLU >> Linear(3)", before="param width = 4")


def run(*arguments):
    return main(list(map(str, arguments)))


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture
def arrays(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(40, 8)), np.arange(40) % 3
    np.savez(tmp_path / "data.npz", inputs=x, targets=y, test_inputs=x[:5], test_targets=y[:5])
    return tmp_path / "data.npz"


def test_a_function_with_no_value_breaks_its_claim(spec_file, capsys):
    assert run("audit", spec_file(net('Linear(8) >> Custom("torch.sqrt", lipschitz = 0.001)'))) == 1
    assert "BROKEN" in capsys.readouterr().out


def test_a_sweep_finds_functions_beside_the_spec_and_notices_edits(spec_file, arrays, capsys):
    spec = spec_file(net('Linear(3) >> Custom("my_bond.bend", lipschitz = 1)'))
    spec.with_name("my_bond.py").write_text("from my_helper import f\ndef bend(x): return f(x)")
    spec.with_name("my_helper.py").write_text("def f(x): return x.tanh()")
    sweep = ["sweep", spec, "--arrays", arrays, "--lr=0.1", "--steps=2"]
    assert run(*sweep) == run(*sweep) == 0
    spec.with_name("my_helper.py").write_text("def f(x): return x.sin()")
    assert run(*sweep) == 2
    assert "other `Custom` functions" in capsys.readouterr().err

    (other := spec.parent / "other").mkdir()
    (other / "my_bond.py").write_text("def bend(x): return x")
    with pytest.raises(modspec.UsageError, match="rename one"):
        modspec.load(shutil.copy(spec, other))


@pytest.mark.parametrize("path", ["no_such_module.f", "torch.no_such_function"])
def test_a_missing_function_is_named(path, spec_file, capsys):
    assert run("audit", spec_file(net(f'Linear(3) >> Custom("{path}", lipschitz = 1)'))) == 2
    assert "which `Custom` names" in capsys.readouterr().err


def test_certify_says_what_it_used_and_what_its_bound_covers(spec_file, arrays, capsys):
    spec = spec_file(PLAIN)
    torch.save(modspec.load(spec).Net().state_dict(), saved := spec.with_suffix(".pt"))
    assert run("certify", spec, saved, "--arrays", arrays) == 0
    out, err = capsys.readouterr()
    assert "the 40 in `inputs` and `targets`" in out
    assert "not held out" in out
    assert "Among weights whose norms are each no larger" in out
    assert "not using test_inputs, test_targets" in err
    assert run("certify", spec, saved, "--arrays", arrays, "--json") == 0
    assert json.loads(capsys.readouterr().out)["examples"]["arrays"] == ["inputs", "targets"]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.99])
def test_a_truncated_checkpoint_is_named(suffix, share, spec_file, capsys):
    spec = spec_file(PLAIN)
    save = torch.save if suffix == ".pt" else safetensors.torch.save_file
    save(modspec.load(spec).Net().state_dict(), saved := spec.with_suffix(suffix))
    os.truncate(saved, int(share * saved.stat().st_size))
    assert run("certify", spec, saved) == 2
    assert "cut short" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["sweep", "probe", "audit"])
def test_running_out_of_memory_is_named(command, spec_file, arrays, monkeypatch, capsys):
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *_: torch.empty(2**60, dtype=torch.int8))
    data = ["--arrays", arrays, "--vary=width=1,2"] * (command != "audit")
    assert run(command, spec_file(PLAIN), *data) == 2
    assert "ran out of memory" in capsys.readouterr().err


def test_an_interruption_is_quiet(spec_file, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("modspec.commands.explain.Explanation", interrupt)
    assert run("explain", spec_file(PLAIN)) == 130
    assert capsys.readouterr().err == "modspec: interrupted\n"


def test_a_closed_pipe_is_quiet(spec_file):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "modspec", "explain", spec_file(PLAIN)]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_links_use_the_files_beside_their_targets(tmp_path):
    for name, text in {
        "real/net.mod": 'use "parts.mod"\n' + net("Part"),
        "library/parts.mod": 'use "sizes.mod"\nmodule Part = Linear(out)',
        "library/sizes.mod": "param out = 5",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "real/parts.mod").symlink_to("../library/parts.mod")
    (tmp_path / "link.mod").symlink_to("real/net.mod")
    assert modspec.load(tmp_path / "link.mod").Net()(torch.ones(8)).shape == (5,)


def test_probe_replaces_only_its_own_picture(spec_file, tmp_path, capsys):
    probe = ["probe", spec_file(PLAIN), "--vary=width=1,2", "--seeds=1", "--steps=1"]
    (photo := tmp_path / "photo.png").write_bytes(b"mine")
    assert run(*probe, "-o", photo) == 2
    assert photo.read_bytes() == b"mine"
    assert run(*probe) == run(*probe) != 2


def test_a_failed_write_leaves_the_old_file(spec_file, monkeypatch, capsys):
    def full(_):
        raise OSError(28, "No space left on device")

    spec = spec_file(PLAIN.replace(" >> ", ">>"))
    assert run("graph", spec) == 0
    before = {path: path.read_bytes() for path in spec.parent.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    assert run("graph", spec) == run("fmt", spec) == 2
    assert capsys.readouterr().err.count("No space left") == 2
    assert {path: path.read_bytes() for path in spec.parent.iterdir()} == before


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot swap two folders")
def test_a_kill_after_any_rename_leaves_a_whole_package(spec_file):
    spec = spec_file(PLAIN)
    assert run("compile", spec) == 0
    code = """
import os, sys
from modspec.commands.cli import main
rename = os.rename
os.rename = lambda *paths: (rename(*paths), os._exit(9))
main(sys.argv[1:])
"""
    python(code, "compile", spec, "-D", "width=5")
    assert 0 in (run("compile", spec, "--check"), run("compile", spec, "--check", "-D", "width=5"))


@pytest.mark.parametrize(("mark", "ending"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_formatting_keeps_line_ends_and_permissions(mark, ending, spec_file):
    spec, tidy = spec_file(""), "input x: float[8]\nmodel Net = Linear(2) >> ReLU\n"
    spec.write_bytes((mark + tidy.replace(" >> ", ">>").replace("\n", ending)).encode())
    spec.chmod(0o640)
    assert run("fmt", spec) == 0
    assert spec.read_bytes() == (mark + tidy.replace("\n", ending)).encode()
    assert spec.stat().st_mode & 0o777 == 0o640


def test_a_clone_works_without_an_editable_install(spec_file):
    code = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from modspec.commands.cli import main
sys.exit(main(sys.argv[1:]))
"""
    done = python(code, "compile", spec_file(PLAIN), cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_a_pickle_opens_in_another_process_without_the_spec(mixed, tmp_path):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    train(model, optimizer, range(2))
    (tmp_path / "saved").write_bytes(pickle.dumps((optimizer, model)))
    code = """
import pickle, sys
from support import ROOT
from support import train
optimizer, model = pickle.load(open(sys.argv[1], "rb"))
train(model, optimizer, range(2, 3))
pickle.dump(model, open(sys.argv[1], "wb"))
"""
    done = python(code, tmp_path / "saved", cwd=ROOT / "tests")
    assert done.returncode == 0, done.stderr
    train(model, optimizer, range(2, 3))
    back = pickle.loads((tmp_path / "saved").read_bytes())
    assert type(back) is mixed.Net
    assert_identical(snapshot(back), snapshot(model))


def test_threads_load_one_whole_package(spec_file):
    spec = spec_file(MIXED.replace("Net", "Threaded"))
    with ThreadPoolExecutor(4) as pool:
        classes = set(pool.map(lambda _: modspec.load(spec).ThreadedOptimizer, range(8)))
    assert len(classes) == 1
