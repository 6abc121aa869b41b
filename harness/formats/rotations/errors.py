"""The readers' errors. They suggest options in the syntax of the front end that reports them."""

import json
import shlex
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from harness.utils.errors import InputError

SUPPORTED_FORMATS = (
    "the supported formats are CSV, TSV and text tables, .npy and .npz, TUM, KITTI and EuRoC "
    "trajectories, COLMAP images.txt, BOP scene_gt.json and results, NeRF transforms.json, and "
    "omega/phi/kappa exports"
)

type OptionValue = str | list[str] | bool | None


class OptionSyntax(Enum):
    """How the user passes a reader option."""

    CLI = auto()
    PYTHON = auto()
    SETTINGS = auto()

    def format_option(self, name: str, value: OptionValue) -> str:
        """Return the text to type for an option, or only its name if `value` is `None`."""
        if self is OptionSyntax.PYTHON:
            return f"{name}=" if value is None else f"{name}={value!r}"
        if self is OptionSyntax.SETTINGS:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return "--set " + shlex.quote(f"data.{name}={'' if value is None else text}")
        flag = "--" + name.replace("_", "-")
        if isinstance(value, str | list):
            return f"{flag} {shlex.quote(value if isinstance(value, str) else ','.join(value))}"
        return flag


class Hint(NamedTuple):
    """Options to add to the failed call, replacing those of the same name, and their meaning."""

    options: dict[str, OptionValue]
    meaning: str = ""

    def to_string(self, syntax: OptionSyntax) -> str:
        separator = ", " if syntax is OptionSyntax.PYTHON else " "
        if None in self.options.values():
            separator = " and "
        text = separator.join(syntax.format_option(*item) for item in self.options.items())
        return f"{text} ({self.meaning})" if self.meaning else text


class RotationOptionError(InputError):
    """An error that the user fixes by passing one of `hints`.

    `str(error)` uses the command-line syntax. Other front ends call `format_message`.
    """

    def __init__(self, reason: str, hints: Sequence[Hint]) -> None:
        super().__init__(reason, hints)
        self.reason = reason
        self.hints = hints

    def __str__(self) -> str:
        return self.format_message(OptionSyntax.CLI)

    def format_message(self, syntax: OptionSyntax) -> str:
        """Return the message with every option written in `syntax`."""
        alternatives = " or ".join(hint.to_string(syntax) for hint in self.hints)
        return f"{self.reason}; pass {alternatives}" if alternatives else self.reason


def make_second_table_error(line_number: int) -> InputError:
    return InputError(
        f"line {line_number} is the header of a second table; put each table in its own file"
    )
