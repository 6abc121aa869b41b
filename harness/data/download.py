"""Downloading official dataset archives to the cache, with checksum verification."""

import hashlib
import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

lazy import requests
lazy from urllib3.util import Retry

from harness.data.cache import load_or_create_entry, lock_entry
from harness.data.cache_manifest import get_file_signatures
from harness.utils.console import create_progress_bars
from harness.utils.errors import InputError, format_exception
from harness.utils.filesystem import atomic_write, get_cache_directory
from harness.utils.hashing import compute_digest

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**20

RETRY_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
MAX_RETRY_COUNT = 6
MAX_CONNECT_RETRY_COUNT = 1
"""Lower than `MAX_RETRY_COUNT`, so that a machine without network access fails quickly."""

BACKOFF_SECONDS = 1.0
"""Without a `Retry-After` header, the delays are this times 0, 2, 4, 8, 16 and 32."""

MAX_RETRY_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Download:
    """An official archive that the `fetch` command can download.

    Attributes:
        url: The default download location.
        sha256: The expected SHA-256 checksum, in hexadecimal.
        name: The argument to pass to the `fetch` command, if it is not the dataset's name.
    """

    url: str
    sha256: str
    name: str = ""

    @property
    def path(self) -> Path:
        """The destination of `fetch`. A download is moved there only after verification."""
        return get_cache_directory() / "downloads" / self.url.rpartition("/")[2]

    def matches_checksum(self, path: Path) -> bool:
        """Return whether `path` is a file with the expected checksum.

        The file's checksum is cached until the file changes.
        """
        if not path.is_file():
            return False
        cache_key = compute_digest(get_file_signatures([path.resolve()]))
        checksum = load_or_create_entry(
            f"indexes/sha256-{cache_key}",
            read=Path.read_text,
            write=lambda entry_path: entry_path.write_text(compute_sha256(path)),
        )
        return checksum == self.sha256

    def find_defect(self) -> str | None:
        """Describe how the content of `self.path` differs from the official data, if it does."""
        if self.matches_checksum(self.path):
            return None
        return f"expected the SHA-256 checksum {self.sha256}"

    def check_integrity(self, path: Path) -> None:
        """Raise `InputError` if `path` is the destination of `fetch`, and has been damaged."""
        is_destination = path.exists() and path.resolve() == self.path.resolve()
        if is_destination and (defect := self.find_defect()):
            raise InputError(
                f"the download {path} is incomplete or corrupt ({defect}); "
                f"run `python -m harness fetch {self.name or 'DATASET'}` to repair it"
            )

    def fetch(self, mirror: str | None = None) -> Path:
        """Download the file, from the URL `mirror` if given, unless a valid copy is cached."""
        url = mirror or self.url
        with lock_entry(self.path):
            if self.path.is_file() and compute_sha256(self.path) == self.sha256:
                return self.path
            with atomic_write(self.path) as temporary_path:
                download_file(url, temporary_path)
                if compute_sha256(temporary_path) != self.sha256:
                    raise InputError(
                        f"{url} is truncated or is a different file: "
                        f"expected the SHA-256 checksum {self.sha256}"
                    )
        return self.path


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 checksum of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download_file(url: str, path: Path, show_progress: bool = True) -> None:
    """Write the content of `url` to `path`, which is incomplete if `InputError` is raised.

    A response with one of `RETRY_STATUSES` is retried, after the delay in its `Retry-After` header.
    """
    retry = Retry(
        total=MAX_RETRY_COUNT,
        connect=MAX_CONNECT_RETRY_COUNT,
        status_forcelist=RETRY_STATUSES,
        backoff_factor=BACKOFF_SECONDS,
        retry_after_max=MAX_RETRY_AFTER_SECONDS,
        raise_on_status=False,
    )
    try:
        with requests.Session() as session:
            for prefix in "http://", "https://":
                session.mount(prefix, requests.adapters.HTTPAdapter(max_retries=retry))
            with session.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
                response.raise_for_status()
                _write_response(response, path, show_progress)
    except requests.RequestException as error:
        raise InputError(f"could not download {url} ({format_exception(error)})") from error


def _write_response(response: requests.Response, path: Path, show_progress: bool) -> None:
    byte_count = response.raw.length_remaining
    chunk_count = math.ceil(byte_count / CHUNK_BYTES) if byte_count else None
    chunks: Iterable[bytes] = response.iter_content(CHUNK_BYTES)
    with path.open("wb") as file, ExitStack() as stack:
        if show_progress:
            progress = stack.enter_context(create_progress_bars())
            chunks = progress.track(chunks, chunk_count, description="downloading (MiB)")
        file.writelines(chunks)
