"""The package as text: tidy, deterministic, short at any depth, and free of modspec."""

import copy
import os
import re
import subprocess
import sys
import weakref

import pytest
import torch

import modspec
from modspec.driver import package_files
from modspec.files import SpecFile, write_package
from oracles import interpret_model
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
        "def __init__(self, width: int, head_width: int) -> None:",
        "self.q = nn.Linear(width, width, bias=False)",
        'x = (1 - self.rate) * x + self.rate * self.attn(x, past["attn"])',
        "for index, block in enumerate(self.blocks):",
    ]:
        assert line in model


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.mod")), ids=lambda path: path.stem)
def test_an_example_has_no_numbered_class_bare_factor_or_private_name(path):
    model = package_files(SpecFile(path).check({}))["model.py"].split('"""', 2)[2]
    assert not re.search(r"class \w*[a-z]\d+\(", model)
    assert not re.search(r"\d\.\d+ \* x|\* unembed|(torch|nn|F)\.[\w.]*\b_", model)
    assert max(map(len, model.splitlines())) <= 100


def classes_in(source, **params):
    return re.findall(
        r"^class (\w+)", package_files(check(source, **params))["model.py"], re.MULTILINE
    )


def test_a_module_is_one_class_at_every_size_and_depth_of_recursion():
    mlp = "module Mlp(hidden) = up: Linear(hidden) >> ReLU >> down: Linear(3)"
    assert classes_in(net("a: Mlp(5) >> b: Mlp(7) >> c: Mlp(9)", before=mlp)) == ["Mlp", "Net"]
    unet = (EXAMPLES / "unet.mod").read_text()
    assert classes_in(unet, levels=6) == classes_in(unet, levels=3)


def test_a_layer_that_is_passed_in_belongs_to_one_copy(load):
    source = net(
        "a: Repeat(2, Pair(Linear(8))) >> b: Repeat(2, Pair(Gain))",
        before="module Pair(inner) = first: inner >> second: Linear(8)",
    )
    assert classes_in(source) == ["Pair", "Net"]
    assert len(list(load(source).Net().parameters())) == 8


def test_the_layers_are_torchs_own_and_tools_find_them():
    model = modspec.load(EXAMPLES / "gpt.mod", depth=1).GPT()
    assert (type(model.embed), type(model.head)) == (torch.nn.Embedding, torch.nn.Linear)
    tokens = torch.randint(65, (2, 5))
    with pytest.warns((DeprecationWarning, UserWarning)):
        quantized = torch.ao.quantization.quantize_dynamic(model)
    assert not any(type(layer) is torch.nn.Linear for layer in quantized.modules())
    torch.testing.assert_close(quantized(tokens), model(tokens), atol=0.2, rtol=0)


def test_a_deleted_model_is_freed_at_once(mixed):
    weight = weakref.ref(copy.deepcopy(mixed.Net()).head.weight)
    assert weight() is None


@pytest.mark.parametrize("name", ["GRU", "Gain", "scan", "Linear"])
def test_a_model_may_have_the_name_of_a_layer(name, load):
    package = load(f"input x: float[3, 4] model {name} = GRU(4) >> (Gain, Tanh) >> Scan")
    assert getattr(package, name)()(torch.randn(2, 3, 4)).shape == (2, 3, 4)


def test_a_package_carries_only_the_runtime_that_it_uses():
    unet, gpt = (
        package_files(SpecFile(EXAMPLES / name).check({})) for name in ("unet.mod", "gpt.mod")
    )
    assert {"_runtime/nn/cache.py", "_runtime/nn/attention.py"} <= gpt.keys() - unet.keys()
    assert "_runtime/kernels/product.py" in unet


@pytest.mark.parametrize(
    "path",
    [SPECS / "gpt.mod", EXAMPLES / "gpt.mod", *sorted(SPECS.glob("ordinary/*.mod"))],
    ids=str,
)
def test_depth_1000_is_no_longer_than_depth_4(path):
    shallow, deep = (package_files(check(path.read_text(), depth=depth)) for depth in (4, 1000))
    for name in ("model.py", "plan.py"):
        assert deep[name].count("\n") <= shallow[name].count("\n")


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


def test_params_inputs_labels_and_the_model_may_have_like_names(load):
    source = """
        param w = 4 param k = 2 param training = 3
        input W: float[w]
        module M(range) = k: Linear(range) >> RMSNorm >> w: Linear(w) / k >> Dropout(training / 10)
        model layer = (K: Linear(w), Tanh) >> Multiply >> Identity / k >> Repeat(k, M(training))
    """
    model, x = load(source).layer().double().eval(), torch.randn(2, 4).double()
    (expected,) = interpret_model(check(source).model, [x], model.state_dict())
    torch.testing.assert_close(model(x), expected)


def test_the_gpt_example_learns_from_a_file_as_people_save_it(tmp_path):
    text = tmp_path / "a text.txt"
    text.write_text("the quick brown fox jumps over the lazy dög\r\n" * 40, "utf-8-sig", newline="")
    printed = run(EXAMPLES / "train_gpt.py", text, "--steps=80", "--width=32", "--depth=1")
    assert float(printed.split("held-out loss: ")[1].split()[0]) < 0.5
    assert "lazy dög\nthe quick" in printed
