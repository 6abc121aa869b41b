"""Conversion of frame labels (numbers, timestamps or file names) to frame numbers."""

import re
from decimal import Decimal
from itertools import accumulate, pairwise
from statistics import median_low

from harness.formats.detections.schema import MAX_FRAME_COUNT, FrameLabel

MIN_TICKS_PER_FRAME = 1000
"""Integer labels that are this far apart are timestamps, in microseconds or a smaller unit."""

MIN_SECONDS_PER_FRAME = Decimal("0.002")
"""Decimal labels that are closer are not seconds: `cam04.0001` is a name and a frame number."""

DEFAULT_MAX_STRIDE = 30


def assign_frame_numbers(labels: list[FrameLabel], fps: float | None) -> list[int]:
    """Return the frame number of each of the distinct `labels`.

    In file names, the one number that varies counts. Frame numbers are kept, with their gaps.
    Timestamps are numbered from 0, in units of their median interval.
    """
    if len(labels) < 2:
        return [_parse_last_integer(label) for label in labels]
    values = _extract_values(labels)
    ordered = sorted(set(values))
    if len(ordered) < len(values):
        raise ValueError("two frames have the same number; pass one video at a time")
    intervals = [later - earlier for earlier, later in pairwise(ordered)]
    step = median_low(intervals)
    if _are_timestamps(ordered, step, fps):
        numbers = accumulate((max(1, round(interval / step)) for interval in intervals), initial=0)
        number_by_value = dict(zip(ordered, numbers, strict=True))
        frames = [number_by_value[value] for value in values]
        step = Decimal(1)
    else:
        frames = list(map(int, values))

    if (frame_count := max(frames) - min(frames) + 1) > MAX_FRAME_COUNT:
        raise ValueError(
            f"the frame numbers span {frame_count:,} frames; the limit is {MAX_FRAME_COUNT:,}"
        )
    if step > max(fps or 0, DEFAULT_MAX_STRIDE):
        raise ValueError(
            f"the frame numbers are typically {step} apart, which is over a second; expected "
            "the frames of one video, or timestamps in milliseconds that agree with --fps"
        )
    return frames


def _are_timestamps(values: list[Decimal], step: Decimal, fps: float | None) -> bool:
    if any(value != value.to_integral_value() for value in values):
        return True
    if step >= MIN_TICKS_PER_FRAME:
        return len(values) > 2
    return step > 1 and fps is not None and abs(float(step) - 1000 / fps) <= 1


def _strip_extension(label: FrameLabel) -> str:
    return re.sub(r"\.[A-Za-z][A-Za-z0-9]{0,4}$", "", str(label))


def _parse_last_integer(label: FrameLabel) -> int:
    """Return the last integer in `label`, or 0 if it has none that can be a frame number."""
    numbers = re.findall(r"\d+", _strip_extension(label))
    return int(numbers[-1]) if numbers and len(numbers[-1]) < 16 else 0


def _extract_values(labels: list[FrameLabel]) -> list[Decimal]:
    """Return the number that orders each label."""
    if not any(isinstance(label, str) for label in labels):
        return [Decimal(str(label)) for label in labels]
    names = list(map(_strip_extension, labels))
    decimals = _find_varying_numbers(names, r"\d+(?:\.\d+)?")
    integers = _find_varying_numbers(names, r"\d+")
    if decimals and integers and decimals != integers:
        step = median_low(later - earlier for earlier, later in pairwise(sorted(decimals)))
        return decimals if step >= MIN_SECONDS_PER_FRAME else integers
    if values := decimals or integers:
        return values
    raise ValueError(
        f"the frame names, from {min(names)!r:.80} to {max(names)!r:.80}, must differ in exactly "
        "one number; pass one video at a time"
    )


def _find_varying_numbers(names: list[str], pattern: str) -> list[Decimal] | None:
    """Return the match of `pattern` in which `names` differ, if they differ in nothing else."""
    rows = [re.split(f"({pattern})", name) for name in names]
    if len(set(map(len, rows))) > 1:
        return None
    columns = enumerate(zip(*rows, strict=True))
    match [(index, column) for index, column in columns if len(set(column)) > 1]:
        case [(index, column)] if index % 2:  # `re.split` returns the matches at odd indices.
            return list(map(Decimal, column))
    return None
