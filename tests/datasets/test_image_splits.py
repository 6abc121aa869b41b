"""User-provided images: no held-out image is trained on."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

import harness
from harness.core.dataset import SPLITS
from harness_datasets.modelnet.dataset import ModelNet

IMAGE_COUNT = 100
SPLIT_CELLS = ["train"] * 80 + ["test"] * 20


@pytest.fixture
def table(tmp_path):
    """A table of images in `tmp_path`, in which every pixel of image N has the value N."""
    table = pd.DataFrame(Rotation.random(IMAGE_COUNT, rng=0).as_quat())
    table.columns = ["qx", "qy", "qz", "qw"]
    table["file"] = [f"{index}.png" for index in range(IMAGE_COUNT)]
    for index, name in enumerate(table["file"]):
        Image.new("L", (16, 16), index).save(tmp_path / name)
    return table


def create_dataset(directory, table, **options):
    table.to_csv(directory / "poses.csv", index=False)
    return ModelNet(directory / "poses.csv", size=16, **options)


def read_image_numbers(dataset):
    """Return the pixel value of each image, for each split."""
    splits = map(dataset.split, SPLITS)
    return [split.images(torch.arange(len(split.groups)))[:, 0, 0, 0].tolist() for split in splits]


@pytest.mark.parametrize("name", ["subset", "partition", "phase"])
def test_split_and_class_columns_have_same_effect_under_other_names(tmp_path, table, name):
    classes = ["mug", "bowl"] * 50
    dataset = create_dataset(tmp_path, table.assign(label=classes, **{name: SPLIT_CELLS}))
    train, validation, test = read_image_numbers(dataset)
    assert dataset.groups == ("bowl", "mug")
    assert (sorted(train + validation), sorted(test)) == (list(range(80)), list(range(80, 100)))
    standard_table = table.assign(split=SPLIT_CELLS, **{"class": classes})
    assert create_dataset(tmp_path, standard_table).source() == dataset.source()


def test_directory_names_set_splits(tmp_path, table):
    for split, name in zip(SPLIT_CELLS, table["file"], strict=True):
        (tmp_path / split).mkdir(exist_ok=True)
        (tmp_path / name).move_into(tmp_path / split)
    table["file"] = np.array(SPLIT_CELLS, object) + "\\" + table["file"]
    assert read_image_numbers(create_dataset(tmp_path, table))[2] == list(range(80, 100))


def test_copies_of_held_out_images_are_excluded(tmp_path, table, caplog):
    shutil.copy(tmp_path / "80.png", tmp_path / "0.png")
    Image.open(tmp_path / "81.png").convert("RGB").save(tmp_path / "79.png", "BMP")
    shutil.copy(tmp_path / "78.png", tmp_path / "1.png")
    train, validation, test = read_image_numbers(
        create_dataset(tmp_path, table.assign(split=SPLIT_CELLS))
    )
    assert (train + validation, test) == (list(range(2, 79)), list(range(80, 100)))
    assert "excluding 2 copies" in caplog.text


def test_automatic_split_excludes_copies_with_other_labels(tmp_path, table):
    for index in range(50):
        shutil.copy(tmp_path / f"{index}.png", tmp_path / f"{index + 50}.png")
    train, validation, test = map(set, read_image_numbers(create_dataset(tmp_path, table)))
    assert not train & test and not train & validation and not validation & test


def test_ambiguous_column_is_reported_and_option_resolves_it(tmp_path, table):
    table["fold"] = [0, 1] * 50
    with pytest.raises(harness.InputError, match=r"poses\.csv: .*data\.split_column=none"):
        create_dataset(tmp_path, table)
    assert len(create_dataset(tmp_path, table, split_column="none").split("test").targets) == 20


def test_colmap_directory_with_rigs_and_frames_is_read(tmp_path, table):
    lines = ["# IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME"]
    for row in table.itertuples():
        lines += [f"{row.Index + 1} {row.qw} {row.qx} {row.qy} {row.qz} 0 0 0 1 {row.file}", ""]
    (tmp_path / "images.txt").write_text("\n".join(lines))
    for name in "cameras", "points3D", "rigs", "frames":
        (tmp_path / f"{name}.txt").write_text("# Header\n")
    numbers = read_image_numbers(ModelNet(tmp_path, size=16))
    assert sorted(number for split in numbers for number in split) == list(range(IMAGE_COUNT))
