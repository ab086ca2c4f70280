"""Capture and review times. A naive time is the local time at the site, as a camera's clock records it."""

import re
from datetime import UTC, datetime

from overflight.core.errors import InputError

_EXIF_DATE_PATTERN = re.compile(r"^(\d{4})[:/](\d\d)[:/](\d\d)")
_SECONDS_PER_DEGREE = 240
_MIN_CAPTURE_YEAR = 2003
"""Unset clocks start on 1 January of 1970, 1980, 2000, 2002 or the year of the firmware."""
_MAX_CLOCK_ERROR_S = 2 * 86_400


def parse_time(text: str) -> datetime:
    """Parse `text` as an ISO 8601 or EXIF date, with an optional time of day and UTC offset."""
    try:
        return datetime.fromisoformat(_EXIF_DATE_PATTERN.sub(r"\1-\2-\3", text.strip()))
    except ValueError:
        raise InputError(
            f"{text!r} is not a time. Write the year first, as in 2026-06-01 or 2026-06-01T14:30."
        ) from None


def to_timestamp(time: datetime, longitude: float) -> float:
    """Return `time` in seconds since the Unix epoch.

    A naive `time` is taken as solar time at `longitude`, in degrees, which is within about 3 hours of the civil time.
    """
    if time.tzinfo:
        return time.timestamp()
    return time.replace(tzinfo=UTC).timestamp() - _SECONDS_PER_DEGREE * longitude


def to_local_seconds(time: datetime, longitude: float) -> float:
    """Return `time` in seconds since midnight of 1 January 1970, by the local time at `longitude` in degrees."""
    if time.tzinfo:
        return time.timestamp() + _SECONDS_PER_DEGREE * longitude
    return time.replace(tzinfo=UTC).timestamp()


def is_plausible_capture_time(time: datetime) -> bool:
    """Return False if `time` comes from a clock that was never set: it is too early, or in the future."""
    is_reset_date = (time.month, time.day, time.hour) == (1, 1, 0) and time.time() != datetime.min.time()
    latest_timestamp = datetime.now(UTC).timestamp() + _MAX_CLOCK_ERROR_S
    return time.year >= _MIN_CAPTURE_YEAR and not is_reset_date and to_timestamp(time, 0) <= latest_timestamp
