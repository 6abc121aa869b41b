"""Text formatting for run ids and job labels."""

import re

from pydantic import JsonValue

MAX_SLUG_LENGTH = 100


def slugify(text: str) -> str:
    """Reduce `text` to ASCII letters, digits and hyphens, for use in a file name."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:MAX_SLUG_LENGTH]


def format_settings(settings: dict[str, JsonValue]) -> str:
    """Return `settings` as space-separated `key=value` pairs."""
    return " ".join(f"{key}={value}" for key, value in settings.items())
