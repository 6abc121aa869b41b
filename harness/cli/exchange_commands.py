"""The commands for external methods: `export` and `score`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from harness.cli.options import (
    AssignmentsOption,
    BudgetOption,
    ColumnsOption,
    ConventionOption,
    DataOption,
    DatasetsOption,
    MethodFileOption,
    OutOption,
    app,
    parse_columns,
    parse_grid,
)
lazy from harness.api.exchange import (
    export_examples,
    export_predictions,
    plan_exchange_requests,
    score_predictions,
)
lazy from harness.api.report import announce_report
lazy from harness.cli.tables import print_records

SuiteOption = Annotated[str, Option("--suite", help="A suite name or a TOML file.")]


@app.command("export")
def export_files(
    suite: SuiteOption,
    split: Annotated[
        Literal["train", "validation", "test"],
        Option(help="The split to export. The test split is exported without labels."),
    ] = "test",
    run: Annotated[
        str | None, Option(help="Write the predictions of this run instead of the examples.")
    ] = None,
    method: MethodFileOption = None,
    budget: BudgetOption = "quick",
    datasets: DatasetsOption = None,
    data_path: DataOption = None,
    assignments: AssignmentsOption = None,
    output_directory: OutOption = Path(),
) -> None:
    """Export the examples of a suite for an external method.

    Writes them under exports/ in the output directory.
    """
    data_path = data_path and data_path.expanduser()
    requests = plan_exchange_requests(
        suite, budget, datasets or [], data_path, parse_grid(assignments), output_directory
    )
    if run is None:
        print(*export_examples(requests, split, output_directory), sep="\n")
    else:
        print(export_predictions(run, method, requests, output_directory))


@app.command("score")
def score_file(
    file: Annotated[Path, Argument(help="A file of predictions, with the ids from `export`.")],
    suite: SuiteOption,
    method_name: Annotated[
        str | None, Option("--name", help="The method name to show. Default: the file's stem.")
    ] = None,
    convention: ConventionOption = None,
    columns: ColumnsOption = "",
    budget: BudgetOption = "quick",
    datasets: DatasetsOption = None,
    data_path: DataOption = None,
    assignments: AssignmentsOption = None,
    output_directory: OutOption = Path(),
) -> None:
    """Evaluate the predictions of an external method.

    Prints the result tables and adds the method to the report.
    """
    data_path = data_path and data_path.expanduser()
    requests = plan_exchange_requests(
        suite, budget, datasets or [], data_path, parse_grid(assignments), output_directory
    )
    records = score_predictions(
        file.expanduser(), method_name or file.stem, requests, convention, parse_columns(columns)
    )
    print_records(records)
    announce_report(records, output_directory)
