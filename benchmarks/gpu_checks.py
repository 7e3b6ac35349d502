"""What only a GPU can confirm. gpu.py runs these under pytest, with the packages on the path."""

import contextlib
import copy
import os

import bounded
import checked
import pytest
import torch
from checked._runtime import devices as tuning
from checked._runtime.linalg import polar
from checked._runtime.optim import backend, pacing

from measures import gradient, quality

DRY_RUN = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if DRY_RUN else "cuda")
SHAPES = [(34, 60)] if DRY_RUN else [(768, 768), (3072, 768), (768, 3072), (1001, 328), (64, 64)]
VARIANTS = [{"base": "adam"}]
if DRY_RUN:
    for tunings in (tuning.TUNINGS, bounded._runtime.devices.TUNINGS):
        tunings["cpu"] = tunings["cuda"]
else:
    VARIANTS += [{}, {"update": "normalize", "nesterov": False}, {"accurate": True}]
    VARIANTS += [{"slow_momentum": 0, "constraint": "manifold"}]

both_backends = pytest.mark.parametrize("triton", [False, True], ids=["torch", "triton"])
every_variant = pytest.mark.parametrize("options", VARIANTS, ids=str)


@pytest.fixture(autouse=True)
def _seeded_and_ramped(monkeypatch):
    """The slow momentum and the balance of rows then act in full from the second step."""
    torch.manual_seed(0)
    monkeypatch.setattr(pacing, "_RAMP_STEPS", 1)


@pytest.fixture(params=["ieee"] if DRY_RUN else ["ieee", "tf32"])
def precision(request):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = request.param
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def built(dtype=torch.float32, package=checked, **options):
    torch.manual_seed(0)
    with DEVICE:
        model, lr = package.Net().to(dtype), torch.tensor(0.1)
    return model, package.NetOptimizer(model, lr, 0.9, **{"weight_decay": 0.1} | options)


def set_gradients(model, seed, size=1):
    """In place, where there are any, since a graph reads fixed addresses."""
    torch.manual_seed(seed)
    for weight in model.parameters():
        noise = size * torch.randn_like(weight)
        weight.grad = noise if weight.grad is None else weight.grad.copy_(noise)


def everything(model, optimizer):
    """The weights with their rounding errors put back, and the rest of the state."""
    states = copy.deepcopy(list(optimizer.state_dict()["state"].values()))
    pairs = zip(model.parameters(), states, strict=True)
    return [p.detach().double() + state.pop("rounding_error", 0) for p, state in pairs], states


@contextlib.contextmanager
def waiting_forbidden():
    set_mode = (lambda _: None) if DRY_RUN else torch.cuda.set_sync_debug_mode
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@both_backends
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_polar_factor_against_a_float64_svd(shape, triton):
    noise = torch.randn(shape, device=DEVICE)
    uneven_rows = noise * torch.randn(shape[0], 1, device=DEVICE).mul(3).exp()
    hard = [1 + 0.1 * noise, uneven_rows, noise.cumsum(0).cumsum(0), noise[:, :1] * noise[:1]]
    gradients = torch.stack([gradient(*shape, DEVICE), noise, 1e-30 * noise, 1e30 * noise, *hard])
    chosen = backend.backend(triton=triton)
    method = polar.Method(product=chosen.product, norms=chosen.norms)
    updates = polar.orthogonalize_(gradients.clone(), method)
    norms, efficiencies = zip(*map(quality, updates, gradients), strict=True)
    assert 0.93 <= min(norms) <= max(norms) <= 1.01
    assert min(efficiencies) >= 0.85


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_symmetric_product_against_float64(shape):
    product = backend.backend(triton=True).product
    x = torch.randn(3, *shape, device=DEVICE).half()
    for left in (x, x.mT):
        gram = product(left, left.mT, alpha=1 / left.shape[2])
        exact = left.double() @ left.double().mT / left.shape[2]
        torch.testing.assert_close(gram.double(), exact, atol=1e-4, rtol=1e-3)
        exact = 0.5 * gram.double() @ gram.double() - 3 * gram.double()
        fused = product(gram, gram, gram, beta=-3, alpha=0.5)
        torch.testing.assert_close(fused.double(), exact, atol=1e-4, rtol=1e-3)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernels_step_as_torch_does(dtype, options):
    results = []
    for triton in (False, True):
        model, optimizer = built(dtype, triton=triton, **options)
        for step, size in enumerate(
            [1, 100, *[1e-3] * (0 if DRY_RUN else 12)]
        ):  # Clip, then brake.
            set_gradients(model, step, size)
            optimizer.step()
        results.append(everything(model, optimizer))
    torch.testing.assert_close(*results, atol=5e-4, rtol=max(2e-3, 4 * torch.finfo(dtype).eps))


@both_backends
def test_a_step_has_modular_norm_lr(triton, precision):
    model, optimizer = built(triton=triton, weight_decay=0)
    before = copy.deepcopy(model.state_dict())
    set_gradients(model, 0)
    optimizer.step()
    moved = {key: weight - before[key] for key, weight in model.state_dict().items()}
    assert 0.098 <= model.modular_norm(moved) <= 0.102


@both_backends
@pytest.mark.parametrize("constraint", ["ball", "manifold"])
def test_bounds_hold_by_a_float64_svd(precision, constraint, triton):
    model, optimizer = built(package=bounded, triton=triton, constraint=constraint, weight_decay=0)
    set_gradients(model, 0)
    optimizer.step()
    with waiting_forbidden():
        for _ in range(1 if DRY_RUN else 30):
            optimizer.step()
    shares = [
        w.norm.measure(w.find(model)).item() / (w.radius * w.bound) for w in model.weight_plan
    ]
    assert 0.9 <= min(shares) <= max(shares) <= 1 + 1e-4


@both_backends
@every_variant
def test_no_step_after_the_first_waits_for_the_device(options, triton):
    model, optimizer = built(triton=triton, **options)
    set_gradients(model, 0)
    optimizer.step()
    for step in range(2):
        model.zero_grad()
        set_gradients(model, step)
        with waiting_forbidden():
            optimizer.step()


@both_backends
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
@pytest.mark.filterwarnings("ignore:skipped a step")
def test_a_bad_gradient_skips_the_step(poison, triton):
    model, optimizer = built(triton=triton, base="adam")
    set_gradients(model, 0)
    optimizer.step()
    before = everything(model, optimizer)
    model.head.weight.grad[2, 3] = poison
    with waiting_forbidden():
        optimizer.step()
    torch.testing.assert_close(everything(model, optimizer), before, atol=0, rtol=0)
    assert optimizer.skipped_steps == 1


@both_backends
@every_variant
@pytest.mark.skipif(DRY_RUN, reason="graphs need CUDA")
@pytest.mark.filterwarnings("ignore:skipped a step")
def test_a_graph_follows_the_rate_the_gradients_and_the_guard(options, triton):
    results = []
    for captured in (False, True):
        model, optimizer = built(triton=triton, **options)
        set_gradients(model, 0)
        optimizer.step()
        for weight in model.parameters():  # New addresses, as a captured backward pass gives.
            weight.grad = weight.grad.clone()
        step = optimizer.step
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            step = graph.replay
        for number in range(1, 5):
            set_gradients(model, number)
            if number == 2:
                model.head.weight.grad[0, 0] = torch.nan
            optimizer.param_groups[0]["lr"].fill_(0.1 / number)
            step()
        assert optimizer.skipped_steps == 1
        results.append(everything(model, optimizer))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
