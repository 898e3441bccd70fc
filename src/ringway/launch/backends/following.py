"""Keeping a node shim on every node that an engine has."""

import time
from collections.abc import Callable, Iterable
from typing import Protocol

from ringway.launch.backends.driver import BackendDriver

TICK = 0.1  # seconds between looks at what an engine has started

_FIRST_PAUSE = 1.0  # seconds before a node is tried again; it doubles while the node shim fails
_LONGEST_PAUSE = 60.0


class Launch(Protocol):
    """Node shims that an engine was asked to start."""

    def is_over(self) -> bool:
        """Tell the backend driver what has happened since the last call."""

    def close(self) -> None: ...


def follow(
    driver: BackendDriver, nodes: Callable[[], Iterable[str]], start: Callable[[str], Launch]
) -> None:
    """Until the backend driver closes. `nodes` gives those that the engine has now."""
    launches: dict[str, Launch] = {}
    started: dict[str, float] = {}
    pauses: dict[str, float] = {}
    due: dict[str, float] = {}
    try:
        while True:
            now = time.monotonic()
            for node in nodes():
                if node not in launches and now >= due.get(node, now):
                    launches[node], started[node] = start(node), now
            for node in [node for node, launch in launches.items() if launch.is_over()]:
                launches.pop(node).close()
                lasted = now - started[node] > _LONGEST_PAUSE
                longer = min(2 * pauses.get(node, 0), _LONGEST_PAUSE)
                pauses[node] = _FIRST_PAUSE if lasted else max(_FIRST_PAUSE, longer)
                due[node] = now + pauses[node]
            if driver.closing.wait(TICK):
                return
    finally:
        for launch in launches.values():
            launch.close()


def attend(driver: BackendDriver, launch: Launch) -> None:
    """Until the backend driver closes."""
    try:
        while not driver.closing.wait(TICK):
            launch.is_over()
    finally:
        launch.close()
