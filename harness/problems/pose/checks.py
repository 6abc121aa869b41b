"""The conformance checks of a pose method, for each of its ablations."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from harness.core.method import Method
from harness.plugins.loader import Plugin
from harness.problems.checks import CheckError, CheckFixture, CheckResult, assert_shape, run_checks
from harness.problems.pose.model import get_context_frames
from harness.skeleton.joints import JOINT_COUNT
from harness.skeleton.keypoints import standardize_keypoints
from harness.skeleton.kinematics import Pose, compute_geodesic_distance

TOLERANCE_RADIANS = 2e-3
"""The angle by which two computations of the same prediction may differ."""


class PoseCheckFixture(CheckFixture):
    """Trains a pose method on short synthetic clips."""

    train_steps = 10

    def sample_clips(
        self, method: Method, clip_count: int, frame_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return keypoints `(B, T + 2 context, 17, 2)` and angles `(B, T, 17, 3)`.

        Each clip is a noisy frontal projection of a random pose with a random heading, whose
        joints move linearly.
        """
        input_length = frame_count + 2 * get_context_frames(method)
        angles = 0.3 * torch.randn(clip_count, 1, JOINT_COUNT, 3)
        angles[..., 0, 1] = math.pi * (2 * torch.rand(clip_count, 1) - 1)
        center_positions, end_positions = (
            Pose(angles + noise_scale * torch.randn_like(angles)).positions
            for noise_scale in (0.0, 0.2)
        )
        times = torch.linspace(-1, 1, input_length)[:, None, None]
        positions = center_positions.lerp(end_positions, times)
        keypoints = standardize_keypoints(positions[..., :2] * torch.tensor([1, -1]))  # y is down
        return keypoints + 0.02 * torch.randn_like(keypoints), angles.repeat(1, frame_count, 1, 1)

    def sample_batch(self, method: Method, batch_size: int) -> tuple[Tensor, Tensor]:
        return self.sample_clips(method, batch_size, frame_count=1)


def _is_same_pose(first_angles: Tensor, second_angles: Tensor) -> bool:
    """Return whether every joint's rotation agrees within the tolerance. NaN never agrees."""
    distances = compute_geodesic_distance(Pose(first_angles).matrices, Pose(second_angles).matrices)
    return bool(distances.max() < TOLERANCE_RADIANS)


@torch.no_grad()
def check_shapes(fixture: PoseCheckFixture) -> None:
    """Check that `forward` returns finite angles for each frame that has its full context."""
    method = fixture.method
    for clip_count, frame_count in (1, 1), (3, 1), (1, 5), (2, 4):
        keypoints, angles = fixture.sample_clips(method, clip_count, frame_count)
        pose = method(keypoints)
        if not isinstance(pose, Pose):
            raise CheckError(f"forward must return a Pose, got {type(pose).__name__}")
        context = get_context_frames(method)
        name = f"with context={context}, the pose for keypoints {tuple(keypoints.shape)}"
        assert_shape(name, pose.angles, angles.shape)
        if not pose.angles.isfinite().all():
            raise CheckError("the angles are not finite")


@torch.no_grad()
def check_window_independence(fixture: PoseCheckFixture) -> None:
    """Check that a frame's pose depends only on its own window of its own clip."""
    method = fixture.method
    frame_count = 4
    keypoints, _ = fixture.sample_clips(method, 2, frame_count)
    angles = method(keypoints).angles
    if not _is_same_pose(angles[:1], method(keypoints[:1]).angles):
        raise CheckError("a clip's pose depends on the others in its batch, or is random")
    window_size = 2 * get_context_frames(method) + 1
    window_angles = [
        method(keypoints[:, start : start + window_size]).angles for start in range(frame_count)
    ]
    if not _is_same_pose(angles, torch.cat(window_angles, 1)):
        raise CheckError(f"a frame's pose depends on more than its window of {window_size} frames")


def check_gradients(fixture: PoseCheckFixture) -> None:
    """Check that gradients are finite at the singularities of Euler angles."""
    singular_angles = math.pi * torch.tensor([0, 1, -1, 0.5])
    for frame_count in 1, 2:
        keypoints, angles = fixture.sample_clips(fixture.method, 5, frame_count)
        angles[: len(singular_angles)] = singular_angles.view(-1, 1, 1, 1)
        fixture.assert_finite_gradients(
            keypoints, angles, "angles that include 0, ±180° and gimbal lock"
        )


@torch.no_grad()
def check_save_and_load(fixture: PoseCheckFixture) -> None:
    """Check that the state dict determines the prediction."""
    keypoints, _ = fixture.sample_clips(fixture.method, 2, 2)
    expected = fixture.method(keypoints).angles
    actual = fixture.reload_method()(keypoints).angles
    if not _is_same_pose(expected, actual):
        raise CheckError("the pose changes on loading: keep all state in parameters and buffers")


def check_determinism(fixture: PoseCheckFixture) -> None:
    """Check that two training runs with the same seed produce identical predictions."""
    keypoints, _ = fixture.sample_clips(fixture.method, 2, 1)
    first_angles = fixture.train_method(steps=2)(keypoints).angles
    second_angles = fixture.train_method(steps=2)(keypoints).angles
    if not torch.equal(first_angles, second_angles):
        raise CheckError(
            "the pose differs between two runs with the same seed: "
            "use only torch's global generator"
        )


CHECKS: dict[str, Callable[[PoseCheckFixture], object]] = {
    "shapes": check_shapes,
    "a clip gives what its windows give": check_window_independence,
    "finite gradients": check_gradients,
    "save and load": check_save_and_load,
    "same result from the same seed": check_determinism,
}


def run_pose_checks(plugin: Plugin, options: Mapping[str, object]) -> Iterator[CheckResult]:
    """Run `CHECKS` for each ablation, or only for the one in `options`."""
    for variant in [plugin] if "ablation" in options else plugin.expand_ablations():
        variant_options = variant.resolve_options({**variant.cls.small, **options})
        yield from run_checks(variant.name, PoseCheckFixture(variant, variant_options), CHECKS)
