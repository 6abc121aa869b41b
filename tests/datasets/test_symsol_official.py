"""SYMSOL in the official layout, as a zip file and as a directory."""

import hashlib
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness.core.dataset import SPLITS
from harness.data.download import Download
from harness_datasets.rendering.renderer import render_images
from harness_datasets.symsol.dataset import Symsol
from harness_datasets.symsol.official import _read_labels
from harness_datasets.symsol.solids import SOLIDS

RUN_ARGUMENTS = ("run", "--suite", "symsol", "--budget", "smoke", "--data")


def create_zip(directory, include_directory_name=False):
    base_name = directory.parent / "archive"
    if include_directory_name:
        return Path(shutil.make_archive(base_name, "zip", directory.parent, directory.name))
    return Path(shutil.make_archive(base_name, "zip", directory))


def transform_labels(directory, transform, save=np.savez):
    path = directory / "train" / "rotations.npz"
    with np.load(path) as file:
        labels = dict(file)
    save(path, **transform(labels))


def transform_tet_labels(directory, transform):
    transform_labels(directory, lambda labels: labels | {"tet": transform(labels["tet"])})


def remove_cyl_labels(directory):
    transform_labels(directory, lambda labels: {k: v for k, v in labels.items() if k != "cyl"})


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize("size", [32, 224])
def test_zip_and_directory_yield_same_examples(symsol_directory, size):
    def iterate_paths():
        yield symsol_directory
        yield symsol_directory.parent
        yield create_zip(symsol_directory)
        yield create_zip(symsol_directory, include_directory_name=True)

    sources = set()
    for path in iterate_paths():
        dataset = Symsol(path, size=size, validation=2)
        sources.add(dataset.source())
        splits = [dataset.split(name) for name in SPLITS]
        assert [len(split.targets) for split in splits] == [20, 10, 5]
        assert torch.pdist(torch.cat([split.targets for split in splits]).flatten(1)).min() > 0
        for split in splits:
            indices = torch.randperm(len(split.targets))[:4]
            for index, image in zip(indices, split.images(indices), strict=True):
                solid = SOLIDS[dataset.groups[split.groups[index]]]
                full_size = render_images(solid, split.targets[index][None], 224)
                expected = torch.nn.functional.avg_pool2d(full_size.float(), 224 // size)
                assert (image - expected).abs().mean() < 0.2
        for shape, symmetries in dataset.symmetries().items():
            torch.testing.assert_close(symmetries, SOLIDS[shape].symmetries.float())
    (source,) = sources
    assert source.name.startswith("files-"), "a tiny archive is not the official data"


def test_fingerprint_depends_on_content_but_not_on_label_encoding(symsol_directory):
    def get_fingerprint():
        return Symsol(symsol_directory, validation=2).source().fingerprint

    def convert_to_float32(labels):
        return {shape: array.astype("f4") for shape, array in labels.items()}

    original = get_fingerprint()
    transform_labels(symsol_directory, convert_to_float32, np.savez_compressed)
    assert get_fingerprint() == original
    Image.new("L", (224, 224)).save(symsol_directory / "test/images/tet_00000.png")
    assert get_fingerprint() != original


def test_source_is_official_only_for_zip_with_official_checksum(symsol_directory, monkeypatch):
    path = create_zip(symsol_directory)
    download = Download("", hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setattr("harness_datasets.symsol.official.DOWNLOAD", download)
    assert Symsol(path, validation=2).source().name == "official"
    assert Symsol(symsol_directory, validation=2).source().name.startswith("files-")


def test_read_labels_bounds_peak_memory(tmp_path):
    np.save(tmp_path / "cube.npy", SOLIDS["cube"].symmetries.numpy()[None].repeat(20_000, 0))
    tracemalloc.start()
    with (tmp_path / "cube.npy").open("rb") as file:
        rotations, _ = _read_labels(file, "cube")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(rotations) == 20_000
    assert peak_bytes < (tmp_path / "cube.npy").stat().st_size / 5


CORRUPTIONS_BY_MESSAGE = {
    "cube_00003.png is missing": lambda root: (root / "train/images/cube_00003.png").unlink(),
    "tet_00000.png is corrupt": lambda root: truncate_file(root / "test/images/tet_00000.png"),
    "test/rotations.npz is missing": lambda root: (root / "test/rotations.npz").unlink(),
    "train/rotations.npz is missing": lambda root: shutil.rmtree(root / "train"),
    "test/rotations.npz is corrupt": lambda root: truncate_file(root / "test/rotations.npz"),
    "cyl.npy": remove_cyl_labels,
    "not rotations": lambda root: transform_tet_labels(root, lambda a: -a),
    "tet contains": lambda root: transform_tet_labels(root, lambda a: np.nan * a),
    "not R S": lambda root: transform_tet_labels(root, lambda a: a.swapaxes(2, 3).copy()),
    "got object": lambda root: transform_tet_labels(root, lambda a: a.astype(object)),
    "(N, K, 3, 3)": lambda root: transform_tet_labels(root, lambda a: a[:, 0]),
}


@pytest.mark.parametrize("use_zip", [False, True], ids=["directory", "zip"])
@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_invalid_file_is_reported_before_any_job(
    run_cli, symsol_directory, tmp_path, message, use_zip
):
    CORRUPTIONS_BY_MESSAGE[message](symsol_directory)
    path = create_zip(symsol_directory) if use_zip else symsol_directory
    result = run_cli(*RUN_ARGUMENTS, path)
    (line,) = [line for line in result.err.splitlines() if not line.startswith("checking")]
    assert result.status == 2
    assert message in line and str(path) in line
    assert not (tmp_path / "results").exists()


def test_missing_or_truncated_zip_is_reported(run_cli, symsol_directory):
    truncated_path = create_zip(symsol_directory)
    truncate_file(truncated_path)
    for path, message in [(truncated_path, "is corrupt"), ("missing.zip", "no such file")]:
        result = run_cli(*RUN_ARGUMENTS, path)
        assert (result.status, result.err.count("\n")) == (2, 1)
        assert str(path) in result.err and message in result.err


def test_training_image_is_excluded_only_if_bytes_and_label_match_test_image(symsol_directory):
    for index in 0, 1:
        shutil.copy(
            symsol_directory / "test/images/tet_00000.png",
            symsol_directory / f"train/images/tet_{index:05d}.png",
        )
    test_labels = np.load(symsol_directory / "test/rotations.npz")["tet"]
    transform_tet_labels(symsol_directory, lambda labels: np.r_[test_labels, labels[1:]])
    dataset = Symsol(symsol_directory, size=16, validation=1)
    split = dataset.split("train")
    expected = np.load(symsol_directory / "train/rotations.npz")["tet"][1:5, 0]
    is_tet = split.groups == dataset.groups.index("tet")
    np.testing.assert_allclose(split.targets[is_tet], expected, atol=1e-6)
