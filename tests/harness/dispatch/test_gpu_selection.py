"""`--device`, with a mock of torch that fails in the same calls as torch does."""

import subprocess

import pytest
import torch

from harness.dispatch import gpu_selection
from harness.dispatch.gpu_selection import Gpu, select_gpus
from harness.utils.errors import InputError

# The probe's process imports this module as `torch`. The GPU's id selects the behavior.
MOCK_TORCH_SOURCE = """
import os, time
from types import SimpleNamespace

gpu_id = os.environ["CUDA_VISIBLE_DEVICES"]
Tensor = device = object

def get_device_properties():
    if gpu_id == "old-driver":
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
    if gpu_id == "crash":
        os._exit(3)
    if gpu_id == "hang":
        time.sleep(60)
    return SimpleNamespace(name="GTX 1080", major=6, minor=1)

class Values:
    def __matmul__(self, other):
        return self
    def item(self):
        return 1.0

def ones(*shape, device):
    if gpu_id == "old-architecture":
        raise RuntimeError("CUDA error: no kernel image is available\\nFor debugging, ...")
    return Values()

cuda = SimpleNamespace(
    get_device_properties=get_device_properties, get_arch_list=lambda: ["sm_75", "sm_80"]
)
nn = SimpleNamespace(functional=SimpleNamespace(conv2d=lambda values, weight: values))
"""


@pytest.fixture
def set_visible_gpus(monkeypatch):
    def set_gpus(*gpu_ids):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpu_ids))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ", ".join(gpu_ids))

    return set_gpus


@pytest.fixture
def _mock_torch(monkeypatch, tmp_path):
    (tmp_path / "mock").mkdir()
    (tmp_path / "mock/torch.py").write_text(MOCK_TORCH_SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "mock")
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("the parent used CUDA"))


@pytest.mark.usefixtures("_mock_torch")
def test_only_usable_gpus_are_selected(set_visible_gpus, capsys):
    set_visible_gpus("old-architecture", "3", "7")
    assert select_gpus("cuda:2") == [Gpu(2, "7")]
    assert capsys.readouterr().err == ""
    assert select_gpus("auto") == [Gpu(1, "3"), Gpu(2, "7")]
    assert capsys.readouterr().err.startswith("using cuda:1, cuda:2, because torch")
    with pytest.raises(InputError, match=r"'cuda:0' is not usable.*no kernel image"):
        select_gpus("cuda:0")


@pytest.mark.usefixtures("_mock_torch")
@pytest.mark.parametrize(
    ("gpu_id", "expected_reason"),
    [
        ("old-driver", "driver on your system is too old"),
        ("old-architecture", "(GTX 1080, compute capability 6.1; torch is built for sm_75 sm_80)"),
        ("crash", "exited with status 3"),
    ],
)
def test_unusable_gpu_selects_cpu_for_auto_and_is_error_for_cuda(
    set_visible_gpus, run_cli, toy_suite, gpu_id, expected_reason
):
    set_visible_gpus(gpu_id)
    for device, expected_status, expected_prefix in [
        ("auto", 0, "using the CPU, because"),
        ("cuda", 2, "error: device 'cuda' is not usable"),
    ]:
        result = run_cli("run", "--suite", toy_suite, "--dry-run", "--device", device)
        (message,) = result.err.splitlines()
        assert result.status == expected_status
        assert message.startswith(expected_prefix)
        assert expected_reason in message


@pytest.mark.usefixtures("_mock_torch")
def test_unresponsive_gpu_is_skipped(set_visible_gpus, monkeypatch, capsys):
    set_visible_gpus("hang")
    monkeypatch.setattr(gpu_selection, "PROBE_TIMEOUT_SECONDS", 0.1)
    assert select_gpus("auto") == []
    assert "timed out after 0.1 s" in capsys.readouterr().err


def test_no_probe_runs_without_candidate_gpu(set_visible_gpus, monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("a probe was started"))
    set_visible_gpus()
    assert select_gpus("auto") == []
    with pytest.raises(InputError, match="no device 'cuda'"):
        select_gpus("cuda")
    set_visible_gpus("0")
    assert select_gpus("cpu") == []
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_jobs_run_on_cpu_if_installed_torch_cannot_use_counted_gpu(
    set_visible_gpus, run_cli, toy_suite
):
    set_visible_gpus("99")
    result = run_cli("run", "--suite", toy_suite)
    assert result.status == 0
    assert "using the CPU, because" in result.err
    assert "GPU probe" not in result.err, "the reason must be torch's own"
