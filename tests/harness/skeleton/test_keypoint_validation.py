"""Tests that the geometry checks reject wrong keypoints, and accept valid motion."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from harness import InputError
from harness.formats.bvh import read_bvh
from harness.formats.bvh_joint_mapping import find_joint_indices
from harness.formats.detections.reader import read_detections
from harness.skeleton.keypoint_layouts import LIMB_JOINTS, resolve_layout_name
from harness.skeleton.keypoint_validation import extract_joints, select_confident_points
from harness_datasets.motion.bvh_directory import BvhDirectory
from harness_datasets.motion.cameras import project_points
from harness_datasets.motion.procedural import ACTIONS, generate_motion

CMU_UNIT_MILLIMETERS = 56.444

# The nose, the left and right eye, and the left and right ear, which follow the 17 joints.
FACE_OFFSETS_MM = np.array([[0, 60, 110], [32, 90, 85], [-32, 90, 85], [75, 70, 0], [-75, 70, 0]])
COCO = [17, 18, 19, 20, 21, 11, 14, 12, 15, 13, 16, 4, 1, 5, 2, 6, 3]
OPENPOSE_UPPER_BODY = [17, 8, 14, 15, 16, 11, 12, 13]
HALPE = [*COCO, 10, 9, 0, 6, 3, 6, 3, 6, 3]
POINT_INDICES = {
    "h36m": list(range(17)),
    "coco": COCO,
    "openpose18": [*OPENPOSE_UPPER_BODY, 1, 2, 3, 4, 5, 6, 19, 18, 21, 20],
    "body25": [*OPENPOSE_UPPER_BODY, 0, 1, 2, 3, 4, 5, 6, 19, 18, 21, 20, 6, 6, 6, 3, 3, 3],
    "body25b": [*COCO, 9, 10, 6, 6, 6, 3, 3, 3],
    "halpe26": HALPE,
    "halpe136": HALPE + [17] * 68 + [13] * 21 + [16] * 21,
    "mediapipe33": [17, *[18] * 3, *[19] * 3, 20, 21, 17, 17, *COCO[5:11], *[13, 16] * 3,
                    *COCO[11:], *[6, 3] * 2],
}  # fmt: skip


def add_face(positions, head_rotations):
    face = positions[:, 10:11] + FACE_OFFSETS_MM @ head_rotations.mT
    return np.concatenate([positions, face], 1) - positions[:, :1]


def generate_positions(action="Walk"):
    motion = generate_motion(ACTIONS[action], "someone").slice_frames(slice(60))
    return add_face(motion.positions.double().numpy(), motion.rotations[:, 10].numpy())


def project_to_pixels(positions, azimuth=30, elevation=10, roll=0, distance=5000):
    camera = Rotation.from_euler("ZXY", [roll, elevation, azimuth], degrees=True).as_matrix()
    points = project_points(torch.from_numpy(positions @ camera.T), distance)
    return points / 4 + torch.tensor([960, 540])


def validate_points(points, layout, image_size=None, y_axis=None):
    return extract_joints(select_confident_points(points, 0.3), layout, image_size, y_axis)


@pytest.mark.parametrize("layout", POINT_INDICES)
def test_every_layout_gives_same_limb_joints(layout):
    points = project_to_pixels(generate_positions())
    declared_layout = layout if layout in ("coco", "h36m") else None
    joints = validate_points(points[:, POINT_INDICES[layout]], declared_layout)
    assert joints[:, LIMB_JOINTS].equal(points[:, LIMB_JOINTS])
    assert (joints[:, 10] - points[:, 10]).norm(dim=-1).max() < 30


@pytest.mark.parametrize(
    ("actual", "declared"),
    [("coco", "h36m"), ("h36m", "coco"), ("body25", "body25b"), ("body25b", "body25")],
)
def test_wrong_layout_error_names_right_layout(actual, declared):
    points = project_to_pixels(generate_positions())[:, POINT_INDICES[actual]]
    with pytest.raises(InputError, match=f"pass --layout {actual}$"):
        validate_points(points, declared)


def test_unknown_keypoint_order_is_rejected():
    points = project_to_pixels(generate_positions())[:, HALPE[::-1]]
    with pytest.raises(InputError, match="do not form a human body"):
        validate_points(points, None)


@pytest.mark.parametrize("action", ACTIONS)
def test_valid_motion_is_accepted_from_every_side_and_lying(action):
    positions = generate_positions(action)
    for azimuth, roll in (0, 0), (90, 0), (180, 0), (45, 90), (90, -90):
        points = project_to_pixels(positions, azimuth, roll=roll)[:, COCO]
        validate_points(points + 4 * torch.randn_like(points), "coco")


def test_inverted_body_requires_y_axis():
    points = project_to_pixels(generate_positions())[:, COCO]
    flipped = points * torch.tensor([1, -1])
    with pytest.raises(InputError, match="upside down"):
        validate_points(flipped, "coco")
    expected = validate_points(points, "coco")
    assert validate_points(flipped, "coco", y_axis="up").equal(expected)
    assert validate_points(flipped, "coco", y_axis="down")[..., 1].equal(-expected[..., 1])


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (2, -1)])
def test_normalized_coordinates_require_image_size(scale, offset):
    points = project_to_pixels(generate_positions())[:, COCO] + 100
    normalized = scale * points / torch.tensor([1920, 1080]) + offset
    with pytest.raises(InputError, match="normalized"):
        validate_points(normalized, "coco")
    joints = validate_points(normalized, "coco", (1920, 1080))[:, LIMB_JOINTS]
    expected = validate_points(points, "coco")[:, LIMB_JOINTS]
    torch.testing.assert_close(joints.diff(dim=1), scale * expected.diff(dim=1))
    with pytest.raises(InputError, match="omit it for pixel coordinates"):
        validate_points(points, "coco", (1920, 1080))


@pytest.mark.parametrize("axes", [[0, 1, 2], [0, 2, 1]])
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1000, 0), (1000, 0.95), (1000, 4)])
def test_3d_points_are_rejected(axes, unit, offset):
    points = torch.from_numpy(generate_positions()[:, COCO][..., axes] / unit + offset)
    with pytest.raises(InputError, match="the points are 3D"):
        validate_points(points, "coco")


def test_real_files_have_right_layout_and_dimension(find_test_data):
    directory = find_test_data("field-files")
    for file_name, layout in ("openpose-body25b", "body25b"), ("openpose-body25.npy", "body25"):
        (video,) = read_detections(directory / file_name)
        points = torch.from_numpy(np.array([detection.points for detection in video.detections]))
        assert resolve_layout_name(None, select_confident_points(points, 0.3)) == layout
        validate_points(points / torch.tensor([2000, 1500, 1]), layout, (2000, 1500))
    frames = json.loads((directory / "mmpose-3d.json").read_text())["instance_info"]
    points = torch.tensor([frame["instances"][0]["keypoints"] for frame in frames])
    with pytest.raises(InputError, match="the points are 3D"):
        validate_points(points, "h36m")


def measure_rejection_rates(clips):
    """Return the fraction of noisy, randomly viewed `clips` `(T, 22, 3)` that each check rejects.

    The names that start with "valid" are correct inputs.
    """
    generator = np.random.default_rng(0)
    outcomes = defaultdict(list)
    for positions in clips:
        view = generator.uniform([0, -10, -5, 2500], [360, 35, 5, 8000])
        noise = generator.normal(0, generator.uniform(5, 30) / 4, (*positions.shape[:2], 2))
        points = project_to_pixels(positions, *view) + torch.from_numpy(noise)
        lying_points = project_to_pixels(positions[..., [0, 2, 1]] * [1, 1, -1], *view)
        coco = points[:, COCO]
        confidences = torch.from_numpy(generator.uniform(0.4, 1, (len(coco), 17, 1)))
        normalized = torch.cat([coco / torch.tensor([1920, 1080]), confidences], -1)
        start = generator.integers(len(coco))
        inputs = {
            "valid coco": (coco, "coco"),
            "valid h36m": (points[:, :17], "h36m"),
            "valid body25": (points[:, POINT_INDICES["body25"]], None),
            "valid body25b": (points[:, POINT_INDICES["body25b"]], None),
            "valid normalized": (normalized, "coco", (1920, 1080)),
            "valid single frame": (coco[start : start + 1], "coco"),
            "valid lying": (lying_points[:, COCO] + torch.from_numpy(noise[:, COCO]), "coco"),
            "coco as h36m": (coco, "h36m"),
            "h36m as coco": (points[:, :17], "coco"),
            "body25 as body25b": (points[:, POINT_INDICES["body25"]], "body25b"),
            "body25b as body25": (points[:, POINT_INDICES["body25b"]], "body25"),
            "random order": (points[:, generator.permutation(COCO)], "coco"),
            "y up": (coco * torch.tensor([1, -1]), "coco"),
            "normalized": (normalized, "coco"),
            "3D": (torch.from_numpy(positions[:, COCO] / 1000 + [0, 1, 0.6]), "coco", (1, 1), "up"),
        }
        for name, arguments in inputs.items():
            try:
                validate_points(*arguments)
                outcomes[name].append(False)
            except InputError:
                outcomes[name].append(True)
    return {name: float(np.mean(values)) for name, values in outcomes.items()}


@pytest.mark.slow
def test_rejection_rates_on_real_motion(find_test_data):
    clips = []
    for path in BvhDirectory(find_test_data("cmu-mocap")).bvh_paths:
        motion = read_bvh(path)
        joint_indices = find_joint_indices(motion.joints, {}, path)
        rotations, positions = motion.compute_world_transforms()
        head = rotations[:, joint_indices[10]]
        positions = CMU_UNIT_MILLIMETERS * positions[1:, joint_indices]  # Frame 0 is a T-pose.
        clips.append(add_face(positions, head[1:] @ head[0].T))
    rates = measure_rejection_rates(clips)
    print(rates)
    for name, rate in rates.items():
        if name.startswith("valid"):
            assert rate <= (0.02 if name == "valid lying" else 0.005), name
        else:
            assert rate >= 0.97, name
