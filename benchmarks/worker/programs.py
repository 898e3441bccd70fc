"""Times the whole solve of a program in examples/."""

import time
from functools import partial

from benchmarks.worker.adapters import Adapter
from benchmarks.worker.flags import Flags
from benchmarks.worker.protocol import EXAMPLES, Reply, Turn, grid_side


class Program:
    """One example at one size, ready to be timed."""

    def __init__(self, name: str, nbytes: int, adapter: Adapter, flags: Flags) -> None:
        world = adapter.worlds[0]  # in mpi4py plain pickle, which is faster for such small objects
        side = grid_side(nbytes, adapter.size)
        self._solve = partial(adapter.example(name), world, side, EXAMPLES[name])
        self._rank = adapter.rank
        self._flags = flags

    def run(self, turn: Turn) -> Reply:
        flag_seconds = self._flags.exchange_seconds()
        self._flags.sync()
        start = time.perf_counter()
        for _ in range(turn.calls):
            part = self._solve()
        seconds = (time.perf_counter() - start) / turn.calls
        self._flags.sync()  # a rank that is done must not disturb one that is still being timed
        sums = {}
        if turn.check and part.size:
            sums[f"rank {self._rank}"] = [*part.sum(axis=0).tolist(), *part.sum(axis=1).tolist()]
        return Reply(seconds, flag_seconds, 0, sums)
