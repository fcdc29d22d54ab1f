"""Derives the units and the frame rate of CSV logs from their headers and time columns."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from t2r.episodes.boundaries import classify_key, normalize_name
from t2r.episodes.reader import Dimensions, Episode
from t2r.episodes.text_times import parse_times
from t2r.errors import T2RError

_NAME_AND_UNIT = re.compile(r"(.*\S)\s*[(\[]\s*(.{1,30}?)\s*[)\]]")
# Text in brackets is a unit only if it consists of these, unlike 'gripper (left)' or 'x[0]'.
_SYMBOL = r"[GMkcdmuµμn]?(?:m|s|g|N|A|V|W|J|T|K|Hz|Pa|rad|deg|bar|Ah|Wh|Ohm|Ω|L|dB)|°[CF]?|%"
_WORD = (
    r"(?i:(?:kilo|centi|milli|micro|nano)?(?:met(?:er|re)|sec(?:ond)?|radian|degree|newton|volt"
    r"|amp(?:ere)?|watt|gram)s?|deg ?[CF]?|rad|rev|rpm|dps|fps|px|pixels?|ticks?|counts?|gauss"
    r"|min|h|in|ft|lbf?|psi|mph|percent|celsius|G)"
)
_FACTOR = rf"(?:{_SYMBOL}|{_WORD}|m?Nm)(?:\^?-?\d|[²³])?"
_UNIT = re.compile(rf"(?:1/)?{_FACTOR}(?: ?[-/*·. ] ?{_FACTOR})*")
_SECONDS_BY_UNIT = {
    "s|secs?|seconds?": 1.0,
    "ms|msecs?|millis|milliseconds?": 1e-3,
    "[uµμ]s|usecs?|micros|microseconds?": 1e-6,
    "ns|nsecs?|nanos|nanoseconds?": 1e-9,
}
_MAX_SAMPLE_EPISODES = 32
_MAX_JITTER = 0.3  # As a fraction of the period.
_MIN_REGULAR_FRACTION = 0.95
_MAX_RATE_DEVIATION = 0.05  # Between episodes.


def parse_dimensions(step_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Dimensions]:
    """Returns the name and the unit of each column with a header such as 'Gyro X (deg/s)'."""
    dimensions = {}
    for key, shape in step_shapes.items():
        if (match := _NAME_AND_UNIT.fullmatch(key)) and _UNIT.fullmatch(match[2]):
            names = None if shape else (match[1],)
            dimensions[key] = Dimensions(names, (match[2],) * math.prod(shape[-1:]))
    return dimensions


def infer_frame_rate(keys: Sequence[str], episodes: Sequence[Episode]) -> float | None:
    """Returns the steps per second of a sample of `episodes`, or None unless it is constant.

    It requires a time column with ISO 8601 times, or with a unit as in 'time_ms' or 'Time (s)'.
    """
    episodes = [episode for episode in episodes if episode.length > 2]
    sample = episodes[:: len(episodes) // _MAX_SAMPLE_EPISODES + 1]
    for key in keys:
        if not (sample and "time" in classify_key(key)):
            continue
        try:
            periods = np.array([_measure_period(key, episode.read(key)) for episode in sample])
        except T2RError:
            continue
        if (np.abs(periods / np.median(periods) - 1) <= _MAX_RATE_DEVIATION).all():
            return float(f"{1 / np.median(periods):.4g}")
    return None


def _measure_period(key: str, times: np.ndarray) -> float:
    """Returns the seconds between steps, or NaN if they are irregular or have no known unit."""
    if times.dtype.hasobject and times.ndim == 1:
        nanoseconds = parse_times(times)
        intervals = np.diff(nanoseconds) * 1e-9 if nanoseconds is not None else None
    else:
        is_numeric = times.ndim == 1 and times.dtype.kind in "if"
        intervals = np.diff(times) * _get_unit_seconds(key) if is_numeric else None
    if intervals is None or not (median := np.median(intervals)) > 0:
        return math.nan
    is_regular = np.abs(intervals - median) <= _MAX_JITTER * median
    return (
        intervals.mean(where=is_regular) if is_regular.mean() >= _MIN_REGULAR_FRACTION else math.nan
    )


def _get_unit_seconds(key: str) -> float:
    match = _NAME_AND_UNIT.fullmatch(key)
    unit = match[2].lower() if match else normalize_name(key).rpartition("_")[2]
    matches = (value for pattern, value in _SECONDS_BY_UNIT.items() if re.fullmatch(pattern, unit))
    return next(matches, math.nan)
