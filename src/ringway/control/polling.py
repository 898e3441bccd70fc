"""Waiting for a condition that has no event to wait on."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(condition: Callable[[], T], timeout: float, max_interval: float = 0.02) -> T:
    """Call `condition` until its result is true or `timeout` seconds pass. Return its last result.

    The condition is called at least once. The timeout may be infinite.
    """
    started = time.monotonic()
    while not (result := condition()) and (waited := time.monotonic() - started) < timeout:
        time.sleep(min(interval(waited, max_interval), timeout - waited))
    return result


def interval(waited: float, longest: float) -> float:
    """The seconds until the next try. They are few at first, since most waits are short."""
    return min(0.001 + waited / 20, longest)
