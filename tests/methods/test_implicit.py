"""Tests of the methods that are normalized on the SO(3) grid."""

import pytest
import roma
import torch


def test_moser_flow_density_is_normalized_positive_part(create_perturbed_method):
    flow = create_perturbed_method(
        "moser-flow", 0.4, width=16, layers=2, activation="sine", level=4, refine=40_000
    )
    with torch.no_grad():
        rotations = roma.random_rotmat((100_000, 1), dtype=torch.float64)
        signed_density = flow.compute_signed_density(None, rotations, compiled=False)
        positive_integral = signed_density.relu().mean()
        assert signed_density.mean() == pytest.approx(1, abs=0.05)
        assert positive_integral > 1.3
        error = flow(None).log_prob(rotations).exp() - signed_density.relu() / positive_integral
    assert error.abs().mean() < 0.1
