"""Reading the arrays that a run stores for the report's plots."""

import logging
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

Array = NDArray[Any]

log = logging.getLogger(__name__)


def read_figure_data(path: Path) -> dict[str, Array]:
    """Return the arrays by name. If the file is unreadable, log a warning and return none."""
    try:
        return load_file(path)
    except OSError, SafetensorError:
        log.warning("%s is missing or corrupt; its plots are omitted", path)
        return {}
