"""The fast duality map against an SVD, and its coefficients against a linear programme."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from modspec.primitives.base import Norm
from modspec.runtime.devices import TUNINGS
from modspec.runtime.linalg import polar
from modspec.runtime.linalg.coefficients import best_cubic, best_quintic, best_rational
from modspec.runtime.linalg.damping import damp_
from modspec.runtime.linalg.polar import Method, orthogonalize_
from modspec.runtime.linalg.working_norm import WORKING_NORM
from modspec.runtime.norms import PerTap, Spectral
from support import with_spectrum

# One for each method: tiny, quintic, Gram form, and rational with uneven panels.
SHAPES = [(6, 20), (64, 64), (48, 200), (200, 48), (150, 150), (130, 300), (300, 270)]


@pytest.fixture(autouse=True)
def _without_bfloat16(monkeypatch):
    monkeypatch.setitem(TUNINGS, "cpu", replace(TUNINGS["cpu"], half=None))


def hard_matrices(rows, columns):
    k = torch.arange(1.0, min(rows, columns) + 1)
    spectra = [1 / k, k**0, 0.8**k, 0.97**k, (k < 2) + 0.006, (k < 6) + 1e-4]
    noise = torch.randn(rows, columns)
    return torch.stack(
        [
            *(with_spectrum(rows, columns, values) for values in spectra),
            1 + 0.1 * noise,
            noise * torch.randn(rows, 1).mul(3).exp(),
            noise.cumsum(0).cumsum(0),
            1 / (1 + torch.arange(rows)[:, None] + torch.arange(columns)),
            torch.cat([noise[:1] + 0.02 * noise[1:5], 1e-4 * noise[4:]]),
        ]
    )


def norms_and_efficiencies(gradients, **method):
    updates = orthogonalize_(gradients.clone(), Method(**method)).double()
    norms = torch.linalg.matrix_norm(updates, 2)
    best = torch.linalg.svdvals(gradients.double()).sum(1)
    return norms, (updates * gradients).sum((1, 2)) / (best * norms)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("accurate", "least"), [(False, 0.92), (True, 0.99)])
def test_norm_and_efficiency(shape, accurate, least):
    norms, efficiencies = norms_and_efficiencies(hard_matrices(*shape), accurate=accurate)
    assert norms.max() <= 1.001
    assert norms.min() >= (0.995 if accurate else 0.95)
    assert efficiencies.min() >= least


def test_a_stack_larger_than_the_cache_gives_what_each_matrix_does_alone():
    gradients = torch.randn(70, 64, 64)
    alone = [orthogonalize_(each[None].clone(), Method())[0] for each in gradients]
    torch.testing.assert_close(orthogonalize_(gradients, Method()), torch.stack(alone))


HALVES = itertools.product([torch.float16, torch.bfloat16], polar._HALF_PRECISION_STEPS.values())


@pytest.fixture(params=list(HALVES), ids=str)
def half(request, monkeypatch):
    """Each type, with each schedule of steps, whatever the size."""
    dtype, steps = request.param
    like = TUNINGS["cuda" if dtype == torch.float16 else "cpu"]
    monkeypatch.setitem(TUNINGS, "cpu", replace(like, half=dtype))
    monkeypatch.setattr(polar, "_HALF_PRECISION_STEPS", {0: steps})
    return dtype


HALF_SHAPES = [(80, 80), (96, 140), (96, 384), (384, 96), (200, 150)]


@pytest.mark.parametrize("shape", HALF_SHAPES, ids=str)
def test_half_precision_on_badly_conditioned_matrices(shape, half):
    gradients = hard_matrices(*shape)
    assert orthogonalize_(gradients.clone(), Method()).dtype == half
    norms, efficiencies = norms_and_efficiencies(gradients)
    assert 0.93 <= norms.min() <= norms.max() <= 1.01
    assert efficiencies.min() >= 0.9


@pytest.mark.parametrize("shape", HALF_SHAPES, ids=str)
def test_half_precision_where_rounding_errors_do_not_average_out(shape, half):
    rows, columns = shape
    powers = torch.linspace(0, 3, 12)[:, None, None]
    diagonal = torch.eye(rows, columns) / torch.arange(1, rows + 1)[:, None] ** powers
    signs = [
        torch.randn(rows, k).sign() @ (torch.rand(k, columns) > 0.9).float() for k in range(1, 25)
    ]
    gradients = torch.cat([diagonal, torch.stack(signs)])
    for scale in (1e-30, 1, 1e30):
        norms, efficiencies = norms_and_efficiencies(scale * gradients)
        assert 0.93 <= norms.min() <= norms.max() <= 1.01
        assert efficiencies.min() >= 0.9
    assert not orthogonalize_(torch.zeros(1, *shape), Method()).any()


@pytest.mark.parametrize("shape", [(300, 300), (200, 700), (700, 200)], ids=str)
def test_damping_shrinks_only_the_large_singular_values(shape):
    x = with_spectrum(*shape, 1 / torch.arange(1.0, min(shape) + 1))
    x *= WORKING_NORM / x.norm()
    before, after = torch.linalg.svdvals(x), torch.linalg.svdvals(damp_(x[None].clone())[0])
    assert (after <= before * 1.0001).all()
    assert after[0] < before[0] / 8
    assert (after[100:] > 0.8 * before[100:]).all()


def test_wide_matrices_are_damped_before_the_rational_function(monkeypatch):
    gradient = with_spectrum(200, 200, (torch.arange(200) < 2) + 0.001)[None]
    assert norms_and_efficiencies(gradient)[1] < 0.95
    monkeypatch.setattr(polar, "_WIDE_SIDE", 200)
    norm, efficiency = norms_and_efficiencies(gradient)
    assert norm <= 1.001
    assert efficiency > 0.95


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_duality_maps_equal_the_svds_and_shampoos(shape):
    gradient = with_spectrum(*shape, torch.linspace(0.2, 1, min(shape))).double()
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)

    def inverse_fourth_root(gram):
        values, vectors = torch.linalg.eigh(gram)
        return vectors * torch.where(values > 1e-9, values**-0.25, 0) @ vectors.T

    shampoo = inverse_fourth_root(gradient @ gradient.T) @ gradient
    shampoo = shampoo @ inverse_fourth_root(gradient.T @ gradient)
    found = {
        1e-9: Spectral().dualize(gradient),
        3e-3: orthogonalize_(gradient.float()[None], Method(accurate=True))[0],
        5e-2: orthogonalize_(gradient.float()[None], Method())[0],
    }
    for tolerance, update in found.items():
        assert torch.linalg.matrix_norm(update - left @ right, 2) < tolerance
        assert torch.linalg.matrix_norm(update - shampoo, 2) < tolerance


@pytest.mark.parametrize("shape", [(1, 33), (33, 1), (1, 1), *SHAPES], ids=str)
@pytest.mark.parametrize("accurate", [False, True])
def test_rank_one_has_norm_1_and_no_false_directions(shape, accurate):
    gradient = with_spectrum(*shape, torch.ones(1))
    update = orthogonalize_(gradient[None].clone(), Method(accurate))[0]
    assert torch.linalg.matrix_norm(update - gradient, 2) < 4e-3
    torch.testing.assert_close(Spectral().dualize(gradient).float(), gradient)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_normalizing_divides_by_the_norm_from_above(shape):
    gradients = hard_matrices(*shape)
    found = Spectral().normalize_stack_(gradients.clone(), Method())
    norms = torch.linalg.matrix_norm(found, 2, keepdim=True)
    assert 0.99 <= norms.min() <= norms.max() <= 1 + 1e-5
    exact = gradients / torch.linalg.matrix_norm(gradients, 2, keepdim=True)
    torch.testing.assert_close(found / norms, exact)


@pytest.mark.parametrize("low", [0.02, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("solver", [best_cubic, best_quintic])
def test_polynomials_solve_the_linear_programme(low, solver):
    powers = np.linspace(low, 1.01, 2000)[:, None] ** [1, 3, 5] * [1, 1, solver is best_quintic]
    ones = np.ones((len(powers), 1))
    constraints = np.block([[powers, 0 * ones], [-powers, ones]])
    limits = np.concatenate([ones, 0 * ones])
    best = -linprog([0, 0, 0, -1], constraints, limits, bounds=(None, None)).fun
    values = powers @ solver(low, 1.01)
    assert values.min() == pytest.approx(best, abs=1e-5)
    assert values.max() <= 1 + 1e-12


@pytest.mark.parametrize(("poles", "floor"), [(1, 0.1), (3, 0.005), (3, 0.05)])
def test_rationals_equioscillate_and_so_are_the_best(poles, floor):
    values = best_rational(poles, floor)(np.geomspace(floor, 1, 20_000))
    turns = np.flatnonzero(np.diff(np.sign(np.diff(values)))) + 1
    extremes = [values[0], *values[turns], values[-1]]
    assert extremes == pytest.approx([values[0], 1] * (poles + 1), abs=1e-6)


def test_batch_axes_stack_separate_matrices():
    norm, stack = Spectral(batch_axes=1), torch.randn(4, 6, 10)
    identities = torch.eye(16).repeat(4, 1, 1)
    assert norm.measure(identities) / norm.radius(identities.shape) == pytest.approx(1)
    left, _, right = torch.linalg.svd(stack, full_matrices=False)
    torch.testing.assert_close(norm.dualize(stack).float(), left @ right)
    fast = norm.dualize_stack_(stack[None].clone(), Method())[0]
    torch.testing.assert_close(fast, left @ right, atol=1e-3, rtol=0)
    kernels = torch.randn(4, 6, 10, 3)
    alone = torch.stack([PerTap(2).dualize(kernel) for kernel in kernels])
    torch.testing.assert_close(PerTap(2, batch_axes=1).dualize(kernels), alone)


def test_the_compiler_refuses_a_norm_that_the_runtime_lacks():
    assert eval(str(Norm(kind="Spectral", slices=2, batch_axes=1))) == Spectral(2, 1)
    with pytest.raises(ValueError, match="Spectrall"):
        Norm(kind="Spectrall")
