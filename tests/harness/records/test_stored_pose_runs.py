"""Pose runs stored in format 1 must load in every release and give the same predictions."""

import json
from pathlib import Path

import pytest
import torch

import harness
from harness.records.store import read_record

STORED_RUNS = Path(__file__).with_name("format-1") / "pose"
EXPECTED = json.loads((STORED_RUNS / "expected.json").read_text())
KEYPOINTS = torch.tensor(EXPECTED.pop("keypoints"))


@pytest.mark.parametrize("run_id", EXPECTED)
def test_stored_run_gives_stored_angles(run_id):
    assert read_record(STORED_RUNS / run_id).get_metric("mpjase_deg", "Walk").value > 0
    angles = harness.load(STORED_RUNS / run_id)(KEYPOINTS).angles[2]
    torch.testing.assert_close(angles, torch.tensor(EXPECTED[run_id]), atol=1e-3, rtol=0)
