"""The Triton kernels, run by Triton's interpreter and built for GPUs that need not be here."""

import copy
import importlib
import subprocess
import sys
from collections import defaultdict
from unittest import mock

import pytest
import torch
from test_optimizer_numbers import every_variant, state_of
from test_polar import hard_matrices

import modspec
from modspec.runtime.distributed.layout import Layout
from modspec.runtime.norms import Spectral
from modspec.runtime.optim.backend import backend
from modspec.runtime.optim.batching import Slot
from modspec.runtime.optim.guard import SkipCounter
from modspec.runtime.optim.rules import rules_for
from modspec.runtime.optim.settings import Settings
from modspec.runtime.optim.stepper import Stepper
from modspec.runtime.plan import Weight
from support import assert_identical, set_gradients, snapshot

triton = pytest.importorskip("triton")

# Float16 products, weights of several blocks with a ragged end, and batches of more than one.
SPEC = """
input tokens: index[?time]
model Kernels =
    embed: Embed(7, 36)
    >> blocks: Repeat(2, up: Linear(70, bias = true) >> ReLU >> down: Linear(36))
    >> head: Linear(1)
"""


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    """A package of its own, since Triton decides whether to interpret as a kernel is defined."""
    spec = tmp_path_factory.mktemp("kernels") / "kernels.mod"
    spec.write_text(SPEC)
    package = modspec.load(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        for name in ("passes", "norms"):
            importlib.import_module(f"._runtime.kernels.{name}", package.__name__)
    return package


@pytest.fixture
def package(interpreted, gpu_tuning, monkeypatch):
    # Triton's own can be interpreted only if that was on when Triton was imported.
    tl = importlib.import_module("triton.language")
    for name, combine in (("sum", tl.standard._sum_combine), ("max", tl.standard._elementwise_max)):
        monkeypatch.setattr(tl, name, lambda x, axis, f=combine: tl.reduce(x, axis, f))
    return interpreted


def twins(package, dtype=torch.float32, lr=0.1, **options):
    """A model and its optimizer with the kernels, and the same without."""
    model = package.Kernels().to(dtype)
    return [
        (each, package.KernelsOptimizer(each, lr, 0.8, weight_decay=0.3, triton=use, **options))
        for each, use in ((model, True), (copy.deepcopy(model), False))
    ]


def assert_twins_agree(pairs, tolerance=2e-4, factor=1.0, prepare=lambda model: None):
    for model, optimizer in pairs:
        for step in range(2):
            set_gradients(model, step, factor)
            prepare(model)
            optimizer.step()
    weights, states = zip(*(unrounded(*pair) for pair in pairs), strict=True)
    torch.testing.assert_close(*weights, atol=tolerance, rtol=tolerance)
    # The torch path measures these in float16.
    sides = [[state.pop("long_side_rms", 0) for state in each] for each in states]
    torch.testing.assert_close(*sides, atol=0, rtol=1e-3)
    torch.testing.assert_close(*states, atol=1e-6 * factor, rtol=1e-5)


def unrounded(model, optimizer):
    """The weights with their rounding errors put back, and the rest of the state."""
    states = list(state_of(optimizer).values())
    pairs = zip(model.parameters(), states, strict=True)
    return [p.detach().double() + state.pop("rounding_error", 0) for p, state in pairs], states


@pytest.fixture
def fallbacks(package):
    """Counts the batches that the kernels hand to the torch passes."""
    runtime = package._runtime
    with mock.patch.object(
        runtime.kernels.passes,
        "passes",
        wraps=runtime.optim.passes,
        ROUNDING_ERROR="rounding_error",
    ) as passes:
        yield passes


@pytest.mark.parametrize("shape", [(2, 40, 100), (3, 130, 70), (1, 300, 64)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_symmetric_products_equal_float64s(shape, transposed, package):
    product = package._runtime.kernels.product.symmetric_product
    x = torch.randn(shape).half()
    x = x.mT.contiguous().mT if transposed else x
    with mock.patch.object(package._runtime.kernels.product, "full_product", None):
        gram = product(x, x.mT, alpha=1 / 64)
        fused = product(gram, gram, gram, beta=-3, alpha=0.5)
    for found, exact in [
        (gram, x.double() @ x.double().mT / 64),
        (fused, 0.5 * gram.double() @ gram.double() - 3 * gram.double()),
    ]:
        torch.testing.assert_close(found.double(), exact, atol=1e-5, rtol=1e-3)
        assert_identical(found, found.mT)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("scale", [1e-36, 1, 1e37])
def test_norms_equal_float64s(axis, scale, package):
    safe_norms, x = package._runtime.kernels.norms.safe_norms, scale * torch.randn(2, 70, 130)
    exact = x.double().norm(dim=axis, keepdim=True)
    torch.testing.assert_close(safe_norms(x, axis), exact, atol=0, rtol=1e-12)
    assert safe_norms(x.mT, axis) is None


def test_other_products_go_to_torch(package):
    product = package._runtime.kernels.product.symmetric_product
    for x in (torch.randn(2, 8, 16), torch.randn(2, 8, 32).half()[..., ::2]):
        assert_identical(product(x, x.mT), x @ x.mT)


@pytest.mark.parametrize("shape", [(64, 64), (48, 120), (130, 72)], ids=str)
def test_the_polar_factor_against_an_svd(shape, package):
    runtime, gradients = package._runtime, hard_matrices(*shape)
    backend = runtime.optim.backend.backend(triton=True)
    method = runtime.linalg.polar.Method(product=backend.product, norms=backend.norms)
    updates = runtime.linalg.polar.orthogonalize_(gradients.clone(), method).double()
    norms = torch.linalg.matrix_norm(updates, 2)
    best = torch.linalg.svdvals(gradients.double()).sum(1)
    assert 0.93 <= norms.min() <= norms.max() <= 1.01
    assert ((updates * gradients).sum((1, 2)) / (best * norms)).min() >= 0.9


@every_variant
def test_steps_equal_the_torch_paths(options, package, fallbacks):
    assert_twins_agree(twins(package, **options))
    assert not fallbacks.mock_calls


@pytest.mark.parametrize("factor", [0, 1e-30, 3e37])
@pytest.mark.parametrize("base", ["momentum", "adam"])
def test_any_scale_of_gradient(factor, base, package):
    assert_twins_agree(twins(package, base=base), factor=factor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights(dtype, package, fallbacks):
    assert_twins_agree(twins(package, dtype))
    assert not fallbacks.mock_calls


def test_a_tensor_rate_and_gradients_at_odd_addresses(package, fallbacks):
    def misalign(model):
        for weight in model.parameters():
            weight.grad = torch.empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight.grad)

    assert_twins_agree(twins(package, lr=torch.tensor(0.05)), prepare=misalign)
    assert not fallbacks.mock_calls


def test_what_the_kernels_cannot_take_goes_to_torch(package, fallbacks):
    def transpose(model):
        weight = model.blocks[1].up.weight
        weight.data, weight.grad = (each.T.contiguous().T for each in (weight.data, weight.grad))

    assert_twins_agree(twins(package), prepare=transpose)
    assert [call[0] for call in fallbacks.mock_calls] == ["measure_rows", "advance", "descend"] * 2
    assert_twins_agree(twins(package, torch.float64))


def test_a_skipped_step_changes_nothing(package):
    model, optimizer = twins(package, base="adam")[0]
    set_gradients(model)
    optimizer.step()
    before = snapshot(model), state_of(optimizer)
    model.blocks[1].up.weight.grad[2, 3] = torch.nan
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_identical((snapshot(model), state_of(optimizer)), before)


def test_autograd_notices_that_the_weights_have_changed(package):
    model, optimizer = twins(package)[0]
    loss = model(torch.randint(7, (2, 3))).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_captured_table_keeps_a_source_that_later_steps_leave_alone(package):
    uploads = package._runtime.kernels.addresses
    table = uploads.AddressTable(torch.device("cpu"))
    table.holding([1, 2])
    with mock.patch.object(uploads, "capturing", return_value=True):
        assert table.holding([3, 4]).tolist() == [3, 4]
        assert table.holding([5, 6]) is None
    assert table.holding([7, 8]).tolist() == [7, 8]
    assert [source.tolist() for source in table._captured] == [[3, 4]]


def test_triton_is_needed_only_when_asked_for(spec_file):
    script = f"""
import sys
from collections import defaultdict
sys.modules["triton"] = None
import modspec
package = modspec.load({str(spec_file(SPEC))!r})
model = package.Kernels()
model.head.weight.sum().backward()
package.KernelsOptimizer(model).step()
print("stepped")
package.KernelsOptimizer(model, triton=True)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.stdout == "stepped\n", done.stderr
    assert "triton=True needs Triton" in done.stderr


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def build(request, monkeypatch, tmp_path):
    """Compile the launches that a call makes, with the argument types that Triton would infer."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target, built = GPUTarget("cuda", request.param, 32), []
    compiler = make_backend(target)

    def compile_launch(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
        options, *source = kernel._pack_args(compiler, kwargs, *bind(*args, **kwargs))
        built.append(triton.compile(ASTSource(kernel, *source), target, vars(options)))

    monkeypatch.setattr(JITFunction, "run", compile_launch)
    for name in ("product", "passes", "norms"):
        monkeypatch.setattr(f"modspec.runtime.kernels.{name}.reachable", lambda _: True)
    return built


def test_the_product_builds_for_tensor_cores(build):
    from modspec.runtime.kernels.product import symmetric_product

    tall = torch.empty(2, 1001, 768, dtype=torch.float16)
    gram = symmetric_product(tall.mT, tall)
    symmetric_product(gram, gram, gram, beta=2, alpha=3)
    wide = torch.empty(2, 50, 100, dtype=torch.float16)
    symmetric_product(wide, wide.mT)
    assert len(build) == 3
    for kernel in build:
        assert kernel.asm["cubin"]
        assert "mma" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 99 * 1024  # The least that an Ampere card allows.


@pytest.mark.parametrize("axis", [-1, -2])
def test_the_norms_build_with_wide_loads(axis, build):
    from modspec.runtime.kernels.norms import safe_norms

    safe_norms(torch.empty(2, 768, 3072), axis)
    assert "ld.global.v4" in build[0].asm["ptx"]


@pytest.mark.parametrize("base", ["momentum", "adam"])
@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 1), (torch.bfloat16, 3)])
def test_the_passes_build_with_wide_loads(dtype, count, base, build, gpu_tuning):
    weights = [torch.empty(48, 48, dtype=dtype) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    planned = Weight("weight", (48, 48), Spectral(), 1)
    settings = Settings(
        torch.tensor(0.1), 0.9, True, 0.1, 2, base, 0.99, "normalize", False, "ball"
    )
    slots = [Slot(planned, w, Layout(), 0, rules_for(planned, settings, ())) for w in weights]
    Stepper(slots, defaultdict(dict), backend(triton=True)).step([settings], SkipCounter())
    assert [kernel.name for kernel in build] == ["rows_kernel", "advance_kernel", "descend_kernel"]
    for kernel in build:
        assert kernel.asm["cubin"]
        assert "ld.global.v4" in kernel.asm["ptx"]
        assert ".f64" not in kernel.asm["ptx"]
    for kernel in build[1:]:
        assert "st.global.v4" in kernel.asm["ptx"]
        assert "st.global.b" not in kernel.asm["ptx"]
