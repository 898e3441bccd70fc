"""The collectives' names, as ringway and nccl-tests spell them, and their bus bandwidth."""

import re

from ringway.plans import Collective

_BY_LETTERS = {collective.name.lower().replace("_", ""): collective for collective in Collective}


def name_of(collective: Collective) -> str:
    return collective.name.lower().replace("_", "-")


def spelled(text: str) -> str:
    """Return our name for "all_gather_perf" or "ReduceScatter". Other tests keep their own."""
    letters = re.sub(r"perf(mpi)?$", "", re.sub(r"[-_ ]", "", text.lower()))
    return name_of(_BY_LETTERS[letters]) if letters in _BY_LETTERS else letters


def collective_named(text: str) -> Collective:
    try:
        return _BY_LETTERS[spelled(text).replace("-", "")]
    except KeyError:
        names = ", ".join(map(name_of, Collective))
        raise ValueError(f"{text!r} is not a collective; use one of {names}") from None


def bus_factor(collective: Collective, ranks: int) -> float:
    """Return the ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it."""
    match collective:
        case Collective.ALLREDUCE:
            return 2 * (ranks - 1) / ranks
        case (
            Collective.ALLGATHER
            | Collective.REDUCE_SCATTER
            | Collective.ALLTOALL
            | Collective.GATHER
            | Collective.SCATTER
        ):
            return (ranks - 1) / ranks
        case _:
            return 1.0
