"""The grace period: how long a job may take to end once it has been asked to."""

from contextlib import suppress

GRACE = 30.0  # seconds
MAX_GRACE = 86_400.0


def grace_seconds(given: float | str) -> float:
    """Seconds, from a number or from text like "90" or "5m". Raises ValueError."""
    with suppress(ValueError, TypeError):
        if isinstance(given, str):
            from ringway.units import parse_duration  # few jobs need it, and all wait for imports

            seconds = parse_duration(given)
        else:
            seconds = given
        if 0 <= seconds <= MAX_GRACE:
            return float(seconds)
    raise ValueError(f"grace={given!r} is not valid; it takes 0 to {MAX_GRACE:g} seconds")
