"""What headers and options decide, which lines are read, and that every hint works as printed."""

import json
import re
import shlex
import time
import tracemalloc

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from harness import InputError
from harness.cli.options import parse_grid
from harness.formats.rotations import reader, table
from harness.formats.rotations.errors import OptionSyntax, RotationOptionError
from harness.formats.rotations.reader import array_to_rotations, read_rotations

YPR = np.array([[120.0 + 5 * i, 20, 10] for i in range(6)])
ROTATIONS = Rotation.from_euler("ZYX", YPR, degrees=True)
MATRICES = ROTATIONS.as_matrix()
XYZW = ROTATIONS.as_quat()
WXYZ = ROTATIONS.as_quat(scalar_first=True)
OPK = ROTATIONS.as_euler("XYZ", degrees=True)
ROTVEC = ROTATIONS.as_rotvec(degrees=True)
POSES = np.tile(np.eye(4), (6, 1, 1))
POSES[:, :3, :3], POSES[:, :3, 3] = MATRICES, [0.4, 0.1, 0.3]
TIMES = np.arange(6.0)[:, None] + 7
POSITIONS = np.tile([5.5, 1.5, 2.5], (6, 1))
SMALL_POSITIONS = POSITIONS / 100
RESET = np.tile([1.0, 0, 0, 0, 1], (6, 1))


def format_rows(header, *arrays, separator=",", prefix=""):
    """Return `header` and the rows of `arrays`. `prefix` is formatted with the row index."""
    rows = np.hstack([array.reshape(6, -1) for array in arrays])
    lines = [
        prefix.format(index) + separator.join(f"{value:.8f}" for value in row)
        for index, row in enumerate(rows)
    ]
    return "\n".join([header, *lines] if header else lines) + "\n"


def join_names(template, count, separator=","):
    return separator.join(template.format(index) for index in range(count))


XSENS_NAMES = "\t".join(f"Mat[{row}][{column}]" for column in "123" for row in "123")
XSENS = format_rows(f"// A sensor\nCounter\t{XSENS_NAMES}", TIMES, MATRICES.mT, separator="\t")
PX4 = format_rows(
    f"timestamp,{join_names('q[{}]', 4)},{join_names('delta_q_reset[{}]', 4)},reset_counter",
    TIMES,
    WXYZ,
    RESET,
)
MOTIVE = format_rows(
    "Format Version,1.21,Frame Rate,120,Frames,6,Exported Frames,6\n\n,"
    + "Tool," * 6
    + "Tool\n,Rotation,Rotation,Rotation,Rotation,Position,Position,Position\nFrame,X,Y,Z,W,X,Y,Z",
    TIMES,
    XYZW,
    SMALL_POSITIONS,
)
APDM = format_rows(
    "Test Name:,Example,,,,,,\nSample Rate:,100,Hz,,,,,\n"
    "Time,Acc/X,Acc/Y,Acc/Z,Ori/Scalar,Ori/X,Ori/Y,Ori/Z\ns,m/s^2,m/s^2,m/s^2,,,,",
    TIMES,
    POSITIONS,
    WXYZ,
)
QUATERNIONS = format_rows("time,qw,qx,qy,qz", TIMES, WXYZ)
NAMED_OPK = format_rows("name,omega,phi,kappa", OPK, prefix="a{},")
RPY = format_rows("roll_angle,pitch_angle,yaw_angle", YPR[:, ::-1])
XIO = format_rows(
    "Packet,Roll | Phi | X (degrees),Pitch | Theta | Y (degrees),Yaw | Psi | Z (degrees)",
    TIMES,
    YPR[:, ::-1],
)
VICON = format_rows("Segments\n100\nFrame,RX,RY,RZ\n,deg,deg,deg", TIMES, ROTVEC)
COLMAP = format_rows(
    "# IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME",
    WXYZ,
    POSITIONS,
    separator=" ",
    prefix="{} ",
).replace("2.50000000\n", "2.5 1 a.jpg\n\n")

READABLE_FILES = {
    "indexed matrix": (XSENS, ""),
    "indices with commas": (
        format_rows(
            ";".join(f"R({i},{j})" for j in "123" for i in "123"), MATRICES.mT, separator=";"
        ),
        "--columns " + shlex.quote(",".join(f"R({i},{j})" for i in "123" for j in "123")),
    ),
    "0-based pose": (format_rows(",".join(f"m{i}{j}" for i in "0123" for j in "0123"), POSES), ""),
    "headerless column-major pose": (format_rows("", POSES.mT), ""),
    "covariance": (
        format_rows(
            f"%time,q.x,q.y,q.z,q.w,{join_names('covariance{}', 36)}",
            TIMES,
            XYZW,
            np.zeros((6, 36)),
        ),
        "",
    ),
    "names in brackets": (PX4, "--convention wxyz --columns 'q[0],q[1],q[2],q[3]'"),
    "titles with numbers": (APDM, "--convention wxyz --columns 5,6,7,8"),
    "duplicate names": (MOTIVE, "--convention xyzw"),
    "component in the middle": (format_rows("QuatX_1,QuatY_1,QuatZ_1,QuatW_1", XYZW), ""),
    "angle names": (RPY, "--convention ZYX:deg"),
    "angle names and rates": (
        format_rows("rollspeed,pitchspeed,yawspeed,roll,pitch,yaw", POSITIONS, YPR[:, ::-1]),
        "--convention ZYX:deg",
    ),
    "angle names with axes": (XIO, "--convention ZYX:deg"),
    "unit row": (VICON, "--convention rotvec:deg"),
    "milliradians": (
        format_rows("rvec_x [mrad],rvec_y [mrad],rvec_z [mrad]", 1000 * np.radians(ROTVEC)),
        "",
    ),
    "single quotes": (
        format_rows("'file' 'omega' 'phi' 'kappa'", OPK, separator=" ", prefix="'my photo {}' "),
        "",
    ),
    "image_id is not COLMAP": (format_rows("image_id,qw,qx,qy,qz", TIMES, WXYZ), ""),
    "spreadsheet error": (QUATERNIONS.replace("\n9.00000000", "\n#N/A"), ""),
    "names with a comment prefix": (NAMED_OPK.replace("\na", "\n#"), ""),
    "class named like a summary": (re.sub(r"a[45],", "max,", NAMED_OPK), ""),
    "header that does not fit": (
        format_rows("omega phi kappa", TIMES, OPK, separator=" "),
        "--convention opk:deg --columns 2,3,4",
    ),
    "long gap at the start": (
        QUATERNIONS.replace("qz\n", "qz\n" + "1,,,,\n" * 500),
        "--skip-invalid",
    ),
    "title like a row": ("Origin,1,2,3\n" + NAMED_OPK, ""),
    "rates": (
        format_rows("yaw (deg/s),pitch (deg/s),roll (deg/s),yaw,pitch,roll", POSITIONS, YPR),
        "--convention ZYX:deg",
    ),
    "code fence": (f"```csv\n{QUATERNIONS}```\n", ""),
}

AMBIGUOUS_FILES = {
    "Android": (
        format_rows(",".join(f"rotation_vector.{axis}" for axis in "xyz"), XYZW[:, :3]),
        "",
        "may be x, y, z of a quaternion",
    ),
    "no scalar": (format_rows("file,qx,qy,qz", TIMES, XYZW[:, :3]), "", "column qw is missing"),
    "numbered quaternion": (PX4, "", "component order"),
    "numbered pose": (format_rows(join_names("T{}", 16), POSES.mT), "", "the convention"),
    "named orthogonal columns": (format_rows(",".join("abcdefghi"), MATRICES), "", "convention"),
    "unknown names": (format_rows("a,b,c,d", WXYZ), "--convention wxyz", "do not state"),
    "unknown angle names": (format_rows("t,A B,C,it's", YPR, prefix="a,"), "", "the axes"),
    "headerless quaternions": (format_rows("", XYZW), "", "component order"),
    "headerless angles": (format_rows("", np.radians(YPR)), "", "the axes"),
    "headerless trajectory": (format_rows("", TIMES, POSITIONS, XYZW), "", "--convention tum"),
    "counter": (XIO, "", "the axes"),
    "no unit": (RPY, "--convention ZYX", "the unit"),
    "other axes": (RPY, "--convention xyz:deg --columns 3,2,1", "contradict"),
    "degrees as radians": (XIO, "--convention ZYX:rad", "in degrees, not radians"),
    "degrees with columns": (XIO, "--convention ZYX:rad --columns 4,3,2", "in degrees"),
    "rotvec in degrees": (VICON, "--convention rotvec", "in degrees, not radians"),
    "degree signs": (re.sub(r"\d+\.\d+", r"\g<0>°", RPY), "--convention ZYX:rad", "in degrees"),
    "large rotvec": (format_rows("rotvec_x,rotvec_y,rotvec_z", ROTVEC), "", "the unit"),
    "grad": (format_rows("Omega [grad],Phi [grad],Kappa [grad]", OPK / 0.9), "", "unit grad"),
    "unit in a title": (format_rows("# In gon\nomega,phi,kappa", OPK / 0.9), "", "the unit"),
    "small angles": (
        format_rows("imageName,omega,phi,kappa", np.radians(OPK), prefix="a{},"),
        "",
        "the unit",
    ),
    "order": (QUATERNIONS, "--convention xyzw", "the order wxyz"),
    "order with columns": (QUATERNIONS, "--convention xyzw --columns 2,3,4,5", "contradict"),
    "column count": (QUATERNIONS, "--convention matrix --columns 2,3,4,5", "needs 9 columns"),
    "other representation": (QUATERNIONS, "--convention ZYX:deg", "do not match"),
    "transposed": (XSENS, "--convention matrix --columns 2,3,4,5,6,7,8,9,10", "contradict"),
    "format": (
        format_rows("# t tx ty tz qw qx qy qz", TIMES, POSITIONS, WXYZ, separator=" "),
        "--convention tum",
        "contradict",
    ),
    "COLMAP": (COLMAP, "--convention xyzw", "the order wxyz"),
    "two bodies": (format_rows("X,Y,Z,W,X,Y,Z,W", XYZW[::-1], XYZW), "", "several sets"),
    "zeros": (QUATERNIONS + "13,0,0,0,0\n", "", "row 8: the quaternion is zero"),
    "subtotal": (NAMED_OPK.replace("a3", "Subtotal,1,2,3\na3"), "", "'Subtotal' labels a summary"),
    "unknown summary": (QUATERNIONS + "Keskiarvo,1,0,0,0\n", "", "got 'Keskiarvo'"),
    "missing cell": (
        format_rows("omega,phi,kappa,time", OPK, TIMES) + "1,2,13\n",
        "",
        "row 8: expected 4 cells, got 3",
    ),
    "indices out of order": (format_rows("q1,q2,q3,q0", XYZW), "--convention xyzw", "indices"),
    "surplus cell": (QUATERNIONS + "13,1,0,0,0,0\n", "", "row 8: expected 5 cells, got 6"),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="file.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


def is_expected_summary(summary):
    actual = [summary["first"], summary["last"]]
    return summary["count"] == 6 and np.allclose(actual, MATRICES[[0, -1]], atol=1e-6)


def list_printed_hints(message):
    """Return the text of each alternative in an error message, without its explanation."""
    alternatives = re.sub(r" \([^()]*\)(?= or |$)", "", message.strip().rpartition("; pass ")[2])
    return alternatives.split(" or ")


@pytest.mark.parametrize("name", READABLE_FILES)
def test_inspect_reads_what_the_header_states(run_cli, write_file, name):
    content, options = READABLE_FILES[name]
    result = run_cli("inspect", write_file(content), "--json", *shlex.split(options))
    assert result.status == 0, result.err
    assert is_expected_summary(json.loads(result.out))


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_every_hint_works_as_printed_and_one_is_right(run_cli, write_file, name):
    content, options, expected_reason = AMBIGUOUS_FILES[name]
    arguments = ["inspect", write_file(content), "--json", *shlex.split(options)]
    error = run_cli(*arguments)
    assert error.status == 2 and expected_reason in error.err
    results = [run_cli(*arguments, *shlex.split(hint)) for hint in list_printed_hints(error.err)]
    assert [result.err for result in results] == [""] * len(results)
    assert any(is_expected_summary(json.loads(result.out)) for result in results)


def test_hints_work_as_python_arguments_and_as_settings(write_file):
    path = write_file(format_rows("it's,b[0],ç,d", WXYZ))
    with pytest.raises(RotationOptionError) as raised:
        read_rotations(path, "wxyz")
    (hint,) = list_printed_hints(raised.value.format_message(OptionSyntax.PYTHON))
    actual = read_rotations(path, "wxyz", **eval(f"dict({hint})"))
    np.testing.assert_allclose(actual.matrices, MATRICES, atol=1e-6)
    (hint,) = list_printed_hints(raised.value.format_message(OptionSyntax.SETTINGS))
    assert parse_grid(shlex.split(hint)[1::2]) == {"data.columns": [["it's", "b[0]", "ç", "d"]]}


def test_hints_for_npz_files_work_as_printed(run_cli, tmp_path):
    np.savez(path := tmp_path / "a.npz", t=np.zeros((6, 5)), q=np.hstack([XYZW, POSITIONS, WXYZ]))
    hints = list_printed_hints(run_cli("inspect", path).err)
    assert len(hints) == 4
    assert all(run_cli("inspect", path, *shlex.split(hint)).status == 0 for hint in hints)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            format_rows("rotvec_x (°),rotvec_y (°),rotvec_z (°)", ROTVEC).encode("cp1252"),
            "",
            "UTF-8",
        ),
        (QUATERNIONS.encode("utf-16"), "", "not UTF-8"),
        (
            VICON + format_rows("\nTrajectories\n100\nFrame,X,Y,Z", TIMES, POSITIONS) * 2,
            "--convention rotvec:deg --skip-invalid",
            "line 14 is the header of a second table",
        ),
        (
            "# qw qx qy qz\n1 0 0 0\n# qx qy qz qw\n0 0 0 1\n",
            "",
            "line 3 is the header of a second",
        ),
        ("Quat W Quat X Quat Y Quat Z\n1 0 0 0\n", "--convention xyzw", "has 8 names"),
        ("rx,ry,rz\nmm,mm,mm\n1,2,3\n", "--convention rotvec", "they are in mm"),
        ("# FRAME_ID, RIG_FROM_WORLD[QW, QX, QY, QZ]\n1 1 0 0 0\n", "", "images.txt"),
        (
            VICON + format_rows("Frame,X,Y,Z,X,Y,Z", TIMES, POSITIONS, POSITIONS),
            "--convention rotvec:deg",
            "line 11 is the header of a second table",
        ),
        (format_rows("time,roll,pitch", YPR), "--convention ZYX:deg", "column yaw is missing"),
        (format_rows("omega (deg),phi (rad),kappa (deg)", OPK), "", "must have one unit"),
        (QUATERNIONS, "--convention wxyz --columns 2,2,3,4", "distinct columns"),
        (QUATERNIONS, "--convention wxyz --columns 3,4,5,6", "from 1 to 5, got '6'"),
        ("qw,qx,qy,qz\n0,0,0,0\n", "--skip-invalid", "1 of 1 rows invalid"),
        (QUATERNIONS.replace("\n9.", '\n"9.'), "", "row 4: a quotation mark is not closed"),
    ],
)
def test_inspect_names_the_cause(run_cli, write_file, content, options, message):
    result = run_cli("inspect", write_file(content), *shlex.split(options))
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1


def test_inspect_lists_every_skipped_line(run_cli, write_file):
    content = "A title\n" + NAMED_OPK.replace(
        "a3", "# A comment\n\nlost,,,\nname,omega,phi,kappa\na3"
    )
    path = write_file(content + "Mean,1,2,3\nStd,1,1,1\n")
    summary = json.loads(run_cli("inspect", path, "--skip-invalid", "--json").out)
    assert is_expected_summary(summary)
    assert summary["skipped"] == {
        "title": [1],
        "header": [2, 9],
        "comment": [6],
        "empty": [7],
        "invalid": [8],
        "summary": [13, 14],
    }
    assert "Skipped 2 lines (summary): 13-14" in run_cli("inspect", path, "--skip-invalid").out


def test_skipping_rows_keeps_labels_aligned(write_file, tmp_path):
    path = write_file("id,qw,qx,qy,qz,,note\na,0,0,0,0,1,x\nb,1,0,0,0,02,y\n")
    actual = read_rotations(path, skip_invalid=True, read_other_columns=True)
    assert actual.labels == {"id": ["b"]}
    assert actual.other_columns == {"id": ["b"], "column 6": ["02"], "note": ["y"]}
    np.savez(tmp_path / "a.npz", rotations=[np.zeros((3, 3)), np.eye(3)], ids=["a", "b"])
    assert read_rotations(tmp_path / "a.npz", skip_invalid=True).labels == {"id": ["b"]}
    with pytest.raises(InputError, match=r"invalid\)$"):  # This caller has no option to suggest.
        read_rotations(path)


def test_suffix_tum_does_not_override_the_header(write_file):
    for header, quaternions in ("# t x y z qw qx qy qz", WXYZ), ("", XYZW):
        content = format_rows(header, TIMES, POSITIONS, quaternions, separator=" ")
        actual = read_rotations(write_file(content, "a.tum"))
        np.testing.assert_allclose(actual.matrices, MATRICES, atol=1e-6)
        assert actual.is_trajectory


def test_orthogonal_looking_quaternions_are_not_a_matrix(write_file):
    level = Rotation.from_euler("x", TIMES / 3, degrees=True).as_quat(scalar_first=True)
    for header in PX4.partition("\n")[0], ",".join("abcdefghij"), "":
        with pytest.raises(RotationOptionError):
            read_rotations(write_file(format_rows(header, TIMES, level, RESET)))


def test_poses_are_oriented_by_their_translation(write_file):
    frames = [{"file_path": "a.png", "transform_matrix": pose.tolist()} for pose in POSES]
    nerf = read_rotations(write_file(json.dumps({"frames": frames}), "transforms.json"))
    for actual in nerf, array_to_rotations(POSES), array_to_rotations(POSES.mT):
        np.testing.assert_allclose(actual.matrices, MATRICES, atol=1e-12)


def test_inspect_reads_a_colmap_directory_and_states_its_frames(run_cli, tmp_path):
    (directory := tmp_path / "sparse" / "0").mkdir(parents=True)
    for name in "rigs", "frames", "cameras", "points3D":
        (directory / f"{name}.txt").write_text("1 1 0.5 0.5 0.5 0.5 0 0 0 1 CAMERA 1 1\n")
    (directory / "images.txt").write_text(COLMAP)
    summary = json.loads(run_cli("inspect", tmp_path, "--json").out)
    assert is_expected_summary(summary)
    assert "world to camera, whose axes are x right, y down and z forward" in summary["reading"]


def test_wide_rows_and_long_cells_take_linear_time_and_memory(write_file):
    rows = "1,0,0,0\n" * 5000
    contents = [f"{rows}1,0,0,0{',' * 16_000}\n{rows}", f"1,0,0,0,{'1' * 5000}x\n" * 50]
    start_time = time.process_time()
    tracemalloc.start()
    for header, content in zip(["qw,qx,qy,qz", "qw,qx,qy,qz,note"], contents, strict=True):
        actual = read_rotations(write_file(f"{header}\n{content}"))
        assert len(actual.matrices) == content.count("\n")
    peak_byte_count = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_byte_count < 20e6 and time.process_time() - start_time < 5


def test_limits_apply_before_decoding(write_file, monkeypatch):
    path = write_file(b"\xff\n" * 11)
    monkeypatch.setattr(reader, "MAX_LINE_COUNT", 10)
    with pytest.raises(InputError, match="has 11 lines; the limit"):
        read_rotations(path)
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="has 22 bytes; the limit"):
        read_rotations(path)
    with pytest.raises(InputError, match="expected 1 to 10,000,000 rows"):
        array_to_rotations(np.broadcast_to(WXYZ[0], (table.MAX_ROW_COUNT + 1, 4)), "wxyz")


@pytest.mark.parametrize(
    ("name", "convention", "row_count", "first_quaternion"),
    [
        ("xsens-quaternion.txt", None, 953, [0.567189, 0.769786, 0.003829, 0.292765]),
        ("ngimu-quaternion.csv", None, 499, [0.9836045, -0.0039427, 0.0117767, -0.1702809]),
        ("px4-attitude.csv", "wxyz", 1298, [0.9926282, 0.009468, 0.000187, 0.1208285]),
        ("px4-attitude-level.csv", "wxyz", 622, [0.9999902, 0.0006632, 0.0043808, -0.0004539]),
        ("optitrack-motive.csv", None, 250, [-1, 0.000035, 0.000016, -0.00003]),
        ("bagpy-odometry.csv", None, 560, [0.9999707, -0.0029298, 0.0062554, -0.0033087]),
    ],
)
def test_real_quaternion_logs(find_test_data, name, convention, row_count, first_quaternion):
    matrices = read_rotations(find_test_data("field-files") / name, convention).matrices
    expected = Rotation.from_quat(first_quaternion, scalar_first=True).as_matrix()
    assert len(matrices) == row_count
    np.testing.assert_allclose(matrices[0], expected, atol=1e-6)


def test_real_matrix_and_euler_logs(find_test_data):
    path = find_test_data("field-files") / "xsens-matrix-with-acceleration.txt"
    accelerations = np.loadtxt(path, skiprows=13, usecols=(1, 2, 3))
    gravity = np.matvec(read_rotations(path).matrices, accelerations)
    np.testing.assert_allclose(gravity, [[0, 0, 9.8]] * 5, atol=0.3)
    path = path.with_name("xio-euler.csv")
    angles = np.loadtxt(path, skiprows=1, delimiter=",", usecols=(3, 2, 1))
    expected = Rotation.from_euler("ZYX", angles, degrees=True).as_matrix()
    np.testing.assert_allclose(read_rotations(path, "ZYX:deg").matrices, expected, atol=1e-12)
