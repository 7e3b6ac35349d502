"""What a step computes, on ordinary gradients and on those that ruin runs elsewhere."""

import copy
from dataclasses import replace

import pytest
import torch

from support import Recorder, assert_identical, net, set_gradients, snapshot, step_taken

VARIANTS = [
    {},
    {"nesterov": False},
    {"base": "adam"},
    {"update": "normalize"},
    {"base": "adam", "update": "normalize", "nesterov": False},
]
every_variant = pytest.mark.parametrize("options", VARIANTS, ids=str)


def state_of(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


class ByHand:
    """One weight's steps, as docs/optimizer.md gives them, in float64."""

    def __init__(self, is_matrix, options):
        self.is_matrix, self.options = is_matrix, options
        self.count = self.fast = self.slow = self.second = self.sides = 0
        self.usual = self.usual_rows = self.recent_rows = 0

    def direction_and_brake(self, g):
        self.count += 1
        share, ramp = 1 / min(self.count, 1000), min(1, (self.count - 1) / RAMP)
        clip = min(1, 5 * self.usual**0.5 / g.double().abs().max()) if self.usual else 1
        g = g.double() * clip

        def averaged(old, beta):
            return (beta * old + (1 - beta) * g) / (beta + (1 - beta) * clip)

        rows = g.abs().amax(-1, keepdim=True)
        self.usual += share * (rows.max() ** 2 - self.usual)
        self.usual_rows = self.usual_rows + share * (rows**2 - self.usual_rows)
        self.recent_rows = 0.75 * self.recent_rows + 0.25 * rows
        brake = (5 * self.recent_rows / self.usual_rows.sqrt()).clamp(max=1) ** 2

        self.fast = averaged(self.fast, 0.7)
        direction = averaged(self.fast, 0.7) if self.options.get("nesterov", True) else self.fast
        if self.options.get("base") == "adam":
            self.second = 0.9 * self.second + 0.1 * g**2
            return direction / self.second.sqrt(), brake
        if self.is_matrix:
            self.slow = averaged(self.slow, 0.98)
            direction = (direction + 2 * ramp * self.slow) / (1 + 2 * ramp)
        if self.is_matrix and "update" not in self.options:
            squares = direction.square().mean(int(len(g) > len(g.T)), keepdim=True)
            self.sides = 0.99 * self.sides + 0.01 * squares
            direction = direction / self.sides ** (ramp / 2)
        return direction, brake


RAMP = 4


@every_variant
def test_steps_follow_the_formula(options, either_tuning, monkeypatch):
    monkeypatch.setattr(either_tuning._runtime.optim.pacing, "_RAMP_STEPS", RAMP)
    model = either_tuning.Net()
    optimizer = either_tuning.NetOptimizer(model, 0.3, 0.7, weight_decay=0.2, beta2=0.9, **options)
    scales = {weight.key: weight.scale for weight in model.weight_plan}
    by_hand = {key: ByHand(key not in ("embed.weight", "head.bias"), options) for key in scales}
    # A spike, and then gradients that die away.
    for step, size in enumerate([1, 1, 100, 1, *[0.01] * 12]):
        set_gradients(model, step, size)
        directions, brakes = {}, {}
        for key, p in model.named_parameters():
            g = torch.ones_like(p) if p.grad is None else p.grad
            directions[key], brakes[key] = by_hand[key].direction_and_brake(g)
        update = getattr(model, options.get("update", "dualize"))(directions)
        expected = {
            key: 0.3 * (brakes[key] * update[key] + 0.2 * scales[key] * weight)
            for key, weight in snapshot(model).items()
        }
        torch.testing.assert_close(step_taken(model, optimizer), expected, atol=2e-5, rtol=1e-3)
    assert brakes["head.weight"].max() < 0.1


def test_without_momentum_every_step_is_the_duality_map(mixed, monkeypatch):
    monkeypatch.setattr(mixed._runtime.optim.pacing, "_RAMP_STEPS", 1)
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model, 1, momentum=0)
    for step in range(3):
        set_gradients(model, step)
        expected = model.dualize([p.grad for p in model.parameters()])
        taken = step_taken(model, optimizer)
        torch.testing.assert_close(taken, expected, atol=1e-4, rtol=1e-3, check_dtype=False)


@every_variant
def test_no_step_is_longer_than_the_rate(options, either_tuning, monkeypatch):
    monkeypatch.setattr(either_tuning._runtime.optim.pacing, "_RAMP_STEPS", RAMP)
    model = either_tuning.Net()
    optimizer = either_tuning.NetOptimizer(model, 0.5, **options)
    for step in range(20):
        set_gradients(model, step)
        for parameter in optimizer.state:
            parameter.grad *= torch.randn(len(parameter), *[1] * (parameter.dim() - 1)).mul(4).exp()
        assert model.modular_norm(step_taken(model, optimizer)) <= 0.5 * 1.001


@every_variant
def test_the_largest_gradients_leave_everything_finite(options, either_tuning):
    model = either_tuning.Net()
    is_gpu = either_tuning._runtime.devices.TUNINGS["cpu"].asynchronous
    largest = torch.finfo(torch.float32).max * (0.499 if is_gpu else 1)
    optimizer = either_tuning.NetOptimizer(model, momentum=0.1, **options)
    for sign in (1, -1, 1, 0):
        for parameter in optimizer.state:
            parameter.grad = torch.full_like(parameter, sign * largest)
        assert 0 < model.modular_norm(step_taken(model, optimizer)) <= 0.301
    assert all(x.isfinite().all() for state in optimizer.state.values() for x in state.values())


def test_a_gpu_skips_gradients_whose_differences_could_overflow(mixed, gpu_tuning):
    model = mixed.Net()
    optimizer = mixed.NetOptimizer(model)
    set_gradients(model, factor=1e37)
    optimizer.step()
    before = snapshot(model), state_of(optimizer)
    model.head.weight.grad.fill_(torch.finfo(torch.float32).max)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_identical((snapshot(model), state_of(optimizer)), before)


@every_variant
@pytest.mark.filterwarnings("ignore:skipped a step")
def test_large_weights_step_as_stacked_ones_do(options, either_tuning, monkeypatch):
    tunings, ends = either_tuning._runtime.devices.TUNINGS, []
    start = either_tuning.Net()
    for large_weight in (2**30, 1):
        monkeypatch.setitem(tunings, "cpu", replace(tunings["cpu"], large_weight=large_weight))
        model = copy.deepcopy(start)
        optimizer = either_tuning.NetOptimizer(model, weight_decay=0.2, **options)
        for step, factor in enumerate([1, torch.nan, 30, 1]):
            set_gradients(model, step, factor)
            given = [p.grad.clone() for p in optimizer.state]
            optimizer.step()
            now = [p.grad for p in optimizer.state]
            torch.testing.assert_close(now, given, atol=0, rtol=0, equal_nan=True)
        ends.append((snapshot(model), state_of(optimizer)))
    torch.testing.assert_close(*ends)


@every_variant
def test_a_zero_gradient_moves_nothing(options, either_tuning):
    model = either_tuning.Net()
    before, optimizer = (
        snapshot(model),
        either_tuning.NetOptimizer(model, weight_decay=0, **options),
    )
    set_gradients(model, factor=0)
    optimizer.step()
    assert_identical(snapshot(model), before)


@every_variant
@pytest.mark.parametrize("factor", [1e-30, 1e30, 3e37])
def test_the_update_is_the_same_at_every_scale(factor, options, either_tuning):
    model = either_tuning.Net()
    other = copy.deepcopy(model)
    for each, scale in ((model, 1), (other, factor)):
        optimizer = either_tuning.NetOptimizer(each, **options)
        for step in range(3):
            set_gradients(each, step, scale)
            optimizer.step()
    torch.testing.assert_close(snapshot(other), snapshot(model))


@pytest.mark.parametrize("width", [48, 160])
@pytest.mark.parametrize("factor", [0, 1e-30, 1e30])
def test_large_matrices_take_any_scale_too(factor, width, load):
    package = load(net(f"Linear({2 * width})", f"float[{width}]"))
    model, steps = package.Net(), []
    for scale in (1, factor):
        set_gradients(model, factor=scale)
        steps.append(step_taken(model, package.NetOptimizer(model, weight_decay=0)))
    expected = {key: value * bool(factor) for key, value in steps[0].items()}
    torch.testing.assert_close(steps[1], expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("base", ["momentum", "adam"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_entry_skips_the_whole_step(poison, base, either_tuning):
    model = either_tuning.Net()
    optimizer = either_tuning.NetOptimizer(model, weight_decay=0.1, base=base)
    set_gradients(model)
    optimizer.step()
    weights, state = snapshot(model), state_of(optimizer)

    model.blocks[1].up.weight.grad[2, 3] = poison
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(snapshot(model), weights)
    assert_identical(state_of(optimizer), state)

    set_gradients(model, seed=1)
    assert model.modular_norm(step_taken(model, optimizer)) > 0.01
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_without_gradients_are_bit_identical(dtype, either_tuning):
    model = either_tuning.Net().to(dtype)
    optimizer = either_tuning.NetOptimizer(model, weight_decay=0.5)
    set_gradients(model)
    optimizer.step()
    state = copy.deepcopy(optimizer.state[model.blocks[0].up.weight])
    model.blocks[0].up.weight.grad = None
    model.head.weight.requires_grad_(False)
    still = {key for key, step in step_taken(model, optimizer).items() if not step.any()}
    assert still == {"frozen.weight", "blocks.0.up.weight", "head.weight"}
    assert model.frozen.weight not in optimizer.state
    assert_identical(optimizer.state[model.blocks[0].up.weight], state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("nesterov", [True, False])
def test_gradients_and_momentum_are_never_scratch_space(dtype, nesterov, either_tuning):
    model = either_tuning.Net().to(dtype)
    optimizer = either_tuning.NetOptimizer(model, 1, 0.5, nesterov, weight_decay=0)
    set_gradients(model)
    gradients = [p.grad.clone() for p in optimizer.state]
    with torch.autocast("cpu", torch.bfloat16):
        taken = step_taken(model, optimizer)
    assert_identical([p.grad for p in optimizer.state], gradients)
    wide = torch.promote_types(dtype, torch.float32)
    assert_identical(
        [state["momentum_buffer"] for state in optimizer.state.values()],
        [gradient.to(wide) / 2 for gradient in gradients],
    )
    assert model.modular_norm(taken).item() == pytest.approx(1, abs=0.05)


def test_autocast_and_matmul_precision_do_not_reach_the_step(load):
    package = load(net("Linear(160) >> Linear(40)", "float[130]"))
    model = package.Net()
    other = copy.deepcopy(model)
    set_gradients(model), set_gradients(other)
    package.NetOptimizer(model).step()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            package.NetOptimizer(other).step()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_identical(snapshot(other), snapshot(model))


def test_a_step_leaves_inherited_precision_flags_inherited(mixed):
    model, products = mixed.Net(), torch.backends.mkldnn.matmul
    set_gradients(model)
    products.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"):
        mixed.NetOptimizer(model).step()
        assert products.fp32_precision == "tf32"
    assert products.fp32_precision == "none"


def test_the_update_is_the_same_in_any_memory_layout(either_tuning):
    model = either_tuning.Net()
    other = copy.deepcopy(model)
    set_gradients(model), set_gradients(other)
    weight = other.blocks[0].up.weight
    weight.data, weight.grad = (each.T.contiguous().T for each in (weight.data, weight.grad))
    for each in (model, other):
        either_tuning.NetOptimizer(each).step()
    assert_identical(snapshot(other), snapshot(model))


@pytest.fixture
def tower(load):
    source = net("Repeat(depth, Linear(40, bias = true))", "float[40]", "param depth = 1")
    return {depth: load(source, depth=depth) for depth in (3, 30)}


@every_variant
def test_the_gpu_step_reads_no_value_and_launches_as_much_at_any_depth(options, tower, gpu_tuning):
    counts = []
    for package in tower.values():
        model = package.Net()
        optimizer = package.NetOptimizer(model, torch.tensor(0.1), weight_decay=0.1, **options)
        set_gradients(model)
        optimizer.step()
        with Recorder() as recorder:
            optimizer.step()
        reads = [args[0] for name, args in recorder.calls if name == "_local_scalar_dense"]
        assert all(tensor is optimizer._skips._on_host for tensor in reads)
        assert not any(
            name.startswith(("nonzero", "_linalg", "equal")) for name, _ in recorder.calls
        )
        counts.append(len(recorder.calls))
    assert counts[0] == counts[1]


def test_scratch_memory_is_capped_and_batching_changes_nothing(tower, monkeypatch):
    package = tower[30]
    model = package.Net()
    other = copy.deepcopy(model)
    set_gradients(model), set_gradients(other)
    package.NetOptimizer(model).step()

    tuning = package._runtime.devices
    monkeypatch.setitem(tuning.TUNINGS, "cpu", tuning.Tuning(batch_elements=4 * 40 * 40))
    optimizer = package.NetOptimizer(other)
    with Recorder() as recorder:
        optimizer.step()
    tensors = [arg for _, args in recorder.calls for arg in args if isinstance(arg, torch.Tensor)]
    assert max(tensor.numel() for tensor in tensors) == 4 * 40 * 40
    torch.testing.assert_close(snapshot(other), snapshot(model))


@pytest.mark.parametrize("base", ["momentum", "adam"])
def test_tiny_absent_and_stale_embedding_rows(base, either_tuning):
    model = either_tuning.Net()
    optimizer = either_tuning.NetOptimizer(model, 1, 0.25, weight_decay=0, base=base)
    scale = next(weight.scale for weight in model.weight_plan if weight.key == "embed.weight")
    sizes = torch.tensor([1e30, 1, 1e-30, 1e-44, 0, 0, 0])
    model.embed.weight.grad = torch.randn(7, 12) * sizes[:, None]
    speeds = []
    for _ in range(130):
        speeds.append(step_taken(model, optimizer)["embed.weight"].square().mean(1).sqrt() / scale)
        model.embed.weight.grad.zero_()
    assert speeds[0].tolist() == pytest.approx([1, 1, 1, 0, 0, 0, 0], abs=1e-4)
    assert speeds[20].max() < 1e-3
    assert torch.stack(speeds).max() <= 1.001
    assert not speeds[-1].any()


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 33), (33, 1), (1, 1)])
def test_a_single_row_or_column_steps_along_its_gradient(inputs, outputs, load):
    package = load(net(f"only: Linear({outputs})", f"float[{inputs}]"))
    model = package.Net()
    set_gradients(model)
    gradient = model.only.weight.grad.double()
    expected = (outputs / inputs) ** 0.5 * gradient / gradient.norm()
    taken = step_taken(model, package.NetOptimizer(model, 1, weight_decay=0))
    torch.testing.assert_close(taken["only.weight"], expected, atol=1e-6, rtol=1e-5)
