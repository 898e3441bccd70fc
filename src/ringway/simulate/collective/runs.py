"""One run in a log, and what its figures tell where its header is missing or cut short."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ringway.plans import Collective
from ringway.simulate.collective.operations import bus_factor, collective_named, name_of

_COUNTS = range(2, 1_000_000)  # of ranks

# By whether a row has an operator and a root.
_BY_COLUMNS = {
    (True, False): (Collective.ALLREDUCE, Collective.REDUCE_SCATTER),
    (True, True): (Collective.REDUCE,),
    (False, False): (Collective.ALLGATHER, Collective.ALLTOALL),
    (False, True): (Collective.BROADCAST, Collective.GATHER, Collective.SCATTER),
}


class Place(NamedTuple):
    host: str
    device: int
    group: str | None  # With NCCL_TESTS_SPLIT, each group of ranks runs its own collective.


@dataclass
class Run:
    name: str | None = None
    ranks: int | None = None
    hosts: int | None = None
    inferred: bool = False  # whether `hosts` comes from only some of the ranks
    gpu: str | None = None
    places: dict[int, Place] = field(default_factory=dict)  # of the ranks that it lists
    times: list[tuple[int, float]] = field(default_factory=list)
    columns: tuple[bool, bool] = (False, False)
    factors: tuple[float, float] = (0.0, math.inf)  # between which busbw / algbw lies

    def add_bandwidths(self, algbw: tuple[float, float], busbw: tuple[float, float]) -> None:
        """Each is the least and the most that a row's figure can stand for."""
        if algbw[0] > 0:
            low, high = busbw[0] / algbw[1], busbw[1] / algbw[0]
            self.factors = min(self.factors, (low, high), key=lambda pair: pair[1] - pair[0])

    def operations(self) -> list[str]:
        """What it may be of. Old logs do not say, but their columns tell some apart."""
        if self.name:
            return [self.name]
        possible = _BY_COLUMNS[self.columns]
        fitting = [each for each in possible if self._counts(each)]
        exact = [each for each in fitting if len(self.places) in self._counts(each)]
        return [name_of(each) for each in exact or fitting or possible]

    def settle(self, operation: str) -> None:
        """Works out the numbers of ranks and hosts, as far as the log tells them."""
        if self.ranks:
            return
        listed = max(self.places, default=-1) + 1
        try:
            counts = self._counts(collective_named(operation))
        except ValueError:  # The test is of no collective, such as sendrecv.
            counts = range(0)
        places = list(self.places.values())
        if len({place.group for place in places}) > 1 and len(places) == listed:
            places = [place for place in places if place.group == places[0].group]
            self.ranks = len(places)
        elif counts and listed < counts[0] and (len(counts) < len(_COUNTS)):
            self.ranks = counts[0] if len(counts) == 1 else None
        else:
            self.ranks = listed or None
        if len(places) == self.ranks:
            self.hosts = len({place.host for place in places})
        elif self.ranks == listed:
            self._infer_hosts(listed)

    def _infer_hosts(self, ranks: int) -> None:
        """The last rank has the last GPU of its host, unless each rank sees only its own GPU."""
        gpus = self.places[ranks - 1].device + 1
        if gpus > 1 and all(rank % gpus == place.device for rank, place in self.places.items()):
            self.hosts, self.inferred = ranks // gpus, True

    def _counts(self, collective: Collective) -> range:
        """The numbers of ranks that would give its ratio of busbw to algbw."""
        (low, high), factor = self.factors, partial(bus_factor, collective)
        first = bisect_left(_COUNTS, low, key=factor)
        return _COUNTS[first : bisect_right(_COUNTS, high, key=factor)]
