"""The rotation readers, against SciPy and against real files with known contents."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import polar
from scipy.spatial.transform import Rotation

from harness import InputError
from harness.formats.rotations.errors import OptionSyntax, RotationOptionError
from harness.formats.rotations.reader import array_to_rotations, read_rotations

ROTATIONS = Rotation.random(12, rng=0)
MATRICES = ROTATIONS.as_matrix()
FLAT_MATRICES = MATRICES.reshape(-1, 9)
XYZW = ROTATIONS.as_quat()
WXYZ = ROTATIONS.as_quat(scalar_first=True)
OPK = ROTATIONS.as_euler("XYZ", degrees=True)
YPR = ROTATIONS.as_euler("ZYX", degrees=True)
FILLER = np.arange(48.0).reshape(12, 4) + 0.5
"""Values for the columns that are not rotations, such as timestamps and translations."""
POSES = np.concatenate([MATRICES, FILLER[:, :3, None]], 2)


def format_table(header, *arrays, separator=","):
    lines = [separator.join(f"{value:.9f}" for value in row) for row in np.hstack(arrays)]
    if header:
        lines.insert(0, header.replace(",", separator))
    return "\n".join(lines) + "\n"


@pytest.fixture
def read_text(tmp_path):
    """A function that writes `content` to a file and reads the rotations from it."""

    def read_content(content, convention=None, columns="", file_name="file.csv"):
        path = tmp_path / file_name
        path.write_bytes(content.encode())
        return read_rotations(path, convention, columns.split(",") if columns else [])

    return read_content


TABLES = {
    "named quaternions": (format_table("t,qx,qy,qz,qw", FILLER[:, :1], XYZW), None),
    "ros": (
        format_table(
            "x,y,z,orientation.w,orientation.x,orientation.y,orientation.z", FILLER[:, :3], WXYZ
        ),
        None,
    ),
    "named matrix": (
        format_table("r11,r21,r31,r12,r22,r32,r13,r23,r33", MATRICES.mT.reshape(-1, 9)),
        None,
    ),
    "opk": (format_table("X,Omega,Phi,Kappa", FILLER[:, :1], OPK), None),
    "opk in gon": (format_table("omega [gon],phi [gon],kappa [gon]", OPK / 0.9), None),
    "rotation vectors": (format_table("rotvec_x,rotvec_y,rotvec_z", ROTATIONS.as_rotvec()), None),
    "roll, pitch and yaw": (format_table("roll,pitch,yaw", YPR[:, ::-1]), "ZYX:deg"),
    "angles by axis": (format_table("rx,ry,rz", YPR[:, ::-1]), "ZYX:deg"),
    "headerless matrix": (format_table("", FLAT_MATRICES), None),
    "kitti": (format_table("", POSES.reshape(-1, 12)), None),
    "headerless quaternions": (format_table("", WXYZ), "wxyz"),
    "headerless tum": (format_table("", FILLER, XYZW), "tum"),
    "headerless poses": (format_table("", FILLER[:, :3], XYZW), "xyzw"),
    "headerless angles": (format_table("", ROTATIONS.as_euler("zxz")), "zxz:rad"),
}
FORMATTING_VARIANTS = {
    "clean": lambda text: text,
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "  "),
    "spaces and decimal commas": lambda text: text.replace(",", " ").replace(".", ","),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "uppercase": str.upper,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "title": lambda text: f"Survey of 3 May 2024, site 7\n\n{text}",
    "extra column": lambda text: text.replace("\n", ",note\n"),
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "total": lambda text: text + "Total" + ",9" * text.partition("\n")[0].count(",") + "\n",
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "commented header": lambda text: text if text[0] in "-0123456789" else f"# a comment\n# {text}",
}


@pytest.mark.parametrize("variant", FORMATTING_VARIANTS)
def test_read_rotations_is_invariant_to_formatting(read_text, variant):
    for name, (content, convention) in TABLES.items():
        actual = read_text(FORMATTING_VARIANTS[variant](content), convention).matrices
        np.testing.assert_allclose(actual, MATRICES, atol=1e-8, err_msg=name)


def test_read_rotations_handles_spaced_names_unit_rows_and_pandas_headers(read_text):
    rows = format_table("", OPK, separator=" ").splitlines()
    actual = read_text(
        "imageName Omega Phi Kappa\n" + "\n".join(f"my photo {i} {r}" for i, r in enumerate(rows))
    )
    assert actual.labels["file"][7] == "my photo 7"
    with_units = read_text(format_table("omega,phi,kappa\nrad,rad,rad", np.radians(OPK)))
    default_header = read_text(pd.DataFrame(OPK).to_csv(index=False), "opk:deg")
    for rotations in actual, with_units, default_header:
        np.testing.assert_allclose(rotations.matrices, MATRICES, atol=1e-8)
    assert read_text("id,qw,qx,qy,qz\n007,1,0,0,0").labels == {"id": ["007"]}


@pytest.mark.parametrize(
    ("content", "convention", "message"),
    [
        (format_table("", WXYZ), None, "--convention wxyz (scalar first) or --convention xyzw"),
        (format_table("", FILLER, XYZW, separator=" "), None, "--convention tum"),
        (
            format_table("q0,q1,q2,q3", WXYZ),
            None,
            "do not determine the quaternion's component order",
        ),
        (format_table("", OPK), None, "do not determine the axes and the unit; pass --convention"),
        (format_table("yaw,pitch,roll", YPR), None, "pass --convention"),
        (
            format_table("yaw,pitch,roll", YPR),
            "ZYX",
            "do not determine the unit; pass --convention ZYX:deg",
        ),
        (format_table("yaw,pitch,roll", YPR), "YXZ:deg", "--columns yaw,pitch,roll (yaw about y)"),
        (format_table("omega,phi,kappa", np.radians(OPK)), None, "--convention XYZ:rad"),
        (format_table("qx,qy,qz,qw", XYZW), "wxyz", "the header has the order xyzw"),
        (
            format_table("aw,ax,ay,az,bw,bx,by,bz", WXYZ, WXYZ),
            None,
            "--columns aw,ax,ay,az or --columns bw",
        ),
        (format_table("", FILLER, OPK), "XYZ:deg", "no rotation was identified in the 7 columns"),
        (format_table("omega,phi,kappa", OPK).replace(".", ","), None, "with decimal commas"),
        (
            format_table("", OPK, separator=" ") + "1 2\n",
            "opk:deg",
            "row 13: expected 3 cells, got 2",
        ),
        ("title\nqw,qx,qy,qz\n1,0,0,0\n\n0,0,0,0", None, "row 5: the quaternion is zero"),
        ("qw,qx,qy,qz\n1,0,0,0\n2,0,0,0", None, "row 3: the quaternion's norm"),
        ("qw,qx,qy,qz\n1,,,\n1,0,0,0", None, "row 2: column qx is empty"),
        ("qw,qx,qy,qz\n1,0,0,0\n1,NaN,0,0", None, "row 3: column qx is"),
        (
            format_table("", FLAT_MATRICES) + format_table("", -FLAT_MATRICES[:2]),
            None,
            "row 13: the matrix is a reflection",
        ),
        (
            " omega phi kappa\n" + format_table("", FILLER[:, :1], OPK, separator=" "),
            None,
            "has 3 names",
        ),
        (format_table("", FLAT_MATRICES * 1.1), None, "row 1: the matrix is scaled"),
        (format_table("a,b,c,d,e", FILLER, FILLER[:, :1]), None, "the supported formats"),
        ("", None, "the file is empty"),
        ("qw,qx,qy,qz\n", None, "no rows of numbers"),
        ("q\0w\0", None, "not UTF-8 text"),
    ],
)
def test_read_rotations_rejects_ambiguous_or_invalid_input(read_text, content, convention, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_text(content, convention)


@pytest.mark.parametrize(
    ("syntax", "suggestion"),
    [
        (OptionSyntax.CLI, "or --convention xyzw (scalar last)"),
        (OptionSyntax.PYTHON, "or convention='xyzw' (scalar last)"),
        (OptionSyntax.SETTINGS, "or --set data.convention=xyzw (scalar last)"),
    ],
)
def test_option_error_formats_options_without_changing_the_path(
    read_text, tmp_path, syntax, suggestion
):
    with pytest.raises(RotationOptionError) as raised:
        read_text(format_table("", WXYZ), file_name="--columns {0}.csv")
    message = raised.value.format_message(syntax)
    assert message.startswith(f"{tmp_path / '--columns {0}.csv'}: ")
    assert message.endswith(suggestion)
    assert pickle.loads(pickle.dumps(raised.value)).format_message(syntax) == message


def test_unrecognized_input_lists_the_supported_formats(read_text):
    for content in "a title\nand a sentence\n", format_table("", FILLER, FILLER):
        with pytest.raises(InputError, match="the supported formats"):
            read_text(content)
    with pytest.raises(RotationOptionError) as raised:
        array_to_rotations(np.hstack([FILLER, FILLER]))
    assert "pass columns= and convention=" in raised.value.format_message(OptionSyntax.PYTHON)


def test_columns_option_selects_and_orders_columns(read_text):
    content = format_table("aw,ax,ay,az,bw,bx,by,bz", WXYZ[::-1], WXYZ)
    np.testing.assert_allclose(
        read_text(content, None, "bx,by,bz,bw").matrices, MATRICES, atol=1e-8
    )
    np.testing.assert_allclose(read_text(content, "xyzw", "6,7,8,5").matrices, MATRICES, atol=1e-8)


def test_array_to_rotations_projects_drifted_matrices():
    drifted = MATRICES + np.random.default_rng(0).uniform(-0.01, 0.01, MATRICES.shape)
    actual = array_to_rotations(drifted)
    np.testing.assert_allclose(
        actual.matrices, [polar(matrix)[0] for matrix in drifted], atol=1e-12
    )
    assert 0.01 < actual.drift < 0.05


def test_readers_accept_arrays_and_reject_pickles(tmp_path):
    frame = pd.DataFrame(XYZW, columns=["qx", "qy", "qz", "qw"])
    for values in ROTATIONS, POSES, frame, MATRICES.tolist():
        np.testing.assert_allclose(array_to_rotations(values).matrices, MATRICES, atol=1e-12)
    np.savez(path := tmp_path / "both.npz", a=MATRICES, b=WXYZ, times=FILLER[:, 0])
    with pytest.raises(InputError, match="--columns a or --columns b --convention wxyz"):
        read_rotations(path)
    np.testing.assert_allclose(read_rotations(path, "wxyz", ["b"]).matrices, MATRICES, atol=1e-12)
    np.save(path := tmp_path / "pickle.npy", np.array([print], object))
    with pytest.raises(InputError, match="without object arrays"):
        read_rotations(path)


def test_read_rotations_parses_colmap_and_bop(read_text):
    lines = ["#   IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME"]
    for number, row in enumerate(format_table("", WXYZ, separator=" ").splitlines()):
        lines += [f"{number} {row} 0 0 0 1 my photo {number}", "0.5 0.5 -1 " * (number % 6)]
    colmap = read_text("\n".join(lines), file_name="images.txt")
    scene = {str(i): [{"cam_R_m2c": FLAT_MATRICES[i].tolist(), "obj_id": i % 2}] for i in range(12)}
    bop = read_text(json.dumps(scene, sort_keys=True), file_name="scene_gt.json")
    for actual in colmap, bop:
        np.testing.assert_allclose(actual.matrices, MATRICES, atol=1e-8)
    assert colmap.labels["file"][11] == "my photo 11" and bop.labels["object"] == ["0", "1"] * 6


def test_inspect_real_files_matches_reference_values(run_cli, find_test_data):
    directory = find_test_data("rotations")
    entries = re.findall(
        r"## (\S+)\n(.*?)(?=\n## |\Z)", (directory / "SOURCES.md").read_text(), re.S
    )
    assert len(entries) == 19
    for name, description in entries:
        result = run_cli("inspect", directory / name, "--json")
        if name.startswith(("ebsd", "relion")):
            assert result.status == 2 and "the supported formats are" in result.err
            continue
        actual = json.loads(result.out)
        assert f"**{actual['count']:,} rotations" in description
        for position in "First", "Last":
            expected = np.array(json.loads(re.search(f"{position}: `(.*?)`", description)[1]))
            np.testing.assert_allclose(actual[position.lower()], polar(expected)[0], atol=2e-6)
