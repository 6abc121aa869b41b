"""Verifies that a job runs with the code, encoder weights and hardware that its run id covers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from harness.config.job import PROTOCOL, JobRequest
from harness.encoders.weight_files import hash_encoder_directory
from harness.plugins.loader import Plugin
from harness.runner.provenance import get_device_name
from harness.utils.errors import InputError
from harness.utils.hashing import compute_digest
from harness.utils.import_graph import SourceFiles, read_source
from harness.utils.source_hash import SourceChangeFinder, make_source_changed_error


def hash_job_code(method: Plugin, dataset: Plugin) -> str:
    """Return the value of `Job.code` for a method and a dataset."""
    return compute_digest(method.code_hash, dataset.code_hash)


@contextmanager
def verify_job_identity(request: JobRequest, method: Plugin, dataset: Plugin) -> Iterator[None]:
    """Raise `InputError` if `request.job` does not describe what this process would run.

    The plugins may import more modules within the block. Each is verified when it is imported.
    """
    job = request.job
    if hash_job_code(method, dataset) != job.code or job.protocol != PROTOCOL:
        raise make_source_changed_error(f"{method.name} or {dataset.name}")
    verify_encoder_weights(request)
    if job.hardware and job.hardware != (hardware := get_device_name(torch.device(request.device))):
        raise InputError(
            f"the job was planned for the hardware {job.hardware!r}, but got {hardware!r}; "
            "select one GPU with --device cuda:N"
        )
    sources = method.sources | dataset.sources
    finder = SourceChangeFinder(sources)
    scopes = [plugin.scope for plugin in (method, dataset) if plugin.scope]
    sys.meta_path.insert(0, finder)
    for scope in scopes:
        scope.verify_file = partial(_verify_imported_file, sources)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for scope in scopes:
            scope.verify_file = None


def _verify_imported_file(sources: SourceFiles, path: Path) -> None:
    if path not in sources:
        raise InputError(
            f"the job imported {path}, which its run id does not cover; name that module in an "
            "import statement of the plugin, and change sys.path only at module level"
        )
    if read_source(path) != sources[path]:
        raise make_source_changed_error(path)


def verify_encoder_weights(request: JobRequest) -> None:
    """Raise `InputError` if the files in `request.pretrained` do not match the job's hash."""
    if request.pretrained is None:
        return
    encoder_hash = hash_encoder_directory(request.pretrained)
    if encoder_hash != request.job.encoder_hash:
        raise InputError(
            f"the encoder {request.job.settings.encoder.pretrained} changed after the job was "
            f"planned (hash {encoder_hash}, expected {request.job.encoder_hash}); run it again"
        )
