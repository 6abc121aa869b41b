"""The `fetch` command, against a local HTTP server."""

import hashlib
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from harness.data.download import MAX_RETRY_COUNT, Download
from harness_datasets.symsol.dataset import Symsol

CONTENT = bytes(range(256)) * 400


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A loopback server of a mock SYMSOL archive. `server.mode` selects a failure."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            if server.error_responses:
                status, retry_after = server.error_responses.pop(0)
                self.send_response(status)
                if retry_after:
                    self.send_header("Retry-After", retry_after)
                self.end_headers()
                return
            self.send_response(404 if server.mode == "missing" else 200)
            if server.mode != "truncated without length":
                self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            body = CONTENT[::-1] if server.mode == "modified" else CONTENT
            self.wfile.write(body[:5000] if server.mode.startswith("truncated") else body)

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.mode = "valid"
    server.request_count = 0
    server.error_responses = []
    server.url = f"http://127.0.0.1:{server.server_port}/symsol_dataset.zip"
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(
        Symsol, "download", Download(server.url, hashlib.sha256(CONTENT).hexdigest())
    )
    monkeypatch.setattr("harness_datasets.symsol.official.DOWNLOAD", Symsol.download)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("mode", ["truncated", "truncated without length", "modified", "missing"])
def test_failed_download_leaves_no_file_and_retry_succeeds(run_cli, server, mode):
    server.mode = mode
    result = run_cli("fetch", "symsol")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert server.url in result.err
    assert not list(Symsol.download.path.parent.iterdir())

    server.mode = "valid"
    assert run_cli("fetch", "symsol").out == f"{Symsol.download.path}\n"
    assert Symsol.download.path.read_bytes() == CONTENT


def test_fetch_keeps_valid_file_and_replaces_corrupt_file(run_cli, server):
    assert run_cli("fetch", "symsol").status == run_cli("fetch", "symsol").status == 0
    assert server.request_count == 1
    Symsol.download.path.write_bytes(b"corrupt")
    assert run_cli("fetch", "symsol", "--url", server.url + "?mirror").status == 0
    assert Symsol.download.path.read_bytes() == CONTENT


def test_paper_budget_uses_fetched_file_instead_of_substitute(run_cli, server):
    arguments = ("run", "--suite", "symsol", "--budget", "paper", "--dry-run")
    result = run_cli(*arguments)
    assert result.status == 2 and "fetch symsol" in result.err
    run_cli("fetch", "symsol")
    assert f"{Symsol.download.path} is corrupt" in run_cli(*arguments).err


@pytest.fixture
def retry_delays(monkeypatch):
    """The delays that urllib3 requests, which are skipped."""
    delays = []
    monkeypatch.setattr(
        "urllib3.util.retry.time", SimpleNamespace(time=time.time, sleep=delays.append)
    )
    return delays


def test_fetch_retries_after_delay_that_server_requests(run_cli, server, retry_delays):
    date = formatdate(time.time() + 120, usegmt=True)
    server.error_responses = [(429, "7"), (503, date), (429, None), (502, None)]
    assert run_cli("fetch", "symsol").status == 0
    assert Symsol.download.path.read_bytes() == CONTENT
    assert retry_delays == [7, pytest.approx(120, abs=20), 4, 8]


def test_fetch_reports_status_after_last_retry(run_cli, server, retry_delays):
    server.error_responses = [(429, "1")] * 100
    result = run_cli("fetch", "symsol")
    assert (result.status, result.err.count("\n")) == (2, 1) and "429" in result.err
    assert server.request_count == MAX_RETRY_COUNT + 1 == len(retry_delays) + 1


def test_damaged_download_is_rejected_until_fetch_repairs_it(run_cli, server):
    path = Symsol.download.fetch()
    Symsol.download.check_integrity(path)
    path.write_bytes(CONTENT[::-1])
    result = run_cli("run", "--suite", "symsol", "--budget", "paper", "--dry-run")
    assert result.status == 2 and "is incomplete or corrupt" in result.err
    run_cli("fetch", "symsol")
    Symsol.download.check_integrity(path)
