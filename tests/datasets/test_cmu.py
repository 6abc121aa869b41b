"""The CMU benchmark: its download from a loopback server, and its identity."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from harness.formats import bvh
from harness.plugins.loader import get_dataset_source, load_plugin
from harness_datasets.motion import cmu
from harness_datasets.motion.bvh_directory import BvhDirectory
from harness_datasets.motion.checksums import compute_motion_checksum, matches_motion_checksum
from harness_datasets.motion.cmu_download import BASE_URL
from harness_datasets.motion.dataset import CmuMocap, Motion

KEPT_FRAMES = [0, 1, 5, 9, 13, 17, 21]


@pytest.fixture
def mirror(run_cli, tmp_path, monkeypatch, write_bvh):
    """A loopback server of a benchmark of four trials at 120 frames per second.

    `mirror.reference` is a directory of the same trials at 30 frames per second, rounded otherwise.
    """
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cmu, "TRIALS", {2: {"Walk": "1-2"}, 127: {"Run": "3", "Jump": "21"}})
    root = tmp_path / "mirror"
    reference = tmp_path / "reference"
    reference.mkdir()
    checksums = {}
    rows = ["Split;File;Action"]
    for trial in cmu.list_trials():
        name = f"{trial.name}.bvh"
        angles = write_bvh(root / f"{int(trial.subject):03}" / name, frames=22, fps=120)
        bvh.write_bvh(reference / name, angles[KEPT_FRAMES].rad2deg().numpy() + 1e-4, 30)
        checksums[trial.name] = compute_motion_checksum(bvh.read_bvh(reference / name))
        rows.append(f"{trial.split};{name};{trial.action}")
    (reference / "clips.csv").write_text("\n".join(rows))
    monkeypatch.setattr(cmu, "load_checksums", lambda: checksums)
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    yield SimpleNamespace(
        root=root,
        reference=reference,
        url=url,
        requested_paths=requested_paths,
        fetch=partial(run_cli, "fetch", "cmu-mocap", "--url", url),
        plan=partial(run_cli, "run", "--suite", "pose", "--budget", "paper", "--dry-run"),
    )
    server.shutdown()
    server.server_close()


def test_download_is_pinned_to_commit_and_every_trial_has_checksum():
    assert "/09a07f54f3bbb58797325f009282d0b2048a2871/" in BASE_URL
    assert list(cmu.load_checksums()) == [trial.name for trial in cmu.list_trials()]


def test_fetch_rejects_invalid_trial_and_resumes(mirror, write_bvh):
    path = mirror.root / "127/127_21.bvh"
    url = f"{mirror.url}/127/127_21.bvh"
    content = path.read_text()
    path.unlink()
    assert f"could not download {url}" in mirror.fetch().err
    path.write_text(content[:-40])
    assert f"{url}, line" in mirror.fetch().err
    write_bvh(path, "Sit", frames=22, fps=120)
    assert f"{url} is truncated or is a different motion" in mirror.fetch().err
    assert "python -m harness fetch cmu-mocap" in mirror.plan().err

    path.write_text(content)
    mirror.requested_paths.clear()
    directory = Path(mirror.fetch().out.strip())
    assert mirror.fetch().status == 0 and mirror.requested_paths == ["/127/127_21.bvh"]
    assert list(directory.parent.iterdir()) == [directory]
    subsampled = bvh.read_bvh(directory / "127_21.bvh")
    assert subsampled.fps == 30 and "Frames: 7\n" in (directory / "127_21.bvh").read_text()
    np.testing.assert_array_equal(subsampled.values, bvh.read_bvh(path).values[KEPT_FRAMES])
    assert BvhDirectory(directory).metadata == cmu.list_trials() and mirror.plan().status == 0


def remove_last_line(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize("damage", [Path.unlink, remove_last_line])
@pytest.mark.parametrize("name", ["02_02.bvh", "clips.csv"])
def test_damaged_download_is_rejected_until_fetch_repairs_it(mirror, name, damage):
    directory = Path(mirror.fetch().out.strip())
    expected = CmuMocap().source()
    damage(directory / name)
    result = mirror.plan()
    assert result.status == 2 and name in result.err and "fetch cmu-mocap" in result.err
    mirror.requested_paths.clear()
    assert mirror.fetch().status == 0 and CmuMocap().source() == expected
    assert mirror.requested_paths == (["/002/02_02.bvh"] if name == "02_02.bvh" else [])


def test_copies_of_benchmark_share_source_unless_motion_or_labels_differ(mirror, tmp_path):
    directory = Path(mirror.fetch().out.strip())
    assert (directory / "02_01.bvh").read_bytes() != (mirror.reference / "02_01.bvh").read_bytes()
    source = Motion(directory).source()
    assert source == Motion(mirror.reference).source() and source.name == "cmu-fb57901f"

    truncated = shutil.copytree(directory, tmp_path / "truncated")
    remove_last_line(truncated / "127_21.bvh")
    relabeled = shutil.copytree(directory, tmp_path / "relabeled")
    (relabeled / "clips.csv").write_text(
        (directory / "clips.csv").read_text().replace("Jump", "Run")
    )
    sources = [source, Motion(truncated).source(), Motion(relabeled).source()]
    assert len({source.fingerprint for source in sources}) == 3
    assert sources[1].name.startswith("files-") and "127_21.bvh" in sources[1].about


def test_checksum_detects_one_degree_in_one_value_and_tolerates_rounding(tmp_path, write_bvh):
    write_bvh(tmp_path / "a.bvh", frames=100)
    motion = bvh.read_bvh(tmp_path / "a.bvh")
    checksum = compute_motion_checksum(motion)
    generator = np.random.default_rng(0)
    for column in range(3, motion.values.shape[1]):
        values = motion.values + generator.uniform(-1e-4, 1e-4, motion.values.shape)
        assert matches_motion_checksum(motion.with_values(values), checksum)
        values[generator.integers(100), column] += 1
        assert not matches_motion_checksum(motion.with_values(values), checksum)


@pytest.mark.slow
def test_real_files_have_source_of_published_records(find_test_data):
    plugin = load_plugin("dataset", "motion")
    paths = list((Path(__file__).parents[2] / "results/leaderboard/pose").glob("*.json"))
    job = json.loads(paths[0].read_bytes())["job"]
    options = job["settings"]["data"]
    dataset = plugin.build(options, path=find_test_data("cmu-mocap"))
    source = get_dataset_source(plugin, dataset, options)
    assert source.name == job["source"]["name"]
    assert source.fingerprint == job["source"]["fingerprint"]
