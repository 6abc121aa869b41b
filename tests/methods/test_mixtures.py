"""Compares the Bingham and von Mises mixtures with scipy and with exact normalizers."""

import math

import numpy as np
import pytest
import roma
import torch
from scipy import stats

import harness
from harness import bingham
from harness.geometry.euler import euler_to_matrix
from harness.geometry.symmetry import make_octahedral_group
from harness_methods.distributions.matrix_fisher import MatrixFisher
from harness_methods.mixtures.bingham import LOG_CONCENTRATIONS, MODE, TRAINING_NODE_COUNT


def test_bingham_component_matches_matrix_fisher():
    mode = roma.random_rotmat(dtype=torch.float64)
    singular_values = torch.tensor([30.0, 8, -5]).double()
    frame = bingham.body_frame(roma.rotmat_to_unitquat(mode))
    concentrations = bingham.fisher_to_concentrations(singular_values)
    component = bingham.Mixture(singular_values[:1], frame[None], concentrations[None])
    rotations = roma.random_rotmat(50, dtype=torch.float64)
    expected = MatrixFisher(mode * singular_values).log_prob(rotations)
    torch.testing.assert_close(component.log_prob(rotations), expected)


def test_training_and_default_normalizers_are_within_tolerance():
    concentrations = 10 ** (9 * torch.rand(2000, 3) - 2)
    exact = bingham.log_mass(concentrations.double(), 128)
    training = bingham.log_mass(concentrations, TRAINING_NODE_COUNT)
    default = bingham.log_mass(concentrations.double())
    assert (training - exact).abs().max() < 5e-3
    assert (default - exact).abs().max() < 1e-6


@pytest.mark.parametrize("name", ["fisher-mixture", "bingham", "bingham-mixture"])
def test_concentrated_mixture_has_orthonormal_frames_and_finite_log_prob(name):
    method = harness.create(name, components=5)
    method.start.data[:, LOG_CONCENTRATIONS] = 14
    prediction = method(None)
    torch.testing.assert_close(
        prediction.frames @ prediction.frames.mT, torch.eye(4).expand(1, 5, 4, 4)
    )
    log_prob = prediction.log_prob(roma.random_rotmat(100))
    assert log_prob.isfinite().all()
    assert log_prob.min() < -1e4


def test_mixture_prepare_initializes_component_at_every_mode():
    modes = make_octahedral_group().float()
    rotations = MatrixFisher(100 * modes).sample((200,)).flatten(0, 1)
    method = harness.create("fisher-mixture")
    method.prepare(rotations)
    assert method(None).log_prob(modes).min() > 3


def test_bingham_first_stage_trains_modes_but_not_concentrations():
    method = harness.create("bingham", features=3, width=8)
    method.stage = 0
    method.loss(torch.randn(8, 3), roma.random_rotmat(8)).backward()
    assert not method.start.grad[:, LOG_CONCENTRATIONS].any()
    assert method.start.grad[:, MODE].any()


def test_von_mises_marginals_match_scipy(create_perturbed_method):
    method = create_perturbed_method("von-mises-mixture", 2.0, components=2)
    angles = torch.rand(20, 3, dtype=torch.float64) * 2 - 1
    logits, log_kappa, x, y = method.start.detach().unbind(-1)
    densities = stats.vonmises.pdf(angles[..., None], log_kappa.exp(), torch.atan2(y, x))
    marginals = 0.1 + 0.9 * 2 * math.pi * (densities * logits.softmax(-1).numpy()).sum(-1)
    actual = method(None).compute_torus_log_prob(euler_to_matrix(angles)).detach()
    np.testing.assert_allclose(actual, np.log(marginals).sum(-1), atol=1e-9)
