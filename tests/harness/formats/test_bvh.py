"""BVH reading and writing, joint mapping, and `inspect` on BVH files."""

import json
import re

import bvhio
import numpy as np
import pytest
from pyglm import glm

from harness import InputError, Pose
from harness.formats.bvh import read_bvh
from harness.skeleton.joints import JOINT_NAMES

MINIMAL_BVH = """HIERARCHY
ROOT Bip01 Hips
{
  OFFSET 7 7 7
  CHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation
  JOINT rig:arm
  {
    OFFSET 0 2 0
    CHANNELS 1 Yrotation
    End Site
    {
      OFFSET 1 0 0
    }
  }
}
MOTION
Frames: 2
Frame Time: .0083333
0 0 0 0 0 0 0
1 2 3e-000 90 90 45.0 10
"""


def inspect_text(command, tmp_path, text, *options):
    (tmp_path / "a.bvh").write_bytes(text.encode())
    return command("inspect", "a.bvh", "--json", *options)


@pytest.mark.parametrize(
    "text",
    [
        MINIMAL_BVH,
        MINIMAL_BVH.replace("\n", "\r\n").rstrip(),
        MINIMAL_BVH.replace("\n", "\r"),
        "\ufeffA title\n" + MINIMAL_BVH.replace("\n", "\n \n").replace("  ", "\t"),
        MINIMAL_BVH.replace("Frames: 2", "Frames:\t100"),
        MINIMAL_BVH.replace("Frames: 2", "FRAMES: 1").replace("rotation", "ROTATION"),
        MINIMAL_BVH.replace("\n  {", " {").replace(".", ","),
    ],
)
def test_inspect_composes_channels_in_order_and_replaces_offset_by_position(
    run_cli, tmp_path, text
):
    summary = json.loads(inspect_text(run_cli, tmp_path, text, "--frame", 1).out)
    assert (summary["format"], summary["frames"], summary["fps"]) == ("bvh", 2, 120)
    assert summary["positions"] == {"Bip01 Hips": [1, 2, 3], "rig:arm": pytest.approx([1, 2, 5])}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_BVH[:-9], "line 20: expected 7 numbers, got 5; the file may be truncated"),
        (
            MINIMAL_BVH.replace("0 0 0 0 0 0 0", "0 0 0 0 0 0 0 0"),
            "line 19: expected 7 numbers, got 8",
        ),
        (MINIMAL_BVH.replace("45.0", "4x"), "line 20: could not convert string to float: '4x'"),
        (MINIMAL_BVH.replace("45.0", "nan"), "line 20: a value is not a finite number"),
        (MINIMAL_BVH.replace("CHANNELS 1", "CHANNELS 2"), "line 9: CHANNELS needs a count"),
        (MINIMAL_BVH.replace("1 Yrotation", "1 Yscale"), "line 9: CHANNELS needs a count"),
        (MINIMAL_BVH.replace("    OFFSET 0 2 0\n", ""), "line 13: rig:arm has no OFFSET"),
        (MINIMAL_BVH.replace("}\nMOTION", "MOTION"), "line 15: unexpected 'motion' inside Bip01"),
        (MINIMAL_BVH.replace("MOTION", "}"), "line 16: unexpected '}'"),
        (MINIMAL_BVH.replace("arm\n  {", "arm"), "line 7: expected { after rig:arm"),
        (
            MINIMAL_BVH.replace(".0083333", "0"),
            "line 18: Frame Time must be from 0.0001 to 1 seconds",
        ),
        (MINIMAL_BVH.partition("MOTION")[0], "line 15: the file ends before Frame Time"),
        (MINIMAL_BVH.partition("0 0 0 0")[0], "line 18: no frames follow"),
        ("", "line 1: not a BVH file"),
    ],
)
def test_inspect_malformed_file_reports_name_and_line(run_cli, tmp_path, text, message):
    result = inspect_text(run_cli, tmp_path, text)
    assert result.status == 2 and result.err.startswith(f"error: a.bvh, {message}")


def test_read_bvh_uses_display_name_in_errors(tmp_path):
    path = tmp_path / "a.bvh"
    path.write_text("")
    with pytest.raises(InputError, match=r"^original\.bvh, line 1: "):
        read_bvh(path, display_name="original.bvh")


def test_inspect_rejects_frame_out_of_range_and_missing_file(run_cli, tmp_path):
    result = inspect_text(run_cli, tmp_path, MINIMAL_BVH, "--frame", 2)
    assert "--frame must be from 0 to 1, got 2" in result.err
    assert "No such file" in run_cli("inspect", "b.bvh").err


def test_inspect_real_files_matches_reference_positions_and_maps_human_rigs(
    run_cli, find_test_data
):
    directory = find_test_data("bvh-variety")
    pattern = r"\| `(\S+)` \| (\d+) \| `(\S+)` \| (\S+) \| (\S+) \| (\S+) \|\n"
    rows = re.findall(pattern, (directory / "SOURCES.md").read_text())
    assert len(rows) == 14
    mappings = {}
    for name, frame, joint, *position in rows:
        summary = json.loads(run_cli("inspect", directory / name, "--json", "--frame", frame).out)
        assert summary["positions"][joint] == pytest.approx(list(map(float, position)), abs=1e-3), (
            name
        )
        mappings[name[:-4]] = summary["mapping"]
    assert [name for name, mapping in mappings.items() if not mapping] == ["truebones-chicken"]
    checked_joints = ["pelvis", "spine", "thorax", "neck", "left_shoulder", "right_knee"]
    for name, expected in {
        "cmu-02_01": "Hips Spine Spine1 Neck1 LeftArm RightLeg",
        "motionbuilder": "Hips Spine1 Spine3 Neck LeftArm RightLeg",
        "xsens": "Hips Chest2 Chest4 Neck LeftShoulder RightKnee",
        "bandai-namco": "Hips Spine Chest Neck UpperArm_L LowerLeg_R",
        "cmu-daz-pirouette": "hip abdomen chest neck lShldr rShin",
    }.items():
        assert [mappings[name][joint] for joint in checked_joints] == expected.split()


def test_write_bvh_round_trips_through_read_bvh_and_bvhio(tmp_path, write_bvh, monkeypatch):
    # bvhio relies on PyGLM 2.8.2, whose `rotate` multiplies the quaternion on the right.
    monkeypatch.setattr("glm.rotate", lambda q, angle, axis: q * glm.angleAxis(angle, axis))
    pose = Pose(write_bvh(path := tmp_path / "a.bvh", "Torso", frames=3, fps=59.94))
    motion = read_bvh(path)
    root = bvhio.readAsHierarchy(str(path))
    assert motion.fps == 59.94 and [joint.name for joint in motion.joints] == list(JOINT_NAMES)
    expected = pose.positions.numpy() / 10 + np.array([0, 100, 0])
    np.testing.assert_allclose(motion.compute_world_transforms()[1], expected, atol=1e-3)
    root.loadPose(2)
    bvhio_positions = [list(joint.PositionWorld) for joint, *_ in root.layout()]
    np.testing.assert_allclose(bvhio_positions, expected[2], atol=1e-2)


def test_joint_mapping_file_resolves_unknown_joint_names(run_cli, tmp_path, write_bvh):
    write_bvh(path := tmp_path / "a.bvh")
    path.write_text(path.read_text().replace("left_knee", "Knie L").replace("head", "Kopf"))
    output = run_cli("inspect", path).out
    assert "found no joint for left_knee, head. Name them in joints.json" in output
    for mapping, message in [
        ({"Left Knee": "knie l", "head": "Kopf"}, "All 17 joints were found"),
        ({"left_knee": "Knie", "head": "Kopf"}, "the file has no 'Knie'"),
        ({"left_knee": "right_knee", "head": "Kopf"}, "is not a descendant of left_hip (left_hip)"),
        ({"left_kne": "Knie L"}, "did you mean 'left_knee'"),
        (["Kopf"], "must map joints to names"),
    ]:
        (tmp_path / "joints.json").write_text(json.dumps(mapping))
        result = run_cli("inspect", path)
        assert message in result.out + result.err
