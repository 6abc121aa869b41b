"""The options that differ between the density, pose, speed and fit views of results."""

from dataclasses import dataclass

from harness.config.suite import View
from harness.records.metric_specs import PRIMARY_METRICS


@dataclass(frozen=True)
class ViewSpec:
    """How the comparisons of one view are grouped and shown.

    Attributes:
        source_format: Formats `Source.name` for the name of a comparison.
        default_metric: The main metric of a suite that sets no `metric`.
        merges_leaderboard: Whether leaderboard rows are added to a user's tables.
        omits_empty_columns: Whether a column of the suite is omitted if no run has its group.
        plots_all_rows: Whether cost plots and legends have every row, not only `plotted_rows`.
        ranks_published_only: Whether the front page ranks only the methods of the published table,
            on the first dataset.
        has_encoder: Whether models can have an encoder, which parameter counts exclude.
        has_wide_tables: Whether tables are stacked vertically instead of side by side.
    """

    source_format: str = "{} data"
    default_metric: str = PRIMARY_METRICS["density"]
    merges_leaderboard: bool = True
    omits_empty_columns: bool = False
    plots_all_rows: bool = False
    ranks_published_only: bool = False
    has_encoder: bool = True
    has_wide_tables: bool = False


VIEW_SPECS: dict[View, ViewSpec] = {
    "density": ViewSpec(),
    "pose": ViewSpec(
        default_metric=PRIMARY_METRICS["pose"],
        omits_empty_columns=True,  # a user's clips may lack some of the suite's actions
        plots_all_rows=True,
        has_encoder=False,
        has_wide_tables=True,
    ),
    "speed": ViewSpec(
        source_format="on the {} device",
        merges_leaderboard=False,  # times on different hardware are not comparable
        ranks_published_only=True,
        has_wide_tables=True,
    ),
    "fit": ViewSpec(),
}
