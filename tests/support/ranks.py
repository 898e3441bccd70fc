"""Helpers for the tests of messages, requests, objects, groups and threads."""

import ctypes
import gc
import time
from pathlib import Path

import numpy as np

from tests.support import forkserver

TIMEOUT = 60  # seconds; only a failing test waits that long


def on_ranks(n, *checks, spawn=forkserver.spawn, **settings):
    """Run the checks on all ranks of one job, with a barrier after each. A hang is an error."""

    def run(world):
        for check in checks:
            check(world)
            world.barrier()
        return world.rank

    assert spawn(run, n, **{"timeout": TIMEOUT, **settings}) == list(range(n))


def pattern(nbytes, seed=0):
    """Bytes whose period is prime, so that a misplaced chunk shows."""
    period = np.random.default_rng(seed).integers(0, 256, 4099, np.uint8)
    return np.tile(period, nbytes // len(period) + 1)[:nbytes]


def until(condition):
    """Sleep until `condition` holds."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.002)


def memory(field):
    """One of this process's figures in /proc, such as RssAnon, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field + ":"))


def memory_in_use():
    """This process's private memory, without what the allocator keeps for reuse."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return memory("RssAnon")


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))
