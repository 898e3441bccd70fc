"""The messages between the benchmark harness and a rank: one line of JSON each way per turn."""

from dataclasses import dataclass

IDLE_SECONDS = 3


@dataclass(frozen=True)
class Turn:
    """Time `calls` calls of one operation on `nbytes` of float32."""

    operation: str
    nbytes: int
    calls: int = 1
    check: bool = False


@dataclass(frozen=True)
class Reply:
    """One rank's result for a turn."""

    value: float  # seconds per call; for "idle", the share of a core
    flag_seconds: float | None  # how long a flag took from one core to the other, just before
    wrong: int  # elements
