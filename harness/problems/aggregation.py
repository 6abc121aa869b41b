"""Reduces per-example scores to metrics: first within each group, then over the groups."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor
lazy from scipy.special import stdtrit

from harness.records.metric_specs import get_metric_spec
from harness.records.schema import Metric

AVERAGE_GROUP = "all"
"""The group of the average over groups. A dataset with a single group may give it this name."""


class MetricAccumulator:
    """Collects per-example scores by metric and group, and reduces them as `MetricSpec` says.

    Args:
        independent_examples: Whether examples are independent. If not, a mean has no standard
            error.
        excluded_groups: Groups that are left out of the average, unless there are no others.
    """

    def __init__(
        self, *, independent_examples: bool = True, excluded_groups: Collection[str] = ()
    ) -> None:
        self.independent_examples = independent_examples
        self.excluded_groups = excluded_groups
        self._scores: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def add_scores(self, group: str, scores: Mapping[str, Tensor]) -> None:
        """Add the scores `(B,)` of examples of `group`, by metric name."""
        for name, values in scores.items():
            self._scores[name][group].append(values.double().cpu())

    def get_scores(self, name: str) -> Tensor:
        """Return all scores `(N,)` of a metric, concatenated group by group."""
        return torch.cat([chunk for chunks in self._scores[name].values() for chunk in chunks])

    def compute_metrics(self) -> list[Metric]:
        """Return, for each metric, the average over groups followed by each group's value.

        Raises:
            FloatingPointError: A score is NaN or infinite.
        """
        metrics = []
        for name, chunks_by_group in self._scores.items():
            group_metrics = [
                self._reduce_group(name, group, torch.cat(chunks))
                for group, chunks in chunks_by_group.items()
            ]
            metrics += prepend_average(group_metrics, self.excluded_groups)
        return metrics

    def _reduce_group(self, name: str, group: str, scores: Tensor) -> Metric:
        # A metric of frame transitions has no scores in single-frame clips. Its mean is then 0.
        mean = scores.mean().item() if len(scores) else 0.0
        if not math.isfinite(mean):
            raise FloatingPointError(f"{name} is {mean} on {group}")
        if get_metric_spec(name).reduction == "median":
            return Metric(group=group, metric=name, value=scores.quantile(0.5).item())
        stderr = None
        if self.independent_examples and len(scores) > 1:
            stderr = scores.std().item() / math.sqrt(len(scores))
        return Metric(group=group, metric=name, value=mean, stderr=stderr)


def prepend_average(
    group_metrics: Sequence[Metric], excluded_groups: Collection[str] = ()
) -> list[Metric]:
    """Return the unweighted mean of one metric over groups, followed by `group_metrics`.

    The mean has a standard error if each averaged group has one. It leaves out `excluded_groups`,
    unless there are no other groups, and it replaces a group that is named `AVERAGE_GROUP`.
    """
    included = [m for m in group_metrics if m.group not in excluded_groups] or group_metrics
    stderrs = [metric.stderr for metric in included if metric.stderr is not None]
    average = Metric(
        group=AVERAGE_GROUP,
        metric=included[0].metric,
        value=sum(metric.value for metric in included) / len(included),
        stderr=math.hypot(*stderrs) / len(included) if len(stderrs) == len(included) else None,
    )
    return [average, *(metric for metric in group_metrics if metric.group != AVERAGE_GROUP)]


def get_average_metric(metrics: Iterable[Metric], name: str) -> Metric:
    """Return the average over groups of the metric `name`."""
    for metric in metrics:
        if metric.metric == name and metric.group == AVERAGE_GROUP:
            return metric
    raise KeyError(f"no metric {name!r} for the group {AVERAGE_GROUP!r}")


def create_overall_metrics(values: Mapping[str, float]) -> list[Metric]:
    """Convert values that belong to no group, such as a parameter count, to metrics."""
    return [Metric(group=AVERAGE_GROUP, metric=name, value=value) for name, value in values.items()]


def compute_clustered_stderr(scores: Tensor, cluster_ids: Tensor) -> tuple[float, float]:
    """Return the cluster-robust standard error of the mean, and its 95% margin of error.

    Args:
        scores: One score for each example, `(N,)`.
        cluster_ids: Integers `(N,)`. Only examples with different ids are independent.
    """
    _, cluster_indices = cluster_ids.unique(return_inverse=True)
    residual_sums = cluster_indices.bincount(scores - scores.mean())
    cluster_count = len(residual_sums)
    sum_variance = residual_sums.square().sum() * cluster_count / (cluster_count - 1)
    stderr = math.sqrt(sum_variance) / len(scores)
    return stderr, stderr * float(stdtrit(cluster_count - 1, 0.975))
