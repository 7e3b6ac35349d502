"""The steps that `adopt` plans: against specs, and for one function written in several ways."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import modspec
from modspec.analysis.check.wiring import Wiring
from modspec.analysis.stacks import Stacks
from modspec.runtime.norms import Spectral, Transposed
from oracles import linear_norm, own_norm
from support import SPECS, check, net, set_gradients, step_taken
from torch_models import NanoGPT, tokens
from twins import Call, linear, transformer

KINDS = "prenorm", "postnorm", "tied"


def steps(module, example):
    """What one step at rate 1 subtracts from each parameter, in their order."""
    optimizer = modspec.adopt(module, example, lr=1.0, accurate=True)
    set_gradients(module)
    taken = step_taken(module, optimizer)
    return [taken[key] for key, _ in module.named_parameters()]


def scales(module, *example):
    return {weight.key: weight.scale for weight in modspec.adopt(module, example).weight_plan}


def roles(module, *example):
    return {weight.key: weight.role for weight in modspec.adopt(module, example).weight_plan}


def assert_twin(report, module, example):
    for weight, step in zip(report.weights, steps(module, example), strict=True):
        assert 1 / 2 < own_norm(weight, step) / weight.scale < 2, weight.key


@pytest.mark.parametrize(("width", "depth"), [(32, 1), (64, 4), (32, 12)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_hand_written_twin_steps_as_its_spec_does(kind, width, depth):
    report = check((SPECS / "ordinary" / f"{kind}.mod").read_text(), width=width, depth=depth)
    module = transformer(kind, width, depth)
    with torch.no_grad():  # The spec starts the gain before a tied head small.
        for weight, parameter in zip(report.weights, module.parameters(), strict=True):
            parameter.mul_(weight.start if parameter.dim() == 1 else 1)
    assert_twin(report, module, (tokens(),))


def repeated(count, build):
    return nn.Sequential(*(build() for _ in range(count)))


def skip(*branch, keep=1.0, rate=1.0):
    return Call(lambda s, x: keep * x + rate * s.branch(x), branch=nn.Sequential(*branch))


@pytest.mark.parametrize(
    ("body", "build"),
    [
        ("Repeat(9, Linear(16) >> ReLU)", lambda: nn.Sequential(linear(16, 16), nn.ReLU())),
        (
            "Repeat(9, Linear(16, bias = true) >> Tanh)",
            lambda: nn.Sequential(nn.Linear(16, 16), nn.Tanh()),
        ),
        (
            "Repeat(9, Residual(1 / 9, Linear(32) >> GELU >> Linear(16)))",
            lambda: skip(linear(16, 32), nn.GELU(), linear(32, 16), keep=8 / 9, rate=1 / 9),
        ),
        (
            "Repeat(9, Identity + (RMSNorm >> Gain >> Linear(16) >> SiLU))",
            lambda: skip(nn.RMSNorm(16), linear(16, 16), nn.SiLU()),
        ),
    ],
)
def test_twins_of_plain_and_residual_stacks(body, build):
    report = check(net(f"Linear(16) >> {body} >> Linear(3)"))
    module = nn.Sequential(linear(8, 16), repeated(9, build), linear(16, 3))
    assert_twin(report, module, (torch.randn(2, 8),))


@pytest.mark.parametrize("style", [{"dropout": 0.5}, {"nest": True}, {"by_hand": True}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_how_a_model_is_written_changes_no_step(kind, style):
    def lengths(**options):
        torch.manual_seed(0)
        return [step.norm() for step in steps(transformer(kind, 32, **options), (tokens(),))]

    torch.testing.assert_close(lengths(**style), lengths(), rtol=0.02, atol=0)


def test_fused_q_k_and_v_step_as_three_matrices_do():
    apart, fused = (steps(transformer("postnorm", fused=x), (tokens(),)) for x in (False, True))
    parts = [part for step in fused for part in (step.chunk(3) if len(step) == 192 else [step])]
    assert list(map(linear_norm, parts[1:])) == pytest.approx(
        list(map(linear_norm, apart[1:])), rel=0.01
    )


def test_gpt2s_transposed_layers_and_fused_biases_step_as_nanogpts_do():
    config = transformers.GPT2Config(vocab_size=65, n_embd=32, n_layer=3, n_head=2, n_positions=64)
    theirs, ours = transformers.GPT2LMHeadModel(config), NanoGPT()
    found, expected = (
        dict(zip(dict(each.named_parameters()), steps(each, (tokens(),)), strict=True))
        for each in (theirs, ours)
    )
    for key, step in expected.items():
        other = found[key].T if step.dim() == 2 and ".h." in key else found[key]
        for a, b in zip(
            *(x.chunk(3 if "c_attn" in key else 1) for x in (step, other)), strict=True
        ):
            assert (a.norm() / b.norm()).item() == pytest.approx(1, rel=0.02), key
    q, k, v = (x.norm().item() for x in found["transformer.h.0.attn.c_attn.bias"].chunk(3))
    assert (q, k) == pytest.approx((v / 2, v / 2), rel=0.01)


def test_labels_a_cache_and_hidden_states_change_no_scale():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model, x = transformers.LlamaForCausalLM(config), tokens()
    cache = model(x).past_key_values
    plans = [
        [weight.scale for weight in modspec.adopt(model, example).weight_plan]
        for example in (
            (x,),
            transformers.BatchEncoding({"input_ids": x, "attention_mask": torch.ones_like(x)}),
            {"input_ids": x, "labels": x, "output_hidden_states": True, "return_dict": False},
            {"input_ids": x[:1, :1], "use_cache": False},
            {"input_ids": x, "past_key_values": cache},
        )
    ]
    assert plans[1:] == [pytest.approx(plans[0], rel=0.01)] * 4
    assert cache.get_seq_length() == x.shape[1]


def test_a_module_that_returns_only_its_loss_has_the_same_scales():
    body, x = transformer("prenorm", 32, 2), tokens()
    scored = Call(lambda s, x: 100 * F.cross_entropy(s.body(x).mT, x, reduction="sum"), body=body)
    assert list(scales(scored, x).values()) == pytest.approx(list(scales(body, x).values()))


def test_roles_come_from_use_and_not_from_names_or_types():
    def forward(s, x):
        h = s.a[x] + s.b
        h = h + (h * s.c) @ s.d @ s.e
        return (h @ s.f + h @ s.g @ s.h) @ s.i.T + s.j

    shapes = [(50, 8), (12, 8), (8,), (8, 24), (24, 8), (8, 8), (8, 2), (2, 8), (5, 8), (5,)]
    weights = {k: nn.Parameter(torch.randn(s)) for k, s in zip("abcdefghij", shapes, strict=True)}
    plan = modspec.adopt(Call(forward, **weights), (tokens(),)).weight_plan
    assert [weight.role.split()[0] for weight in plan] == [
        *("embedding", "embedding", "gain", "hidden", "residual", "hidden"),
        *("adapter", "adapter", "output", "bias"),
    ]
    assert [type(plan[n].norm) for n in (3, 5, 8)] == [Transposed, Transposed, Spectral]


class Mixture(nn.Module):
    def __init__(self, count, in_place):
        super().__init__()
        self.router, self.in_place = linear(16, count), in_place
        self.experts = repeated(
            count, lambda: nn.Sequential(linear(16, 8), nn.ReLU(), linear(8, 16))
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == number)
            part = self.experts[number](x[rows]) * weights[rows, ranks, None]
            if self.in_place:
                total.index_add_(0, rows, part)
            else:
                total = total + torch.zeros_like(x).index_add(0, rows, part)
        return total


@pytest.mark.parametrize("in_place", [False, True])
def test_experts_share_one_mass_whichever_of_them_the_example_reaches(in_place):
    found = []
    for count, examples in ((4, 64), (32, 512), (32, 1)):
        model = nn.Sequential(linear(8, 16), skip(Mixture(count, in_place)), linear(16, 3))
        x = torch.randn(examples, 8)
        own = scales(model, x)
        found.append([own[f"{key}.weight"] for key in ("0", "1.branch.0.experts.3.0", "2")])
    assert found[1:] == [pytest.approx(found[0], rel=0.01)] * 2
    assert "expert matrix" in roles(model, x).values()


def lstm_cell(s, x, state):
    h, c = state or (torch.zeros_like(x), 0)
    i, f, g, o = (s.inputs(x) + s.states(h)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loop_over_time_has_scales_that_its_length_does_not_change(by_hand):
    def forward(s, x):
        state, outputs = None, []
        for each in s.embed(x).unbind(1):
            outputs.append((state := s.cell(each, state))[0])
        return s.head(torch.stack(outputs, 1))

    cell = (
        Call(lstm_cell, inputs=linear(8, 32), states=linear(8, 32))
        if by_hand
        else nn.LSTMCell(8, 8)
    )
    model = Call(forward, embed=nn.Embedding(50, 8), cell=cell, head=linear(8, 50))
    short, long = scales(model, tokens(8)), scales(model, tokens(128))
    assert long == pytest.approx(short, rel=0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_gate_of_an_lstm_is_a_matrix(dtype):
    lstm = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, dtype=dtype)
    taken = steps(lstm, (torch.randn(2, 5, 6, dtype=dtype),))
    for step in (step for step in taken if step.dim() == 2):
        gates = list(map(linear_norm, step.chunk(4)))
        assert gates == pytest.approx([gates[0]] * 4, rel=0.01)
        assert 0.02 < gates[0] < 0.5


def test_many_paths_do_not_compound():
    def dense(s, x):
        for layer in s.layers:
            x = torch.cat([x, layer(x).relu()], -1)
        return x

    layers = nn.ModuleList(linear(8 + 4 * number, 4) for number in range(60))
    model = nn.Sequential(linear(3, 8), Call(dense, layers=layers), linear(248, 2))
    found = scales(model, torch.randn(2, 3))
    assert found["0.weight"] > found["2.weight"] / 2


def test_a_steep_activation_shortens_the_step_before_it_and_no_others():
    def sine():
        return Call(lambda _, x: torch.sin(30 * x))

    model = nn.Sequential(nn.Linear(2, 8), sine(), nn.Linear(8, 9), sine(), nn.Linear(9, 1))
    found = scales(model, torch.randn(2, 2))
    assert [found[f"{n}.weight"] for n in (0, 2, 4)] == pytest.approx(
        [1 / 180, 1 / 180, 1 / 6], 0.02
    )


def test_a_factor_on_a_weight_is_undone():
    plain = linear(8, 3)
    scaled = Call(lambda s, x: F.linear(x, s.weight / 8), weight=plain.weight)
    x = torch.randn(2, 8)
    assert scales(scaled, x)["weight"] == pytest.approx(8 * scales(plain, x)["weight"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_stacks_of_a_spec_are_found_from_its_wiring(kind):
    report = check((SPECS / "ordinary" / f"{kind}.mod").read_text(), depth=5)
    own, outputs = report.circuit.steps(report.whole), report.whole.outputs
    stacks = Stacks(own, outputs, Wiring(own, outputs))
    for weight in report.weights:
        assert stacks.all_copies(weight.uses[0]) == (5 if "blocks" in weight.key else 1)


def test_an_imported_spec_has_the_scales_of_adopt_however_its_text_is_folded():
    module = transformer("prenorm", 32, 3, dropout=0.3)
    expected = list(scales(module, tokens()).values())
    found = [weight.scale for weight in check(modspec.to_spec(module, (tokens(),))).weights]
    assert found == pytest.approx(expected, rel=0.1)


def test_a_residual_projection_that_starts_at_zero_takes_longer_steps():
    model, x = nn.Sequential(skip(linear(8, 32), nn.ReLU(), linear(32, 8))), torch.randn(2, 8)
    usual = list(scales(model, x).values())
    nn.init.zeros_(model[0].branch[2].weight)
    up, down = scales(model, x).values()
    assert down / up == pytest.approx(3 * usual[1] / usual[0])


def test_an_lstms_steps_shorten_as_the_root_of_its_depth():
    x = torch.randn(5, 2, 8)
    one, four = (scales(nn.LSTM(8, 8, depth), x)["weight_hh_l0"] for depth in (1, 4))
    assert four == pytest.approx(one / 2)


def test_a_long_run_of_unlike_layers_does_not_starve_them():
    model = nn.Sequential(*(linear(4 + number, 5 + number) for number in range(100)))
    assert list(scales(model, torch.randn(2, 4)).values()) == pytest.approx([1 / 24] * 100)
