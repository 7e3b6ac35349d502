"""The package as text: tidy, deterministic, short at any depth, and free of modspec."""

import os
import subprocess
import sys

import pytest
import torch

from modspec.driver import package_files
from modspec.files import SpecFile, write_package
from random_specs import random_spec
from support import EXAMPLES, ROOT, SPECS, check, net

GPT = (SPECS / "gpt.mod").read_text()


def run(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_packages_pass_ruff_and_strict_mypy(tmp_path):
    reports = [check(path.read_text()) for path in sorted(SPECS.glob("*.mod"))]
    reports += [SpecFile(path).check({}) for path in sorted(EXAMPLES.glob("*.mod"))]
    reports += [random_spec(seed)[1] for seed in range(25)]
    reports.append(check(net("(Linear(2), Repeat(2, Repeat(2, Linear(3))))")))
    # One package holds every model, and all of the runtime that any of them uses.
    files = {}
    for number, report in enumerate(reports):
        generated = package_files(report)
        files = generated | files
        files[f"plan{number}.py"] = generated["plan.py"]
        files[f"model{number}.py"] = generated["model.py"].replace(".plan ", f".plan{number} ")
    write_package(files, tmp_path / "nets")
    assert "passed" in run("-m", "ruff", "check", "--isolated", "--no-cache", tmp_path)
    cache = ROOT / ".mypy_cache"
    assert "Success" in run("-m", "mypy", "--strict", "--cache-dir", cache, "nets", cwd=tmp_path)


def test_the_model_reads_like_the_spec():
    model = package_files(check(GPT))["model.py"]
    for line in [
        "class Attention(nn.Module):",
        'q = rope(split_heads(self.q(x), width=32), cache=past["rope"])',
        'x = 0.875 * x + self.attn(x, past["attn"]) / 8',
        "self.blocks = nn.ModuleList(Block() for _ in range(4))",
        "for index, block in enumerate(self.blocks):",
    ]:
        assert line in model


def test_a_package_carries_only_the_runtime_that_it_uses():
    unet, gpt = (
        package_files(SpecFile(EXAMPLES / name).check({})) for name in ("unet.mod", "gpt.mod")
    )
    assert {"_runtime/nn/cache.py", "_runtime/nn/attention.py"} <= gpt.keys() - unet.keys()
    assert "_runtime/kernels/product.py" in unet


def test_depth_1000_is_no_longer_than_depth_4():
    shallow, deep = (package_files(check(GPT, depth=depth)) for depth in (4, 1000))
    assert {name: text.count("\n") for name, text in deep.items()} == {
        name: text.count("\n") for name, text in shallow.items()
    }


def test_output_does_not_depend_on_the_hash_seed(tmp_path):
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        run("-m", "modspec", "compile", SPECS / "gpt.mod", "-o", tmp_path / seed, env=environment)
    assert (tmp_path / "1/modspec.json").read_text() == (tmp_path / "2/modspec.json").read_text()


def test_a_package_trains_without_modspec_or_its_dependencies(tmp_path):
    write_package(package_files(check((SPECS / "mlp.mod").read_text(), width=16)), tmp_path / "mlp")
    program = """
import sys
sys.modules.update(dict.fromkeys(["modspec", "lark", "pydantic", "triton", "tqdm", "numpy"]))
import torch
from mlp import MLP, MLPOptimizer
torch.manual_seed(0)
model, x, y = MLP(), torch.randn(32, 784), torch.randint(10, (32,))
optimizer = MLPOptimizer(model)
for _ in range(100):
    optimizer.zero_grad()
    (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
    optimizer.step()
print(loss.item())
"""
    assert float(run("-c", program, cwd=tmp_path)) < 0.1


@pytest.mark.parametrize("name", ["torch", "F", "x", "self", "rope", "range", "nn", "Tensor", "l"])
def test_the_users_names_cannot_clobber_pythons(name, load):
    source = f"""
        input {name}: float[3, 8]
        module M = a: Linear(8) >> b: Linear(8) + {name}
        model Net = (RMSNorm >> {name}: M >> Abs, ReLU, Rope)
            >> Repeat(2, Identity) >> Attend >> Rope
    """
    model = load(source).Net()
    assert model(torch.randn(2, 3, 8)).shape == (2, 3, 8)
    assert list(model.state_dict()) == [f"{name}.a.weight", f"{name}.b.weight"]


def test_the_gpt_example_learns_from_a_file_as_people_save_it(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_text("the quick brown fox jumps over the lazy dög\r\n" * 40, "utf-8-sig", newline="")
    printed = run(EXAMPLES / "train_gpt.py", text, "--steps=80", "--width=32", "--depth=1")
    assert float(printed.split("held-out loss: ")[1].split()[0]) < 0.5
    assert "lazy dög\nthe quick" in printed
