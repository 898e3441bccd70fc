"""How long a rank waits for the others at start-up, and what it says meanwhile."""

import time

from ringway import errors
from ringway.comm.error_messages import warn_still_waiting
from ringway.settings import Settings


class Deadline:
    def __init__(self, rank: int, settings: Settings) -> None:
        self._rank = rank
        self._timeout = settings.timeout
        self._warn_at = settings.warn_after
        self._waited = 0.0
        self._checked = time.monotonic()

    def pause(self, longest: float) -> float:
        """Seconds until the next try: few at first, since most waits are short."""
        return min(0.001 + self._waited / 20, longest)

    def check(self, absent: list[int], detail: str = "") -> None:
        """Warn or raise if the wait has lasted too long. Call it several times a second."""
        before, self._checked = self._checked, time.monotonic()
        self._waited += min(self._checked - before, 1.0)  # longer means that we were suspended
        if self._waited >= self._timeout:
            raise errors.DeadlineError(self._complaint(self._timeout, absent, detail))
        if self._waited >= self._warn_at:
            warn_still_waiting(self._complaint(self._warn_at, absent, detail))
            self._warn_at *= 2

    def _complaint(self, seconds: float, absent: list[int], detail: str) -> str:
        whom = errors.name_ranks(absent)
        text = f"rank {self._rank} has waited {seconds:g} s for {whom} to call ringway.init()"
        return f"{text} ({detail})" if detail else text
