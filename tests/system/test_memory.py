"""What collectives cost in memory and in CPU time, and arrays past 32-bit sizes.

The tests that need gigabytes are all in this file, so that no two of them run at once.
"""

import gc
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

import ringway
from ringway.units import GiB, MiB
from tests.oracles.numpy_collectives import COLLECTIVES, Call, check_all, variants
from tests.support import forkserver

pytestmark = pytest.mark.slow


def needs_memory(nbytes):
    short = psutil.virtual_memory().available < nbytes
    return pytest.mark.skipif(short, reason=f"needs {nbytes // GiB} GiB of free memory")


@needs_memory(11 * GiB)
def test_collectives_and_messages_over_4_gib():
    """All calls share one job, since allocating the memory takes most of the time."""

    def send_huge(world):
        # The period is odd, so an offset that wraps at 2**32 lands on other values.
        patterns = np.random.default_rng(0).integers(0, 256, (2, MiB + 1), np.uint8)
        rows = np.empty((4097, MiB + 1), np.uint8)
        x = rows.reshape(-1)

        rows[:] = patterns[world.rank]
        world.allreduce(x)
        total = patterns[0] + patterns[1]
        assert all(np.array_equal(row, total) for row in rows)

        if world.rank == 1:
            rows[:] = patterns[1]
        world.broadcast(x, root=1)
        assert all(np.array_equal(row, patterns[1]) for row in rows)

        if world.rank == 0:
            rows[:] = patterns[0]
        world.allgather(rows[-1:] if world.rank else rows[:-1], out=x, counts=[4096, 1])
        assert all(np.array_equal(row, patterns[0]) for row in rows[:-1])
        assert np.array_equal(rows[-1], patterns[1])

        offsets, samples = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, x.size - 1], x[7::MiB].copy()
        for send in (world.send, lambda *to: world.isend(*to).wait()):
            flipped = ~x[offsets]
            if world.rank == 0:
                x[offsets] = flipped
                send(x, 1)
            else:
                x[7::MiB] = ~samples
                assert world.recv(x) == (0, 0, x.size)
                assert np.array_equal(x[offsets], flipped)
                assert np.array_equal(x[7::MiB], samples)

    ringway.spawn(send_huge, 2)


@needs_memory(6 * GiB)
def test_64_ranks_get_the_right_results_within_32_mib_each():
    calls = [*variants(roots=[37], rows=2), Call("allreduce", 70_001, dtype=np.dtype(np.int32))]

    def measure(world):
        def proportional():
            """The proportional set size. Shared pages are divided, so the ranks' sizes add up."""
            with Path("/proc/self/smaps_rollup").open() as lines:
                return next(int(line.split()[1]) * 1024 for line in lines if line[:4] == "Pss:")

        x, out = np.ones((2, MiB), np.float32)
        world.barrier()
        before = proportional()
        groups = [world, world.split(0, -world.rank)]
        groups += [world.split(world.rank % parts) for parts in (2, 8, 32)]
        for group in groups:
            for length in (64, 64 * 256, MiB):
                assert group.allreduce(x[:length], out=out[:length])[-1] == group.size
                group.alltoall(x[:length], out=out[:length])
                group.allgather(x[: length // group.size], out=out[:length])
        world.barrier()
        after = proportional()
        # What the engine had touched before the first figure is in its shared segments.
        segments = sum(m.pss for m in psutil.Process().memory_maps() if "memfd:" in m.path)
        world.barrier()
        check_all(world, calls)
        return after - before, segments

    growth, segments = np.array(forkserver.spawn(measure, 64)).T
    print(f"most growth: {growth.max() / MiB:.1f} MiB")
    assert 0 < segments.max() <= 32 * MiB
    assert growth.max() <= 32 * MiB


def test_a_large_call_needs_no_memory_of_its_size():
    def peak_growth(world):
        def peak():
            with Path("/proc/self/status").open() as lines:
                return next(int(line.split()[1]) * 1024 for line in lines if line[:6] == "VmHWM:")

        x, out = np.ones((2, 48 * MiB), np.float16)
        before = peak()
        world.allreduce(x)
        world.allreduce(memoryview(x.view(np.int16)), "max", out=out.view(np.int16))
        world.scan(x)
        world.reduce_scatter(x, out=out[: len(x) // 3])
        world.alltoall(x, out=out)
        return peak() - before

    for algorithm in ("auto", "ring"):
        assert max(forkserver.spawn(peak_growth, 3, algorithm=algorithm, buffer_memory="4MiB")) < (
            32 * MiB
        )


def test_calls_keep_no_memory_and_no_references():
    def repeat(world):
        def call_all():
            for name in COLLECTIVES:
                for x in arrays:
                    part = out[:2] if name == "scatter" else None
                    Call(name).make(world, x, part)
            with world.split(0) as group:
                group.allreduce(out)

        arrays, out = (np.zeros(4), np.zeros(8)[::2]), np.zeros(50_000)
        for _ in range(50):
            call_all()
        references = [sys.getrefcount(x) for x in (*arrays, out)]
        resident = psutil.Process().memory_info()
        tracemalloc.start()
        for _ in range(200):
            call_all()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 100_000
        assert [sys.getrefcount(x) for x in (*arrays, out)] == references
        assert psutil.Process().memory_info().rss - resident.rss < 16 * MiB

    forkserver.spawn(repeat, 2)


def test_a_rank_that_waits_uses_little_cpu():
    def cpu_while_waiting(world):
        x = np.zeros(4 * MiB, np.float32)
        calls = [world.barrier, lambda: world.allreduce(x)]
        for call in calls:
            call()
        start = time.process_time()
        for call in calls:
            if world.rank == 0:
                time.sleep(1.5)
            call()
        return time.process_time() - start

    assert forkserver.spawn(cpu_while_waiting, 2)[1] < 0.3
