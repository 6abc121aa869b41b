"""The equivolumetric SO(3) grid, and `GridDensity`."""

import math

import numpy as np
import pytest
import roma
import torch
from astropy_healpix import HEALPix
from scipy import stats
from scipy.special import ive

from harness.geometry.grid import GridDensity, cells_to_rotations, count_cells, rotations_to_cells


@pytest.mark.parametrize("level", [0, 1, 3])
def test_cell_centers_match_healpix_with_evenly_spaced_tilts(level):
    nside = 2**level
    rotations = cells_to_rotations(torch.arange(count_cells(level)), level)
    assert len(rotations) == 72 * 8**level
    assert roma.is_rotation_matrix(rotations, 1e-12)
    healpix = HEALPix(nside=nside)
    z, x, y = rotations[:, :, 0].numpy().T
    pixels = healpix.xyz_to_healpix(x, y, z)
    np.testing.assert_allclose(healpix.healpix_to_xyz(pixels), [x, y, z], atol=1e-12)
    tilts = torch.atan2(rotations[:, 0, 2], -rotations[:, 0, 1]).numpy()
    tilts = np.sort(tilts[pixels.argsort()].reshape(12 * nside**2, 6 * nside))
    np.testing.assert_allclose(np.diff(tilts), 2 * np.pi / (6 * nside))


def test_cells_have_equal_volume():
    counts = rotations_to_cells(roma.random_rotmat(200_000), 1).bincount(minlength=count_cells(1))
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("level", [0, 2, 7])
def test_rotations_to_cells_returns_source_cell_and_its_parent(level):
    cells = torch.randint(count_cells(level + 1), (20_000,))
    points = cells_to_rotations(cells, level + 1, torch.rand(len(cells), 3, dtype=torch.float64))
    assert torch.equal(rotations_to_cells(points, level + 1), cells)
    assert torch.equal(rotations_to_cells(points, level), cells // 8)


def test_cell_radius_is_bounded_at_poles_and_edges():
    boundary_angles = torch.cartesian_prod(*[torch.arange(-4.0, 5) * math.pi / 4] * 3)
    rotations = torch.cat(
        [roma.euler_to_rotmat("XZX", boundary_angles), roma.random_rotmat(50_000)]
    )
    centers = cells_to_rotations(rotations_to_cells(rotations, 6), 6)
    assert roma.rotmat_geodesic_distance(centers, rotations.double()).max() < math.radians(1.3)


def make_fisher_density(concentration, **options):
    def compute_scores(rotations):
        return torch.tensor(concentration) * rotations.diagonal(dim1=-2, dim2=-1).sum(-1)

    return GridDensity(compute_scores, dtype=torch.float64, device=torch.device("cpu"), **options)


@pytest.mark.parametrize("refine", [1, 10, 10_000])
def test_grid_density_integrates_to_one_for_any_refinement(refine):
    density = make_fisher_density([0.0, 2.0, 300.0], start=1, level=3, refine=refine)
    all_centers = cells_to_rotations(torch.arange(count_cells(3)), 3)[:, None].expand(-1, 3, 3, 3)
    log_prob = density.log_prob(all_centers)
    assert log_prob.exp().mean(0).tolist() == pytest.approx([1, 1, 1], abs=1e-10)
    assert log_prob[:, 0].abs().max() < 1e-10


def test_refined_grid_density_matches_concentrated_matrix_fisher():
    concentration = 100.0
    density = make_fisher_density([concentration], start=2, level=6, refine=8192)
    samples = density.sample(4000)
    trace = samples.diagonal(dim1=-2, dim2=-1).sum(-1)
    expected = concentration * (trace - 3) - math.log(
        ive(0, 2 * concentration) - ive(1, 2 * concentration)
    )
    assert abs((density.log_prob(samples) - expected).mean()) < 0.08
    assert roma.rotmat_to_rotvec(density.mode()).norm() < 0.03


def test_hints_reveal_peak_between_cell_centers():
    center = roma.random_rotmat(dtype=torch.float64)

    def compute_peak_density(rotations):
        angle = roma.rotmat_geodesic_distance(rotations, center.expand_as(rotations))
        return 1 + 1e4 * (angle < 0.02)

    options = {"start": 2, "level": 7, "refine": 256, "floor": 1e-5}
    options |= {"dtype": torch.float64, "device": center.device}
    without_hints = GridDensity(compute_peak_density, hints=None, **options)
    with_hints = GridDensity(compute_peak_density, hints=center[None], **options)
    assert without_hints.log_prob(center[None, None]).item() == pytest.approx(0, abs=0.01)
    assert with_hints.log_prob(center[None, None]).item() == pytest.approx(math.log(1e4), abs=0.02)
