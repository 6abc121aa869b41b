"""The unconditional datasets with known densities, and the files that can replace them."""

import math
import shutil

import numpy as np
import pytest
import roma
import torch
from scipy.spatial.transform import Rotation

import harness
from harness.core.dataset import SPLITS
from harness.geometry.euler import matrix_to_euler
from harness.plugins.loader import load_plugin
from harness.problems.density.metrics import compute_mode_offsets

ORACLE_LOG_LIKELIHOODS = {
    "peak": 13.93,
    "cone": 8.99,
    "cube": 4.88,
    "line": 1.39,
    "gimbal-1": 4.80,
    "gimbal-0.1": 13.87,
}


def build_dataset(name, path=None, **options):
    return load_plugin("dataset", name).build(options, path=path)


@pytest.mark.parametrize("name", ORACLE_LOG_LIKELIHOODS)
def test_density_matches_published_likelihood_and_integrates_to_one(name, estimate_mass):
    dataset = build_dataset(name)
    targets = dataset.split("test").targets
    assert (len(dataset.split("train").targets), len(targets)) == (60_000, 12_000)
    log_likelihood = dataset.log_density(targets).mean().item()
    assert log_likelihood == pytest.approx(ORACLE_LOG_LIKELIHOODS[name], abs=0.04)

    distribution = harness.RotationDistribution()
    distribution.log_prob = dataset.log_density
    distribution.sample = lambda shape: targets[: shape[0]]
    mass, stderr = estimate_mass(distribution, targets[:, None], 50_000)
    assert abs(mass - 1) < 4 * stderr < 0.15


def test_ring_densities_are_von_mises_fisher_in_one_axis():
    def compute_density(cosine, kappa):
        return 2 * kappa * (kappa * (cosine - 1)).exp() / -math.expm1(-2 * kappa)

    cone = build_dataset("cone")
    rotations = cone.sample_rotations(100)
    expected = compute_density(rotations[:, 2, 2], 10_900).log()
    torch.testing.assert_close(cone.log_density(rotations), expected)

    rotations = roma.random_rotmat(100, dtype=torch.float64)
    expected = compute_density(rotations.diagonal(dim1=1, dim2=2), 13).mean(1).log()
    torch.testing.assert_close(build_dataset("line").log_density(rotations), expected)


def test_gimbal_pitch_has_published_standard_deviation():
    matrices = build_dataset("gimbal-0.1").split("test").targets.mT.numpy()
    pitch = Rotation.from_matrix(matrices).as_euler("XYZ", suppress_warnings=True)[:, 1]
    assert np.sqrt(np.mean((np.abs(pitch) - np.pi / 2) ** 2)) == pytest.approx(0.01, rel=0.03)
    assert np.mean(pitch > 0) == pytest.approx(0.5, abs=0.02)


def test_cluster_phi_moves_center_and_preserves_oracle_likelihood():
    log_likelihoods = []
    for phi in 0, 45, 90:
        dataset = build_dataset("cluster", phi=phi)
        targets = dataset.split("test").targets
        log_likelihoods.append(dataset.log_density(targets).mean().item())
        center = matrix_to_euler(roma.special_procrustes(targets.mean(0)))
        assert center[1].rad2deg() == pytest.approx(phi, abs=0.1)
    assert log_likelihoods == pytest.approx([log_likelihoods[0]] * 3, abs=1e-4)


def test_splits_are_disjoint_and_independent_of_global_seed():
    test = build_dataset("peak").split("test").targets
    torch.manual_seed(5)
    assert torch.equal(test, build_dataset("peak").split("test").targets)
    train = build_dataset("peak").split("train").targets
    validation = build_dataset("peak").split("validation").targets
    assert len(torch.cat([train, validation, test]).flatten(1).unique(dim=0)) == 74_000


@pytest.mark.parametrize(
    ("name", "expected_radians"),
    [("peak", 2 * math.sqrt(2 / math.pi / 1e4)), ("cone", math.sqrt(math.pi / 2 / 10_900))],
)
def test_spread_matches_closed_form_for_true_and_estimated_modes(name, expected_radians, tmp_path):
    dataset = build_dataset(name)
    targets = dataset.split("test").targets
    for split in "train", "test":
        np.save(tmp_path / f"{name}_{split}.npy", dataset.split(split).targets.numpy())
    estimated_modes = build_dataset(name, tmp_path).modes()
    for modes, tolerance in (dataset.modes(), 0.02), (estimated_modes, 0.12):
        spread = compute_mode_offsets(targets, modes).norm(dim=1).mean()
        assert spread.item() == pytest.approx(math.degrees(expected_radians), rel=tolerance)


def test_files_are_split_without_overlap_and_have_no_true_density(synthetic_directory):
    dataset = build_dataset("cube", synthetic_directory, validation=10)
    train, validation, test = (dataset.split(name).targets for name in SPLITS)
    stored = torch.from_numpy(np.load(synthetic_directory / "raw/fisher24_train.npy")).float()
    assert torch.equal(torch.cat([train, validation]).unique(dim=0), stored.unique(dim=0))
    assert (len(validation), len(test), dataset.log_density(test)) == (10, 20, None)
    parent = synthetic_directory.parent
    archive = parent / shutil.make_archive(parent / "raw", "zip", synthetic_directory)
    assert build_dataset("peak", archive).source() == dataset.source()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda a: a.reshape(-1, 9), "must contain floats of shape (N, 3, 3)"),
        (lambda a: a.astype(object), "is corrupt"),
        (lambda a: np.where(np.arange(len(a))[:, None, None] == 7, -a, a), "at index 7"),
        (lambda a: np.where(np.arange(len(a))[:, None, None] == 3, np.nan, a), "at index 3"),
        (lambda a: a[:0], "contains 0 rotations"),
    ],
)
def test_invalid_file_is_reported_before_any_job(run_cli, synthetic_directory, transform, message):
    path = synthetic_directory / "raw/line_test.npy"
    np.save(path, transform(np.load(path)))
    result = run_cli("run", "--suite", "synthetic", "--data", synthetic_directory)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert str(path) in result.err and message in result.err


def test_synthetic_test_file_that_is_prefix_of_training_file_is_rejected(synthetic_directory):
    rotations = np.load(synthetic_directory / "raw/line_train.npy")
    np.save(synthetic_directory / "raw/line_test.npy", rotations[:20])
    with pytest.raises(harness.InputError, match="start with the same rotations"):
        build_dataset("line", synthetic_directory).source()


def test_paper_budget_uses_generated_data_only_on_request(run_cli):
    arguments = ("run", "--suite", "synthetic", "--budget", "paper", "--dry-run")
    assert "the official data" in run_cli(*arguments).err
    assert run_cli(*arguments, "--data", "generated").out.count("to run") == 36
    assert "takes no --data" in run_cli("run", "--suite", "gimbal", "--data", ".").err
