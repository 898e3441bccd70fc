"""Every call at random, on overlapping groups that come and go.

    pytest tests/system/test_stress.py --stress-seconds 600 --stress-seed 7

All ranks draw the same sequence of calls, and each makes those of the groups that it is in, so no
wait can be circular. Whether a rank blocks, how and when it waits, and where it pauses are its own
draws. Every rank can compute every rank's input, and so checks every value.
"""

import asyncio
import random
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import ringway
from ringway.units import MiB
from tests.support.ranks import TIMEOUT, descriptors, memory_in_use, until

pytestmark = pytest.mark.slow

JOBS = {
    "2 ranks": (2, {}),
    "5 ranks": (5, {}),
    "3 ranks, small buffers": (
        3,
        {"buffer_memory": "1MiB", "eager_limit": "4KiB", "single_copy_limit": 0},
    ),
}
MAX_GROUPS = 6
MAX_PENDING = 12
LONGEST = 1 << 18  # elements
OPS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "xor": np.bitwise_xor}


class Subgroup(NamedTuple):
    members: tuple[int, ...]
    group: ringway.Group | None  # None on the ranks outside it


def equal(got, expected):
    if isinstance(expected, list):
        return len(got) == len(expected) and all(map(equal, got, expected))
    if isinstance(expected, np.ndarray):
        return got.dtype == expected.dtype and np.array_equal(got, expected)
    return got == expected


class Call:
    """One call's arguments, the same on all members of `group`.

    A method that is named after a call returns its arguments, its keywords and its result.
    """

    def __init__(self, group, seed, noise):
        self.draw = draw = random.Random(seed)
        self.rank, self.ranks = group.rank, range(group.size)
        self.root = draw.choice(self.ranks)
        self.is_root = self.rank == self.root
        dtype = draw.choice(list(noise))
        self.op = draw.choice([op for op in OPS if op != "xor" or "int" in dtype])
        self.length = int(LONGEST ** draw.random()) - 1
        self.noise = noise[dtype]
        self.uneven = draw.random() < 0.5

    def values(self, length):
        start = self.draw.randrange(len(self.noise) - length)
        return self.noise[start : start + length].copy()

    def inputs(self):
        return [self.values(self.length) for _ in self.ranks]

    def parts(self):
        most = self.length // len(self.ranks)
        return [
            self.values(self.draw.randint(0, most) if self.uneven else most) for _ in self.ranks
        ]

    def counts(self, parts, name="counts"):
        return {name: [len(part) for part in parts]} if self.uneven else {}

    def combine(self, inputs):
        return OPS[self.op].reduce(inputs, dtype=self.noise.dtype)

    def barrier(self):
        return (), {}, None

    def allreduce(self):
        inputs = self.inputs()
        out = np.empty(2 * self.length, self.noise.dtype)[::2] if self.uneven else None
        return (inputs[self.rank], self.op), {"out": out}, self.combine(inputs)

    def reduce(self):
        inputs = self.inputs()
        result = self.combine(inputs) if self.is_root else None
        return (inputs[self.rank], self.root, self.op), {}, result

    def scan(self):
        inputs, exclusive = self.inputs(), self.op in ("sum", "xor") and self.uneven
        before = [0 * inputs[0], *inputs[: self.rank]] if exclusive else inputs[: self.rank + 1]
        return (inputs[self.rank], self.op), {"exclusive": exclusive}, self.combine(before)

    def broadcast(self):
        inputs = self.inputs()
        return (inputs[self.rank], self.root), {}, inputs[self.root].copy()

    def allgather(self):
        parts = self.parts()
        join = np.concatenate if self.uneven else np.stack
        return (parts[self.rank],), self.counts(parts), join(parts)

    def gather(self):
        (own,), counts, result = self.allgather()
        return (own, self.root), counts, result if self.is_root else None

    def scatter(self):
        parts = self.parts()
        x, own = np.concatenate(parts) if self.is_root else None, parts[self.rank]
        return (x, self.root), {"out": np.empty_like(own), **self.counts(parts)}, own

    def reduce_scatter(self):
        parts = self.parts()
        inputs = [[self.values(len(part)) for part in parts] for _ in self.ranks]
        result = self.combine([each[self.rank] for each in inputs])
        return (np.concatenate(inputs[self.rank]), self.op), self.counts(parts), result

    def alltoall(self):
        table = [self.parts() for _ in self.ranks]
        sent, received = table[self.rank], [parts[self.rank] for parts in table]
        counts = self.counts(sent, "send_counts")
        if self.draw.random() < 0.5:
            counts |= self.counts(received, "recv_counts")
        return (np.concatenate(sent),), counts, np.concatenate(received)

    def objects(self):
        return [[rank, part] for rank, part in enumerate(self.parts())]

    def broadcast_object(self):
        objs = self.objects()
        return (objs[self.rank], self.root), {}, objs[self.root]

    def allgather_object(self):
        objs = self.objects()
        return (objs[self.rank],), {}, objs

    def gather_object(self):
        objs = self.objects()
        return (objs[self.rank], self.root), {}, objs if self.is_root else None

    def scatter_object(self):
        objs = self.objects()
        return (objs if self.is_root else None, self.root), {}, objs[self.rank]


COLLECTIVES = [name for name in vars(Call) if name[0] != "_" and hasattr(ringway.Group, name)]


class Stress:
    def __init__(self, world, seed):
        self.world = world
        self.shared = random.Random(seed)
        self.own = random.Random(f"{seed} {world.rank}")
        self.subgroups = [Subgroup(world.members, world)]
        self.pending = []  # requests, each with the check of its result
        self.loop = asyncio.new_event_loop()
        self.steps = 0
        # Small integers, whose sums are exact in any order.
        numbers = np.random.default_rng(seed).integers(0, 100, 2 * LONGEST)
        dtypes = ("uint8", "int32", "int64", "float32", "float64")
        self.noise = {dtype: numbers.astype(dtype) for dtype in dtypes}

    def run(self, seconds):
        end = time.monotonic() + seconds
        while self.world.allreduce(int(time.monotonic() < end), "min"):
            for _ in range(100):
                self.step()
        while len(self.subgroups) > 1:
            self.close(self.subgroups[-1])
        self.finish_pending(0)
        self.world.barrier()
        return memory_in_use(), descriptors()

    def step(self):
        self.steps += 1
        subgroup, chance = self.shared.choice(self.subgroups), self.shared.random()
        seed = self.shared.getrandbits(64)
        if self.own.random() < 0.02:
            time.sleep(0.005 * self.own.random() ** 3)
        if chance < 0.02 and len(self.subgroups) < MAX_GROUPS:
            self.split(subgroup)
        elif chance < 0.03 and subgroup is not self.subgroups[0]:
            self.close(subgroup)
        elif subgroup.group is not None:
            call = Call(subgroup.group, seed, self.noise)
            kinds = [self.collective] * 4 + [self.messages, self.exchange, self.object]
            call.draw.choice(kinds)(subgroup.group, call)
        self.finish_pending(
            self.own.randint(0, MAX_PENDING) if self.own.random() < 0.2 else MAX_PENDING
        )

    def split(self, subgroup):
        colors = {member: self.shared.choice([None, 0, 0, 0, 1]) for member in subgroup.members}
        keys = {member: self.shared.randrange(3) for member in subgroup.members}
        me = self.world.rank
        group = subgroup.group.split(colors[me], keys[me]) if subgroup.group else None
        for color in (0, 1):
            if members := tuple(sorted((m for m in colors if colors[m] == color), key=keys.get)):
                assert me not in members or group.members == members
                self.subgroups.append(Subgroup(members, group if me in members else None))

    def close(self, subgroup):
        self.subgroups = [other for other in self.subgroups if other is not subgroup]
        if subgroup.group is not None:
            self.finish_pending(0)
            subgroup.group.close()

    def make(self, group, name, args, keywords, expected, *, then=None):
        """Make a call, blocking or not, and see to it that its result is checked."""
        where = f"{name} in step {self.steps} on {group}"

        def check(result):
            assert equal(result, expected), where
            assert then is None or then(), where

        if hasattr(group, "i" + name) and self.own.random() < 0.5:
            self.pending.append((getattr(group, "i" + name)(*args, **keywords), check))
        else:
            check(getattr(group, name)(*args, **keywords))

    def finish_pending(self, keep):
        while len(self.pending) > keep:
            request, check = self.pending.pop(self.own.randrange(len(self.pending)))
            chance = self.own.random()
            if chance < 0.1:
                check(self.loop.run_until_complete(request))
                continue
            if chance < 0.12:
                until(request.done)
            elif chance < 0.2:
                try:
                    request.wait(0.0001)
                except ringway.DeadlineError:
                    self.pending.append((request, check))
                    continue
            check(request.wait())

    def collective(self, group, call):
        name = call.draw.choice(COLLECTIVES)
        self.make(group, name, *getattr(call, name)())

    def wanted(self, source, tag):
        """With both wildcards, a receive could take the message of a later step."""
        return self.own.choice([(source, tag), (None, tag), (source, None)])

    def messages(self, group, call):
        source, dest, tag = call.root, call.draw.choice(call.ranks), self.steps
        for sent in call.parts():
            if group.rank == source:
                self.make(group, "send", (sent, dest, tag), {}, None)
            if group.rank == dest:
                got = np.zeros_like(sent)
                if self.own.random() < 0.1:
                    assert group.irecv(got, source, 0).cancel()  # no step has that tag
                status, arrived = (source, tag, sent.nbytes), partial(equal, got, sent)
                self.make(group, "recv", (got, *self.wanted(source, tag)), {}, status, then=arrived)

    def exchange(self, group, call):
        inputs, tag = call.inputs(), self.steps
        dest, source = (group.rank + call.root) % group.size, (group.rank - call.root) % group.size
        got = np.zeros_like(inputs[source])
        args, arrived = (
            (inputs[group.rank], dest, got, source, tag),
            partial(equal, got, inputs[source]),
        )
        self.make(group, "sendrecv", args, {}, (source, tag, got.nbytes), then=arrived)

    def object(self, group, call):
        source, dest, tag = call.root, call.draw.choice(call.ranks), self.steps
        obj = call.objects()
        if group.rank == source:
            group.send_object(obj, dest, tag)
        if group.rank == dest:
            self.make(group, "recv_object", self.wanted(source, tag), {}, obj)


def run(world, seed, seconds):
    stress = Stress(world, seed)
    warm = stress.run(seconds / 3)
    end = stress.run(seconds * 2 / 3)
    return stress.steps, end[0] - warm[0], end[1] - warm[1]


@pytest.mark.timeout(0)  # it runs as long as it is told to, and a hang raises DeadlineError
@pytest.mark.parametrize("job", JOBS)
def test_stress(job, pytestconfig):
    n, settings = JOBS[job]
    seed, seconds = pytestconfig.getoption("stress_seed"), pytestconfig.getoption("stress_seconds")
    results = ringway.spawn(run, n, seed, seconds / len(JOBS), timeout=TIMEOUT, **settings)
    steps, memory_growth, descriptor_growth = zip(*results, strict=True)
    print(f"seed {seed}: {steps[0]} steps; memory grew by {max(memory_growth) / MiB:.1f} MiB")
    assert steps[0] > 0
    assert max(memory_growth) < 8 * MiB
    assert descriptor_growth == (0,) * n
