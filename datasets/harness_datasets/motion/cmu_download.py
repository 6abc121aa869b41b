"""Downloading the benchmark's CMU trials."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
from harness.data.cache import lock_entry
from harness.data.download import Download, download_file
from harness.formats.bvh import read_bvh
from harness.skeleton.joints import MODEL_FPS
from harness.utils.console import track_progress
from harness.utils.filesystem import (
    create_directory,
    get_cache_directory,
    make_temporary_path,
    remove_path,
    write_text,
)
from harness_datasets.motion import cmu
from harness_datasets.motion.bvh_directory import TABLE_FILE
from harness_datasets.motion.splits import ClipMetadata

COMMIT = "09a07f54f3bbb58797325f009282d0b2048a2871"
BASE_URL = f"https://raw.githubusercontent.com/una-dinosauria/cmu-mocap/{COMMIT}/data"
"""A copy of Bruce Hahne's conversion to BVH, with files such as `007/07_01.bvh`."""

THREAD_COUNT = 4


class CmuDownload(Download):
    """Downloads the trials one by one, and verifies each against its motion checksum."""

    @property
    def path(self) -> Path:
        """The destination directory. `check_integrity` rejects it until it is complete."""
        return get_cache_directory() / "downloads" / self.name

    def find_defect(self) -> str | None:
        if invalid_trials := self._find_invalid_trials():
            return (
                f"{len(invalid_trials)} of {len(cmu.list_trials())} trials are missing or "
                f"modified, such as {invalid_trials[0].name}.bvh"
            )
        table_path = self.path / TABLE_FILE
        if not table_path.is_file() or table_path.read_bytes() != _format_table().encode():
            return f"{TABLE_FILE} is missing or modified"
        return None

    def fetch(self, mirror: str | None = None) -> Path:
        """Download the trials that are missing or modified, and write their table."""
        with lock_entry(self.path):
            if trials := self._find_invalid_trials():
                self._download_trials(mirror or self.url, trials)
            if self.find_defect():
                write_text(self.path / TABLE_FILE, _format_table())
        return self.path

    def _find_invalid_trials(self) -> list[ClipMetadata]:
        trials = {self.path / f"{trial.name}.bvh": trial for trial in cmu.list_trials()}
        return [trials[path] for path in cmu.find_invalid_trial_files(list(trials))]

    def _download_trials(self, base_url: str, trials: list[ClipMetadata]) -> None:
        staging_directory = make_temporary_path(self.path)
        create_directory(staging_directory)
        executor = ThreadPoolExecutor(THREAD_COUNT)
        try:
            futures = [
                executor.submit(self._download_trial, base_url, trial, staging_directory)
                for trial in trials
            ]
            for future in track_progress(futures, f"downloading {len(futures)} CMU trials"):
                future.result()
        finally:
            executor.shutdown(cancel_futures=True)
            remove_path(staging_directory)

    def _download_trial(self, base_url: str, trial: ClipMetadata, staging_directory: Path) -> None:
        name = f"{trial.name}.bvh"
        url = f"{base_url.rstrip('/')}/{int(trial.subject):03}/{name}"
        staged_path = staging_directory / name
        download_file(url, staged_path, show_progress=False)
        _subsample_file(staged_path, url)
        if not cmu.is_valid_trial_file(staged_path):
            raise harness.InputError(
                f"{url} is truncated or is a different motion: "
                f"it does not match the checksum of the trial {trial.name}"
            )
        create_directory(self.path)
        staged_path.replace(self.path / name)


def _format_table() -> str:
    rows = [
        f"{trial.name}.bvh,{trial.subject},{trial.action},{trial.split}\n"
        for trial in cmu.list_trials()
    ]
    return "file,subject,action,split\n" + "".join(rows)


def _subsample_file(path: Path, url: str) -> None:
    """Rewrite the BVH file at `path` at `MODEL_FPS`. `url` is its name in error messages.

    Frame 0 is a T-pose that the conversion added. It is kept, and subsampling starts at frame 1.
    """
    motion = read_bvh(path, display_name=url)
    lines = [line for line in path.read_text("latin-1").splitlines() if line.strip()]
    frame_count = len(motion.values)
    stride = max(1, round(motion.fps / MODEL_FPS))
    t_pose, *captured_frames = lines[-frame_count:]
    frames = [t_pose, *captured_frames[::stride]]
    hierarchy = lines[: -frame_count - 2]  # Without the "Frames" and "Frame Time" lines.
    header = [*hierarchy, f"Frames: {len(frames)}", f"Frame Time: {stride / motion.fps:.7f}"]
    write_text(path, "\n".join([*header, *frames, ""]))
