"""Compares the matrix Fisher distribution and method with quadrature and closed forms."""

import math
from itertools import pairwise

import numpy as np
import pytest
import roma
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import integrate, special

import harness
from harness_methods.distributions.matrix_fisher import (
    MatrixFisher,
    compute_log_normalizer,
    compute_proper_singular_values,
)

MAGNITUDES = st.floats(-3, 4).map(lambda exponent: 10**exponent)


def integrate_log_normalizer(s1, s2, s3):
    """Return `ln c` by adaptive quadrature of a formula with the singular values permuted."""

    def evaluate_integrand(v):
        bessel = special.i0e((s1 - s2) * v) * special.i0e((s1 + s2) * (1 - v))
        return bessel * math.exp(-2 * (s2 + s3) * v)

    lower_edges = np.r_[0, np.logspace(-8, -1, 8)]
    edges = np.r_[lower_edges, 1 - lower_edges[::-1]]
    integral = sum(
        integrate.quad(evaluate_integrand, start, end, epsabs=1e-20)[0]
        for start, end in pairwise(edges)
    )
    return s1 + s2 + s3 + math.log(integral)


@given(st.lists(MAGNITUDES, min_size=3, max_size=3), st.sampled_from([1, -1]))
@example([0, 0, 0], 1)
@example([1e4, 0, 0], 1)
@example([1e4, 1e4, 0], 1)
@example([1e4, 1e4, 1e4], 1)
@example([1e4, 1e4, 1e4], -1)
@example([1e4, 9990, 9989], -1)
@example([1e4, 9900, 9900], -1)
def test_log_normalizer_matches_adaptive_quadrature(singular_values, sign):
    s1, s2, s3 = sorted(singular_values, reverse=True)
    actual = compute_log_normalizer(torch.tensor([s1, s2, sign * s3], dtype=torch.float64))
    expected = integrate_log_normalizer(s1, s2, sign * s3)
    assert actual.item() == pytest.approx(expected, abs=1e-5, rel=0)


@pytest.mark.parametrize("scale", [0.01, 1.0, 100.0, 1e4])
def test_float32_log_prob_matches_closed_forms(scale):
    isotropic_peak = MatrixFisher(scale * torch.eye(3)).log_prob(torch.eye(3))
    expected = -math.log(special.ive(0, 2 * scale) - special.ive(1, 2 * scale))
    assert isotropic_peak == pytest.approx(expected, abs=1e-4)

    rotation = roma.random_rotmat()
    rank_one_peak = MatrixFisher(rotation @ torch.tensor([scale, 0, 0]).diag()).log_prob(rotation)
    assert rank_one_peak == pytest.approx(math.log(2 * scale / -math.expm1(-2 * scale)), abs=1e-4)


@pytest.mark.parametrize(
    "singular_values",
    [(0, 0, 0), (2, 2, 2), (3, 1, -1), (30, 20, -19), (5000, 5000, 5000), (1e4, 0, 0)],
)
def test_sample_mean_matches_log_normalizer_gradient(singular_values):
    """Both equal E[R]. This also checks the gradient where singular values are equal."""
    sample_count = 20_000
    u, v = roma.random_rotmat(2, dtype=torch.float64)
    diagonal = torch.tensor(singular_values).double().diag()
    for matrix in (diagonal, u @ diagonal @ v):
        matrix = matrix.clone().requires_grad_()
        compute_log_normalizer(compute_proper_singular_values(matrix)).backward()
        samples = MatrixFisher(matrix).sample((sample_count,))
        standard_error = samples.std(0) / sample_count**0.5
        assert ((samples.mean(0) - matrix.grad).abs() <= 4.5 * standard_error).all()


def test_mode_with_negative_determinant_is_rotation():
    distribution = MatrixFisher(torch.tensor([-1.0, 3.0, 2.0]).diag())
    torch.testing.assert_close(distribution.mode, torch.eye(3))


@pytest.mark.parametrize("singular_values", [(3, 2, -1), (5000, 5000, 5000), (10900, 0, 0)])
def test_unconditional_prepare_finds_maximum_likelihood_fit(singular_values):
    true_density = MatrixFisher(roma.random_rotmat() @ torch.tensor(singular_values).float().diag())
    method = harness.create("fisher")
    held_out = true_density.sample((5000,))
    method.prepare(true_density.sample((5000,)))
    assert (true_density.log_prob(held_out) - method(None).log_prob(held_out)).mean() < 0.01


def test_prepare_with_identical_rotations_gives_finite_fit():
    method = harness.create("fisher")
    rotations = roma.random_rotmat(1).expand(10, 3, 3)
    method.prepare(rotations)
    assert 15 < method(None).log_prob(rotations).mean() < 30


def test_loss_gradient_increases_collapsed_scale():
    log_scale_index = 9
    method = harness.create("fisher", features=3, width=8)
    method.head[-1].bias.data[log_scale_index] = -30
    method.loss(torch.randn(16, 3), roma.random_rotmat(16)).backward()
    assert method.head[-1].bias.grad[log_scale_index] < -1
