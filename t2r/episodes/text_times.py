"""Parses timestamps that are stored as text."""

import re

import numpy as np

_TIME = re.compile(
    rb"(?:(\d{4})[-/](\d\d)[-/](\d\d)(?:[T ]|$))?"
    rb"(?:(\d\d?):(\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?:Z|UTC|([-+])(\d\d):?(\d\d)?)?)?"
)
_NANOSECONDS_PER_MINUTE = 60 * 10**9
_NANOSECONDS_PER_DAY = 24 * 60 * _NANOSECONDS_PER_MINUTE


def parse_times(texts: np.ndarray) -> np.ndarray | None:
    """Returns int64 nanoseconds, or None unless each text is an ISO 8601 time or a time of day.

    Times of day continue past midnight.
    """
    local_times = []
    offset_minutes = []
    for text in texts.tolist():
        text = text.encode() if isinstance(text, str) else text
        if not (isinstance(text, bytes) and text and (match := _TIME.fullmatch(text))):
            return None
        year, month, day, hour, minutes, sign, offset_hour, offset_minute = match.groups()
        date = b"-".join([year, month, day]) if year else b"1970-01-01"
        time = b"T%b:%b" % (hour.zfill(2), minutes.replace(b",", b".")) if hour else b""
        local_times.append((date + time).decode())
        offset = 60 * int(offset_hour or 0) + int(offset_minute or 0)
        offset_minutes.append(-offset if sign == b"-" else offset)
    try:
        times = np.array(local_times, "datetime64[ns]").astype(np.int64)
    except ValueError:
        return None
    if all(time.startswith("1970-01-01") for time in local_times):
        is_next_day = np.diff(times, prepend=times[:1]) < -_NANOSECONDS_PER_DAY // 2
        times += is_next_day.cumsum() * _NANOSECONDS_PER_DAY
    return times - np.array(offset_minutes, np.int64) * _NANOSECONDS_PER_MINUTE
