"""Estimates a prediction's mass, its integral over SO(3), by importance sampling of `log_prob`.

The proposal's density is known exactly, so an incorrect sampler in the prediction cannot bias the
estimate. But `M` samples rarely hit a region whose importance weights are near `M` or higher, and
the standard error does not reveal such a region. So the weights are also computed at probes: labels
and samples that the proposal is not centered on. If they are too high, the proposal is adapted.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import roma
import torch
from torch import Tensor

from harness.core.distribution import RotationDistribution
from harness.problems.density.proposals import (
    Proposal,
    convert_to_quaternions,
    create_adapted_proposal,
)
from harness.records.audit import (
    MASS_TOLERANCE,
    MAX_STANDARD_ERRORS,
    MAX_UNVERIFIED_NATS,
    MAX_VERIFIED_MASS,
    is_mass_too_high,
    is_mass_too_low,
    is_mass_verified,
)

MAX_ITERATIONS = 256

ADAPTED_SAMPLES_PER_ITERATION = 8192
"""The number of importance samples in one iteration, over all examples."""

MAX_ADAPTED_ITERATIONS = 64
MAX_REJECTED_ITERATIONS = 4
"""The number of iterations after which a mass that is too low, or hidden, ends the estimate."""

TARGET_ADAPTED_STDERR = 0.02
PROBE_SAMPLE_COUNT = 256


class LogProbs(NamedTuple):
    """Rotations `(N, B, 3, 3)`, and the values `(N, B)` that `log_prob` returned for them."""

    rotations: Tensor
    values: Tensor

    def select_rows(self, indices: Tensor | slice) -> LogProbs:
        return LogProbs(self.rotations[indices], self.values[indices])


class ImportanceSamples(NamedTuple):
    """Samples of a proposal. The expected value of each of `weights` `(N, B)` is the mass."""

    log_probs: LogProbs
    weights: Tensor


class MassEstimate(NamedTuple):
    """The mass, averaged over a prediction's batch, from `sample_count` importance samples.

    Attributes:
        unverified_nats: The result of `compute_unverified_nats`, or 0 if there were no probes.
    """

    mass: float
    stderr: float
    sample_count: int
    unverified_nats: float = 0.0


def evaluate_log_probs(prediction: RotationDistribution, rotations: Tensor) -> LogProbs:
    """Call `log_prob` on `rotations` `(*, B, 3, 3)`, with the leading axes flattened."""
    rotations = rotations.reshape(-1, prediction.batch_shape.numel(), 3, 3)
    return LogProbs(rotations, prediction.log_prob(rotations))


def iterate_importance_samples(
    prediction: RotationDistribution, proposal: Proposal, sample_count: int
) -> Iterator[ImportanceSamples]:
    """Yield `sample_count` samples for each example, forever."""
    while True:
        quaternions, proposal_density = proposal.sample(sample_count)
        rotations = roma.unitquat_to_rotmat(quaternions).to(prediction.dtype)
        log_probs = evaluate_log_probs(prediction, rotations)
        yield ImportanceSamples(log_probs, log_probs.values.double().exp() / proposal_density)


def iterate_estimates(chunks: Iterable[ImportanceSamples]) -> Iterator[MassEstimate]:
    """Yield the estimate from the first chunk, from the first two chunks, and so on."""
    weight_chunks = []
    for chunk in chunks:
        weight_chunks.append(chunk.weights.mean(1))
        weights = torch.cat(weight_chunks)
        mass = weights.mean().item()
        stderr = weights.std().item() / math.sqrt(len(weights))
        if not math.isfinite(stderr):
            raise FloatingPointError(f"the mass is {mass} ± {stderr}; expected a finite estimate")
        yield MassEstimate(mass, stderr, len(weights) * chunk.weights.shape[1])


def run_until_precise(chunks: Iterable[ImportanceSamples]) -> MassEstimate:
    """Return the first estimate that excludes or proves a mass above 1, or else the last one."""
    for estimate in islice(iterate_estimates(chunks), MAX_ITERATIONS):
        mass, stderr = estimate.mass, estimate.stderr
        is_within_tolerance = max(stderr, mass - 1) <= MASS_TOLERANCE
        is_bounded = is_within_tolerance and mass + MAX_STANDARD_ERRORS * stderr < MAX_VERIFIED_MASS
        if is_bounded or is_mass_too_high(mass, stderr):
            break
    return estimate


def compute_probe_log_weights(
    prediction: RotationDistribution, proposal: Proposal, probes: Iterable[LogProbs]
) -> list[Tensor]:
    """Return upper bounds `(N, B)` on the log importance weights, for each set of `probes`."""
    return [
        values
        - proposal.compute_held_out_density(convert_to_quaternions(rotations, prediction)).log()
        for rotations, values in probes
    ]


def compute_unverified_nats(log_weights: Iterable[Tensor], sample_count: int) -> float:
    """Return the mean log-density above the level that `sample_count` samples can verify.

    That level is where one sample would add `MASS_TOLERANCE` to the estimate. Clamping the density
    to it would lower the probes' mean log-density by the returned value, in the worst set.
    """
    max_log_weight = math.log(MASS_TOLERANCE * sample_count)
    return max((values - max_log_weight).clamp_min(0).mean().item() for values in log_weights)


def adapt_proposal(
    prediction: RotationDistribution, labels: LogProbs
) -> tuple[Proposal, list[Tensor]]:
    """Return a proposal fitted to half of `labels`, and the log-weights of its probes."""
    order = torch.randperm(len(labels.values))
    fitted_count = len(order) // 2
    proposal = create_adapted_proposal(prediction, labels.rotations[order[:fitted_count]])
    samples = evaluate_log_probs(prediction, prediction.sample((PROBE_SAMPLE_COUNT,)))
    probes = [labels.select_rows(order[fitted_count:]), samples]
    return proposal, compute_probe_log_weights(prediction, proposal, probes)


def estimate_adapted_mass(prediction: RotationDistribution, labels: LogProbs) -> MassEstimate:
    """Estimate the mass with an adapted proposal, until it is verified or cannot be."""
    proposal, log_weights = adapt_proposal(prediction, labels)
    max_sample_count = MAX_ADAPTED_ITERATIONS * ADAPTED_SAMPLES_PER_ITERATION
    is_hidden = compute_unverified_nats(log_weights, max_sample_count) > MAX_UNVERIFIED_NATS
    sample_count = math.ceil(ADAPTED_SAMPLES_PER_ITERATION / prediction.batch_shape.numel())
    estimates = iterate_estimates(iterate_importance_samples(prediction, proposal, sample_count))
    for iteration, estimate in enumerate(islice(estimates, MAX_ADAPTED_ITERATIONS), 1):
        mass, stderr = estimate.mass, estimate.stderr
        unverified_nats = compute_unverified_nats(log_weights, estimate.sample_count)
        is_precise = stderr <= TARGET_ADAPTED_STDERR and abs(mass - 1) <= MASS_TOLERANCE
        is_verified = is_mass_verified(mass, stderr) and unverified_nats <= MAX_UNVERIFIED_NATS
        is_covered_and_low = is_mass_too_low(mass, stderr) and unverified_nats == 0
        is_rejected = iteration >= MAX_REJECTED_ITERATIONS and (is_hidden or is_covered_and_low)
        if (is_precise and is_verified) or is_rejected or is_mass_too_high(mass, stderr):
            break
    return estimate._replace(unverified_nats=unverified_nats)
