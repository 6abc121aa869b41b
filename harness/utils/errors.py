"""Errors that a user can fix, and their one-line messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input. The command line prints the message and exits with status 2."""


class PluginLoadError(InputError):
    """A plugin exists but cannot be loaded. In a run, this affects only that plugin's jobs."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Return an error for `name` that suggests the closest of `known_names`.

    Args:
        kind: What the names refer to, such as "suite" or "method".
    """
    matches = get_close_matches(name.lower(), sorted(known_names), n=1, cutoff=0)
    hint = f"did you mean {matches[0]!r}?" if matches else "there are none"
    return InputError(f"unknown {kind} {name!r}; {hint}")


def format_exception(error: BaseException) -> str:
    """Return "PATH: reason" for an `OSError` about a file, or else "Type: first message line"."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    lines = str(error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])
