"""Messages and progress bars. They go to stderr, and text in them is never parsed as markup."""

import logging
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_message(message: object) -> None:
    console.print(str(message), soft_wrap=True)


def format_job_count(count: int) -> str:
    return "1 job" if count == 1 else f"{count:,} jobs"


class ConsoleLogHandler(logging.Handler):
    """Prints log messages above any active progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def create_progress_bars() -> Progress:
    """Return a display of transient bars. It is disabled outside terminals and notebooks."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not (console.is_terminal or console.is_jupyter),
    )


def track_progress[T](items: Sequence[T], description: str) -> Iterator[T]:
    """Yield `items` with a progress bar. If bars are disabled, print `description` once instead."""
    with create_progress_bars() as progress:
        if progress.disable:
            print_message(description)
        yield from progress.track(items, description=description)
