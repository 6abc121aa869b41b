"""The reduction of per-example scores to metrics, which density and pose share."""

import math

import pytest
import torch

from harness.problems.aggregation import MetricAccumulator, get_average_metric


def aggregate_scores(scores_by_batch, **options):
    """Return `(value, stderr)` by group, for `(group, scores)` pairs of one metric."""
    accumulator = MetricAccumulator(**options)
    for group, scores in scores_by_batch:
        accumulator.add_scores(group, {"score": torch.tensor(scores)})
    return {metric.group: (metric.value, metric.stderr) for metric in accumulator.compute_metrics()}


def test_accumulator_weights_examples_equally_then_groups_equally():
    actual = aggregate_scores([("a", [1.0, 1.0, 1.0]), ("a", [5.0]), ("b", [9.0, 11.0])])
    assert actual == {"all": (6, pytest.approx(2**0.5 / 2)), "a": (2, 1), "b": (10, 1)}


def test_accumulator_with_dependent_examples_has_no_stderr():
    actual = aggregate_scores([("a", [1.0, 3.0]), ("b", [9.0, 11.0])], independent_examples=False)
    assert actual == {"all": (6, None), "a": (2, None), "b": (10, None)}


def test_accumulator_reports_excluded_group_without_averaging_it():
    actual = aggregate_scores([("a", [1.0]), ("b", [9.0])], excluded_groups=["b"])
    assert actual == {"all": (1, None), "a": (1, None), "b": (9, None)}


def test_accumulator_averages_excluded_groups_if_there_are_no_others():
    assert aggregate_scores([("b", [9.0])], excluded_groups=["b"])["all"] == (9, None)


def test_accumulator_reduces_empty_group_to_zero():
    assert aggregate_scores([("a", []), ("b", [4.0])])["all"] == (2, None)


def test_accumulator_rejects_non_finite_score():
    with pytest.raises(FloatingPointError, match="score is -inf on cube"):
        aggregate_scores([("cube", [1.0, -math.inf])])


def test_get_average_metric_selects_by_name():
    accumulator = MetricAccumulator()
    accumulator.add_scores("a", {"first": torch.tensor([1.0]), "second": torch.tensor([2.0])})
    accumulator.add_scores("b", {"first": torch.tensor([3.0]), "second": torch.tensor([6.0])})
    metrics = accumulator.compute_metrics()[::-1]
    assert get_average_metric(metrics, "first").value == 2
    assert get_average_metric(metrics, "second").value == 4
    with pytest.raises(KeyError, match="third"):
        get_average_metric(metrics, "third")
