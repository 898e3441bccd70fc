"""One job's graces and pauses, on a clock that stands still while the job is suspended."""

import time

from ringway.control.loop import Callback


class Timers:
    def __init__(self) -> None:
        self._due: list[tuple[float, Callback]] = []
        self._paused_at: float | None = None

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    def after(self, delay: float, callback: Callback) -> None:
        self._due.append(((self._paused_at or time.monotonic()) + delay, callback))
        self._due.sort(key=lambda timer: timer[0])

    def remaining(self) -> float | None:
        """Seconds until `run_next` has something to do."""
        return self._due[0][0] - time.monotonic() if self._due and not self.paused else None

    def run_next(self) -> None:
        """At most one, so that the loop gets a turn in between."""
        if (remaining := self.remaining()) is not None and remaining <= 0:
            self._due.pop(0)[1]()

    def pause(self) -> None:
        self._paused_at = self._paused_at or time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            lost = time.monotonic() - self._paused_at
            self._due = [(at + lost, callback) for at, callback in self._due]
            self._paused_at = None
