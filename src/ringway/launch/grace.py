"""The grace period: how long a job may take to end once it has been asked to."""

from contextlib import suppress

GRACE = 30.0  # seconds
MAX_GRACE = 86_400.0


def grace_seconds(given: float | str) -> float:
    """Convert a number, or text like "90" or "5m", to seconds. Raises ValueError."""
    with suppress(ValueError, TypeError):
        if isinstance(given, str):
            from ringway.units import parse_duration  # late, to keep it out of start-up

            seconds = parse_duration(given)
        else:
            seconds = given
        if 0 <= seconds <= MAX_GRACE:
            return float(seconds)
    raise ValueError(f"grace={given!r} is not valid; it takes 0 to {MAX_GRACE:g} seconds")
