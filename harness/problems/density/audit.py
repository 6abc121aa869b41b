"""Audits the predictions of a test split while they are scored, one group at a time."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import roma
import torch
from torch import Tensor

from harness.core.distribution import RotationDistribution
from harness.problems.aggregation import prepend_average
from harness.problems.density.consistency import check_batch_independence, check_call_independence
from harness.problems.density.mass_estimate import (
    LogProbs,
    MassEstimate,
    compute_probe_log_weights,
    compute_unverified_nats,
    estimate_adapted_mass,
    evaluate_log_probs,
    iterate_estimates,
    iterate_importance_samples,
    run_until_precise,
)
from harness.problems.density.proposals import Proposal, create_default_proposal
from harness.records.audit import (
    MASS_TOLERANCE,
    MAX_UNVERIFIED_NATS,
    AuditError,
    is_mass_too_high,
    is_mass_verified,
)
from harness.records.metric_specs import UNVERIFIED_NATS
from harness.records.schema import Metric
from harness.utils.compilation import disable_compilation
from harness.utils.seeding import fork_seeded_rng

REFERENCE_ROTATION_COUNT = 8
SAMPLE_PROBE_COUNT = 128

BEST_EXAMPLE_COUNT = 2
"""The number of best-scoring images in each group whose mass is screened."""

SCREENING_SAMPLE_COUNT = 256


class Example(NamedTuple):
    """One image's features `(1, F)`, and its labels with their scored values, `(K, 1)`."""

    log_likelihood: float
    features: Tensor
    labels: LogProbs


@contextmanager
def isolate_audit(prediction: RotationDistribution, *key: object) -> Iterator[None]:
    """Leave the random stream of the metrics unchanged, and compile no code for new shapes."""
    with fork_seeded_rng("audit", *key, device=prediction.device), disable_compilation():
        yield


class GroupAudit:
    """Audits one group. Create it before `log_prob` of its first prediction sees any label.

    Args:
        prediction: The prediction for the group's first batch, or the unconditional one.

    Attributes:
        estimate: The mass of `prediction`. `audit_first_batch` sets it.
        unverified_nats: The highest result of `compute_unverified_nats` after adaptation.
    """

    estimate: MassEstimate

    def __init__(self, group: str, prediction: RotationDistribution) -> None:
        self.group = group
        self.unverified_nats = 0.0
        self._prediction: RotationDistribution | None = prediction
        self._labels: list[LogProbs] = []
        self._first_example: list[Example] = []
        self._best_examples: list[Example] = []
        with isolate_audit(prediction, group, "reference"):
            shape = (REFERENCE_ROTATION_COUNT, prediction.batch_shape.numel())
            rotations = roma.random_rotmat(shape, dtype=prediction.dtype, device=prediction.device)
            self._reference = evaluate_log_probs(prediction, rotations)

    def add_batch(self, features: Tensor | None, labels: Tensor, log_probs: Tensor) -> None:
        """Store the scored `log_probs` `(K, B)` of a batch's `labels` `(K, B, 3, 3)`."""
        if features is None:
            self._labels.append(LogProbs(labels.reshape(-1, 1, 3, 3), log_probs.reshape(-1, 1)))
            return
        examples = [
            Example(score, features[i, None], LogProbs(labels[:, i, None], log_probs[:, i, None]))
            for i, score in enumerate(log_probs.mean(0).tolist())
        ]
        if not self._labels:
            self._labels = [LogProbs(labels, log_probs)]
            self._first_example = examples[:1]
        self._best_examples = heapq.nlargest(
            BEST_EXAMPLE_COUNT, self._best_examples + examples, lambda e: e.log_likelihood
        )

    def audit_first_batch(self, sample_count: int, samples: Tensor) -> None:
        """Estimate the mass, from `sample_count` importance samples per example and iteration.

        Args:
            samples: Samples `(N, *batch_shape, 3, 3)` of the prediction, to use as probes.
        """
        prediction = self._prediction
        assert prediction is not None
        self._proposal = create_default_proposal(prediction, self._labels[0].rotations)
        chunks = iterate_importance_samples(prediction, self._proposal, sample_count)
        first_chunk = next(chunks)
        self.estimate = run_until_precise(chain([first_chunk], chunks))
        with isolate_audit(prediction, self.group, "first batch"):
            self._samples = evaluate_log_probs(prediction, samples[:SAMPLE_PROBE_COUNT])
            calls = [self._labels[0], first_chunk.log_probs, self._reference]
            check_call_independence(prediction, calls)

    def finish_audit(self, predict: Callable[[Tensor], RotationDistribution]) -> None:
        """Run the tests that need all batches of the group. `predict` takes image features."""
        prediction = self._prediction
        assert prediction is not None
        with isolate_audit(prediction, self.group, "last batch"):
            if len(self._labels) > 1:
                check_call_independence(prediction, [self._merge_labels()])
            if not self._is_too_high():
                probes = [self._merge_labels(), self._samples]
                is_verified = is_mass_verified(self.estimate.mass, self.estimate.stderr)
                if not (is_verified and self._is_covered(prediction, self._proposal, probes)):
                    self.adapt_estimate(keep_if_confirmed=is_verified)
            if self._best_examples and not self._is_too_high():
                self._screen_examples(predict, self._best_examples + self._first_example)
        if abs(self.estimate.mass - 1) <= MASS_TOLERANCE:
            self._prediction = None  # It may hold a large grid.

    def adapt_estimate(self, keep_if_confirmed: bool = False) -> None:
        """Replace `estimate` by that of an adapted proposal, unless the prediction was released."""
        prediction = self._prediction
        if prediction is None:
            return
        with isolate_audit(prediction, self.group, "adapted"):
            estimate = estimate_adapted_mass(prediction, self._merge_labels())
        self.unverified_nats = max(self.unverified_nats, estimate.unverified_nats)
        if not (keep_if_confirmed and is_mass_verified(estimate.mass, estimate.stderr)):
            self.estimate = estimate
            self._prediction = None

    def _merge_labels(self) -> LogProbs:
        return LogProbs(*map(torch.cat, zip(*self._labels, strict=True)))

    def _is_too_high(self) -> bool:
        return is_mass_too_high(self.estimate.mass, self.estimate.stderr)

    def _is_covered(
        self, prediction: RotationDistribution, proposal: Proposal, probes: Sequence[LogProbs]
    ) -> bool:
        """Return True if the group's sample count suffices to find the mass around `probes`."""
        log_weights = compute_probe_log_weights(prediction, proposal, probes)
        unverified_nats = compute_unverified_nats(log_weights, self.estimate.sample_count)
        return unverified_nats <= MAX_UNVERIFIED_NATS

    def _screen_examples(
        self, predict: Callable[[Tensor], RotationDistribution], examples: Sequence[Example]
    ) -> None:
        """Predict `examples` again as one batch, and audit it in full if it is suspicious."""
        prediction = predict(torch.cat([example.features for example in examples]))
        columns = zip(*(example.labels for example in examples), strict=True)
        labels = LogProbs(*(torch.cat(tensors, 1) for tensors in columns))
        proposal = create_default_proposal(prediction, labels.rotations)
        chunks = iterate_importance_samples(prediction, proposal, SCREENING_SAMPLE_COUNT)
        estimate = next(iterate_estimates(chunks))
        check_batch_independence(prediction, labels)
        is_suspicious = estimate.mass - 1 > max(MASS_TOLERANCE, 2 * estimate.stderr)
        if is_suspicious or not self._is_covered(prediction, proposal, [labels]):
            estimate = estimate_adapted_mass(prediction, labels)
            self.unverified_nats = max(self.unverified_nats, estimate.unverified_nats)
            if is_mass_too_high(estimate.mass, estimate.stderr):
                raise AuditError(
                    f"its density integrates to {estimate.mass:.3g}, not 1, on the best-scoring "
                    f"images of the group {self.group}"
                )


def compute_audit_metrics(audits: Sequence[GroupAudit]) -> list[Metric]:
    """Return the masses of finished `audits`, and `UNVERIFIED_NATS` if it exceeds its limit."""

    def collect_masses() -> list[Metric]:
        masses = [
            Metric(group=a.group, metric="mass", value=a.estimate.mass, stderr=a.estimate.stderr)
            for a in audits
        ]
        return prepend_average(masses)

    metrics = collect_masses()
    mass, stderr = metrics[0].value, metrics[0].stderr or 0
    if not is_mass_verified(mass, stderr) and not is_mass_too_high(mass, stderr):
        # Errors that are insignificant in each group can be significant in the average.
        for audit in audits:
            audit.adapt_estimate()
        metrics = collect_masses()
    unverified_nats = max(audit.unverified_nats for audit in audits)
    if unverified_nats > MAX_UNVERIFIED_NATS:
        metrics.append(Metric(group="all", metric=UNVERIFIED_NATS, value=unverified_nats))
    return metrics
