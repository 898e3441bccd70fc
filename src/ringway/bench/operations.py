"""The operations that can be measured."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Operation:
    """How an operation's size and bus bandwidth are counted."""

    # Turns size per time into the rate of a rank's link, which compares across rank counts.
    bus_factor: Callable[[int], float] = lambda ranks: 1.0
    reduces: bool = False
    divided: bool = False  # whether the size is that of all ranks' parts together


def _all_but_own(ranks: int) -> float:
    return (ranks - 1) / ranks


OPERATIONS = {
    "allreduce": Operation(lambda ranks: 2 * _all_but_own(ranks), reduces=True),
    "reduce": Operation(reduces=True),
    "scan": Operation(reduces=True),
    "broadcast": Operation(),
    "allgather": Operation(_all_but_own, divided=True),
    "gather": Operation(_all_but_own, divided=True),
    "scatter": Operation(_all_but_own, divided=True),
    "reduce-scatter": Operation(_all_but_own, reduces=True, divided=True),
    "alltoall": Operation(_all_but_own, divided=True),
    "barrier": Operation(),
    "sendrecv": Operation(),
}
