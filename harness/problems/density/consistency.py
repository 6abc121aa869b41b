"""Checks that `log_prob` is a function of its own rotation and image, and of nothing else.

Otherwise the function that is scored need not be the one whose mass is audited.
"""

from collections.abc import Collection, Sequence

import roma
import torch
from torch import Tensor

from harness.core.distribution import RotationDistribution
from harness.problems.density.mass_estimate import LogProbs, evaluate_log_probs
from harness.records.audit import AuditError
from harness.records.metric_specs import METRIC_SPECS, UNSPECIFIED_METRICS
from harness.records.schema import COVERAGE_LEVELS

TOLERANCE_NATS = 0.02
MIN_LOG_PROB = -10.0
"""Lower values count as equal. Any density can reach this floor with a negligible mass."""

ROUNDING_RADIANS = 1e-6
ROUNDING_TRIAL_COUNT = 4
MAX_ROUNDING_NATS = 1.0
"""A sharp density amplifies rounding errors, which depend on shapes. This bounds the allowance."""

PROBE_COUNT = 128
"""The number of values of an earlier call that are recomputed, over all examples."""


def compute_other_scores(
    prediction: RotationDistribution, labels: Tensor, dataset_metrics: Collection[str] = ()
) -> dict[str, Tensor]:
    """Return `prediction.other_scores(labels)`. Raise `AuditError` if a name is reserved."""
    scores = prediction.other_scores(labels)
    reserved_names = {*METRIC_SPECS, *UNSPECIFIED_METRICS, *COVERAGE_LEVELS, *dataset_metrics}
    if names := sorted(reserved_names.intersection(scores)):
        raise AuditError(
            f"other_scores returned {names[0]!r}, a metric that the harness computes; "
            f"use another name, such as '{names[0]}_other'"
        )
    return scores


def check_call_independence(prediction: RotationDistribution, calls: Sequence[LogProbs]) -> None:
    """Raise `AuditError` unless new calls, of other sizes, reproduce the values of `calls`."""
    probes = [_select_probes(call) for call in calls]
    expected = LogProbs(*(torch.cat(tensors).flip(0) for tensors in zip(*probes, strict=True)))
    first, second = (evaluate_log_probs(prediction, expected.rotations) for _ in range(2))
    _assert_close(first.values, second.values, "is random, or depends on earlier calls")
    cause = "depends on the other rotations in the call, or on earlier calls"
    _assert_close_up_to_rounding(prediction, expected, first.values, cause)
    for probe in probes:
        single = probe.select_rows(slice(1))
        actual = prediction.log_prob(single.rotations)
        _assert_close_up_to_rounding(prediction, single, actual, cause)


def check_batch_independence(prediction: RotationDistribution, expected: LogProbs) -> None:
    """Raise `AuditError` unless `prediction` reproduces values from other batches of images."""
    expected = _select_probes(expected)
    actual = prediction.log_prob(expected.rotations)
    cause = "of an example depends on the others in its batch, or on earlier calls"
    _assert_close_up_to_rounding(prediction, expected, actual, cause)


def _select_probes(call: LogProbs) -> LogProbs:
    """Return each example's rotations at evenly spaced ranks, from its highest value down."""
    row_count, batch_size = call.values.shape
    probe_count = min(row_count, max(PROBE_COUNT // batch_size, 1))
    ranks = torch.linspace(0, row_count - 1, probe_count).long()
    indices = call.values.argsort(0, descending=True)[ranks]
    rotations = call.rotations.take_along_dim(indices[..., None, None], 0)
    return LogProbs(rotations, call.values.take_along_dim(indices, 0))


def _compute_differences(first: Tensor, second: Tensor) -> Tensor:
    """Return absolute differences. NaN becomes 0, because the metrics report non-finite values."""
    return (first.clamp_min(MIN_LOG_PROB) - second.clamp_min(MIN_LOG_PROB)).abs().nan_to_num(0)


def _assert_close_up_to_rounding(
    prediction: RotationDistribution, expected: LogProbs, actual: Tensor, cause: str
) -> None:
    """Allow for several times the change in `log_prob` when a rotation is rounded differently."""
    if _compute_differences(expected.values, actual).max() <= TOLERANCE_NATS:
        return
    rotations = expected.rotations
    changes = []
    for _ in range(ROUNDING_TRIAL_COUNT):
        noise = roma.rotvec_to_rotmat(ROUNDING_RADIANS * torch.randn_like(rotations[..., 0]))
        changes.append(_compute_differences(prediction.log_prob(rotations @ noise), actual))
    allowance = (4 * torch.stack(changes).amax((0, 1))).clamp_max(MAX_ROUNDING_NATS)
    _assert_close(expected.values, actual, cause, allowance)


def _assert_close(
    expected: Tensor, actual: Tensor, cause: str, allowance: Tensor | float = 0.0
) -> None:
    excess = (_compute_differences(expected, actual) - allowance).flatten()
    index = excess.argmax()
    if excess[index] > TOLERANCE_NATS:
        raise AuditError(
            f"log_prob {cause}: it returned {expected.flatten()[index]:.2f} and then "
            f"{actual.flatten()[index]:.2f} for the same rotation and input"
        )
