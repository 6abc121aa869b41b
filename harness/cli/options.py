"""The Typer application, the options that several commands share, and their parsers."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from harness.utils.errors import InputError

app = typer.Typer(
    help="A benchmark for rotation estimation.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

OutOption = Annotated[
    Path, Option("--out", help="The output directory, which contains results/ and reports/.")
]
BudgetOption = Annotated[str, Option("--budget", help="The budget: smoke, quick or paper.")]
DatasetsOption = Annotated[
    list[str] | None, Option("--dataset", help="A dataset of the suite. Repeatable.")
]
DataOption = Annotated[
    Path | None,
    Option("--data", help="The path of official or custom data, to use instead of generated data."),
]
AssignmentsOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE[,VALUE...]", help="Override a setting. Repeatable."),
]
ConventionOption = Annotated[
    str | None,
    Option(
        "--convention",
        help="The rotation convention, if the file does not specify it: "
        "wxyz, xyzw, matrix, rotvec, ZYX:deg, tum, ...",
    ),
]
ColumnsOption = Annotated[
    str,
    Option(
        "--columns",
        metavar="A,B,...",
        help="The columns that contain the rotation, by name or by 1-based number.",
    ),
]
SkipInvalidOption = Annotated[
    bool,
    Option("--skip-invalid", help="Skip the rows that are not rotations, and list them."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
MethodFileOption = Annotated[
    str | None,
    Option("--method", help="The file.py:Class of the run's method, if it is not installed."),
]


def parse_columns(columns: str) -> list[str]:
    """Split `--columns` at the commas outside brackets, so that `R(1,2)` is one name."""
    return re.split(r",(?![^\[(]*[\])])", columns) if columns else []


def parse_grid(assignments: Sequence[str] | None) -> dict[str, list[object]]:
    """Parse `--set KEY=A,B` arguments into the values of each key.

    The values of one argument are parsed as JSON if all are valid JSON, and else kept as strings.
    """
    grid: dict[str, list[object]] = {}
    for assignment in assignments or []:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text:
            raise InputError(f"--set must have the form KEY=VALUE, got {assignment!r}")
        try:
            values = json.loads(f"[{text}]")
        except ValueError:
            values = [value.strip() for value in text.split(",")]
        grid.setdefault(key, []).extend(values)
    return grid


def require_directory(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path}: no such directory")
