"""Detection of a table's split and class columns, and of splits in file paths."""

import json
import re
import shlex
from pathlib import Path, PurePosixPath

import pytest

import harness
from harness.cli.options import parse_grid
from harness.plugins.loader import load_plugin
from harness_datasets.common.label_columns import CLASS, LabelColumns, select_label_columns
from harness_datasets.common.split_names import infer_splits_from_paths

SPLIT_CELLS = ["train", "Train", "val", "test_set"] * 8
CLASS_CELLS = ["mug", "bowl"] * 16
NUMBER_CELLS = ["0", "1"] * 16
UNIQUE_CELLS = [f"image{index}" for index in range(32)]


def select_columns(columns, **requested):
    return select_label_columns(columns, CLASS, LabelColumns(**requested))


@pytest.mark.parametrize(
    "name", ["subset", "Partition", "phase", "mode", "Teil", "label", "数据集"]
)
def test_column_of_split_names_is_split_under_any_name(name):
    assert select_columns({name: SPLIT_CELLS}) == (name, None)


@pytest.mark.parametrize("name", ["label", "Category", "classname", "obj_id", "objectClass", "cls"])
@pytest.mark.parametrize(
    "cells", [CLASS_CELLS, NUMBER_CELLS, ["train", "car"] * 16, ["test tube", "mug"] * 16]
)
def test_class_column_is_found_by_name(name, cells):
    assert select_columns({name: cells}) == (None, name)


@pytest.mark.parametrize(
    "columns",
    [
        {"label": UNIQUE_CELLS},
        {"phase": [str(index / 32) for index in range(32)]},
        {"camera_id": NUMBER_CELLS},
        {"occluded": ["True", "False"] * 16},
        {"notes": ["blurred"] + [""] * 31},
        {"split": [""] * 32},
    ],
)
def test_unrelated_column_is_ignored(columns):
    assert select_columns(columns) == (None, None)


def test_standard_names_prevail_and_equivalent_columns_agree():
    columns = {"subset": SPLIT_CELLS[::-1], "Split": SPLIT_CELLS, "label": SPLIT_CELLS}
    assert select_columns(columns | {"class": CLASS_CELLS}) == ("Split", "class")
    columns = {"class_id": NUMBER_CELLS, "class_name": CLASS_CELLS, "fold": NUMBER_CELLS}
    assert select_columns(columns | {"subset": SPLIT_CELLS}) == ("subset", "class_name")


@pytest.mark.parametrize(
    "columns",
    [
        {"fold": NUMBER_CELLS},
        {"isTest": ["True", "False"] * 16},
        {"holdout": ["x", ""] * 16},
        {"subset": ["A", "B"] * 16},
        {"use": ["fit", "held out"] * 16},
        {"Teil": ["Training", "Prüfung"] * 16},
        {"subset": SPLIT_CELLS, "phase": SPLIT_CELLS[::-1]},
        {"label": ["train", "eval"] * 16},
        {"type": NUMBER_CELLS},
        {"it's a, b": CLASS_CELLS},
        {"7": CLASS_CELLS},
        {"label": CLASS_CELLS, "category": ["a"] * 16 + ["b"] * 16},
    ],
)
def test_ambiguous_column_raises_and_every_hint_works(columns):
    with pytest.raises(harness.InputError) as error:
        select_columns(columns)
    hints = re.findall(r"--set (.*?)(?= or | to |$)", str(error.value))
    assert hints
    for hint in hints:
        ((key, (value,)),) = parse_grid(shlex.split(hint)).items()
        field = {"data.split_column": "split", "data.class_column": "group"}[key]
        selected = select_columns(columns, **{field: value})
        assert getattr(selected, field) == (None if value == "none" else value)


def test_unknown_requested_column_raises():
    with pytest.raises(harness.InputError, match=r"data\.split_column: .*did you mean 'subset'"):
        select_columns({"subset": SPLIT_CELLS}, split="subst")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train/1.png val2017/2.png Test/3.png", ["train", "validation", "test"]),
        ("test/train/1.png test/test/2.png", ["train", "test"]),
        ("car/train/1.png train/train/2.png train/test/3.png", ["train", "train", "test"]),
        ("mug_train_1.png mug_test_2.png", ["train", "test"]),
        ("train/1.png car/2.png", None),
        ("test/1.png test/2.png", None),
        ("walk.bvh walk_test.bvh", None),
    ],
)
def test_infer_splits_from_paths(paths, expected):
    assert infer_splits_from_paths(list(map(PurePosixPath, paths.split()))) == expected


def test_partly_named_splits_in_paths_raise():
    with pytest.raises(harness.InputError, match=r"test/2\.png names a split, but 1\.png does not"):
        infer_splits_from_paths([PurePosixPath("1.png"), PurePosixPath("test/2.png")])


@pytest.mark.parametrize("suite", ["modelnet", "pose"])
def test_unset_column_options_leave_published_data_options_unchanged(suite):
    """The options are hashed into the fingerprint, so a new key would unrank the records."""
    paths = sorted((Path(__file__).parents[2] / "results/leaderboard" / suite).glob("*.json"))
    job = json.loads(paths[0].read_bytes())["job"]
    plugin = load_plugin("dataset", job["dataset"])
    assert plugin.resolve_options(job["settings"]["data"]) == job["settings"]["data"]
    assert plugin.resolve_options({"split_column": "subset"})["split_column"] == "subset"
