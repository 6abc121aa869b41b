"""Compares the anchor mixture with the exact Bingham mixture, scipy and known densities."""

import math
import subprocess
import sys
import textwrap

import pytest
import roma
import torch
from scipy.spatial.transform import Rotation

import harness
from harness import bingham
from harness.geometry.symmetry import make_tetrahedral_group
from harness_datasets.densities.gimbal import GimbalNarrow
from harness_datasets.densities.synthetic import Cube
from harness_methods.mixtures.em_init import sample_super_fibonacci


def create_perturbed_mixture(**options):
    """Return a conditional float64 anchor mixture whose components are far from their anchors."""
    method = harness.create("anchor-mixture", features=3, width=8, **options).double()
    method.own.weight.data.normal_(std=0.5)
    return method


def test_estimated_normalizer_is_within_tolerance():
    concentrations = 10 ** (12 * torch.rand(5000, 3) - 2)
    exact = bingham.log_mass(concentrations.double(), 128)
    assert (bingham.estimate_log_normalizer(concentrations.unbind(1)) - exact).abs().max() < 0.07


def test_loss_matches_negative_log_likelihood_within_normalizer_tolerance():
    method = create_perturbed_mixture(kernels=30)
    inputs = torch.randn(4, 3).double()
    prediction = method(inputs)
    torch.testing.assert_close(
        prediction.frames @ prediction.frames.mT, torch.eye(4).double().expand(4, 30, 4, 4)
    )
    labels = prediction.sample((50,))
    assert abs(method.loss(inputs, labels) + prediction.log_prob(labels).mean()) < 0.07


def test_initial_anchors_cover_so3_with_nearly_uniform_density():
    rotations = Rotation.random(5000, rng=0)
    cosines = torch.from_numpy(rotations.as_quat()) @ sample_super_fibonacci(192).T
    assert (2 * cosines.abs().amax(1).acos()).max() < math.radians(40)
    prediction = harness.create("anchor-mixture", features=3)(torch.randn(1, 3))
    assert prediction.log_prob(torch.tensor(rotations.as_matrix())[:, None]).abs().max() < 1


def test_place_reproduces_arbitrary_bingham_mixture():
    frames = torch.linalg.qr(torch.randn(20, 4, 4).double()).Q
    assert {*frames.det().round().tolist(), 1} == {-1, 1}
    logits = torch.randn(20).double()
    concentrations = (6 * torch.rand(20, 3).double()).exp()
    method = harness.create("anchor-mixture", kernels=20).double()
    method.place(logits, frames, concentrations)
    rotations = roma.random_rotmat(100, dtype=torch.float64)
    expected = bingham.Mixture(logits, frames, concentrations).log_prob(rotations)
    torch.testing.assert_close(method(None).log_prob(rotations), expected)


@pytest.mark.parametrize(
    ("dataset_class", "train_size", "max_gap"), [(GimbalNarrow, 20_000, 0.2), (Cube, 200, 1.0)]
)
def test_prepare_approaches_oracle_log_likelihood(dataset_class, train_size, max_gap):
    dataset = dataset_class(train=train_size)
    method = harness.create("anchor-mixture", kernels=40, rounds=100)
    method.prepare(dataset.split("train").targets)
    held_out = dataset.split("validation").targets
    gap = (dataset.log_density(held_out.double()) - method(None).log_prob(held_out)).mean()
    assert 0 < gap < max_gap


@pytest.mark.parametrize("rotation_count", [1, 3, 500])
def test_prepare_with_identical_rotations_keeps_background_density(rotation_count):
    method = harness.create("anchor-mixture", kernels=16, rounds=10)
    method.prepare(roma.random_rotmat().expand(rotation_count, 3, 3))
    assert method(None).log_prob(roma.random_rotmat(100)).min() > -math.log(rotation_count + 2)


def test_training_finds_all_modes_of_unknown_symmetry():
    group = make_tetrahedral_group().float()
    centers = roma.random_rotmat(3)
    inputs = torch.eye(3)
    method = harness.create("anchor-mixture", features=3, kernels=48, width=16)
    optimizer = torch.optim.Adam(method.parameters(), 0.02)
    for _ in range(200):
        noise = roma.rotvec_to_rotmat(0.05 * torch.randn(24, 3, 3))
        optimizer.zero_grad()
        method.loss(inputs, centers @ group[torch.randint(12, (24, 3))] @ noise).backward()
        optimizer.step()
    true_peak = math.log(8 * math.pi**2 / 12) - 1.5 * math.log(2 * math.pi * 0.05**2)
    assert method(inputs).log_prob(centers @ group[:, None]).min() > true_peak - 2


@pytest.mark.slow
def test_compiled_loss_and_gradients_match_eager_float64():
    eager_method = create_perturbed_mixture(kernels=48)
    compiled_method = create_perturbed_mixture(kernels=48).float()
    compiled_method.load_state_dict(eager_method.state_dict())
    compiled_method.compile()
    inputs = torch.randn(5, 3).double()
    labels = eager_method(inputs).sample((7,))

    def compute_loss_and_gradients(method, dtype):
        loss = method.loss(inputs.to(dtype), labels.to(dtype))
        return [loss, *torch.autograd.grad(loss, list(method.parameters()))]

    expected = compute_loss_and_gradients(eager_method, torch.float64)
    actual = compute_loss_and_gradients(compiled_method, torch.float32)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_dtype=False)


@pytest.mark.slow
def test_log_prob_of_millions_of_rotations_uses_bounded_memory():
    script = textwrap.dedent("""
        import harness, roma
        prediction = harness.create("anchor-mixture").requires_grad_(False)(None)
        prediction.log_prob(roma.random_rotmat(1000).repeat(4000, 1, 1))
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """)
    peak_memory_kb = int(subprocess.check_output([sys.executable, "-c", script]))
    assert peak_memory_kb < 1_000_000
