"""The timed loops, which are the same for every library."""

import time
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from benchmarks.worker.adapters import Adapter
from benchmarks.worker.buffers import Buffers, most_calls
from benchmarks.worker.flags import Flags
from benchmarks.worker.protocol import Reply, Turn

BACK_TO_BACK = """
def loop(calls, {names}):
    start = clock()
    for _ in repeat(None, calls):
        {call}
    return clock() - start
"""

# The ranks sync after rewriting, or the wait for the slower writer would count as the call's time.
REWRITING = """
def loop(calls, {names}):
    spent = 0.0
    for _ in repeat(None, calls):
        copyto(array, source)
        sync()
        start = clock()
        {call}
        spent += clock() - start
    return spent
"""


def compile_loop(template: str, call: str, names: dict[str, Any]) -> Callable[[int], float]:
    """Compile a function that repeats a call and returns the seconds. `names` become its locals."""
    scope: dict[str, Any] = names | {"clock": time.perf_counter, "repeat": repeat}
    parameters = ", ".join(f"{name}={name}" for name in scope)
    exec(template.format(names=parameters, call=call), scope)
    loop: Callable[[int], float] = scope["loop"]
    return loop


class Case:
    """One operation at one size, ready to be timed."""

    def __init__(self, operation: str, nbytes: int, adapter: Adapter, flags: Flags) -> None:
        self._rewrites = operation == "rewrite"
        operation = "allreduce" if self._rewrites else operation
        self._flags = flags
        self._batch = most_calls(adapter.size)
        self._buffers = buffers = Buffers(operation, nbytes, adapter.rank, adapter.size)

        if operation == "message":
            steps = [adapter.calls["send"], adapter.calls["recv"]]
            steps = steps[::-1] if adapter.rank % 2 else steps
        else:
            steps = [adapter.calls[operation]]
        self._steps = len(steps)  # a round trip counts as two messages
        names = adapter.names | {
            "x": adapter.wrap(buffers.x),
            "out": adapter.wrap(buffers.out),
            "peer": adapter.rank ^ 1,
            "array": buffers.x,
            "source": buffers.source,
            "copyto": np.copyto,
            "sync": flags.sync,
        }
        template = REWRITING if self._rewrites else BACK_TO_BACK
        self._loop = compile_loop(template, "; ".join(steps), names)

    def run(self, turn: Turn) -> Reply:
        flag_seconds = self._flags.exchange_seconds()
        batches = -(-turn.calls // self._batch)
        calls = turn.calls // batches
        spent = sum(self._time_batch(calls, reset=turn.check) for _ in range(batches))
        self._flags.sync()  # a rank that is done must not disturb one that is still being timed
        wrong = self._buffers.count_wrong(1 if self._rewrites else calls + 1) if turn.check else 0
        return Reply(spent / (batches * calls * self._steps), flag_seconds, wrong)

    def _time_batch(self, calls: int, *, reset: bool) -> float:
        if reset or (self._buffers.accumulates and not self._rewrites):
            self._buffers.reset()
        self._flags.sync()
        self._loop(1)  # the other libraries' turns have emptied the caches
        self._flags.sync()
        return self._loop(calls)


def idle_share(adapter: Adapter, seconds: float) -> float:
    """Return the share of a core that this rank uses, on all threads, while it waits for rank 0."""
    barrier = compile_loop(BACK_TO_BACK, adapter.calls["barrier"], adapter.names)
    barrier(1)
    if adapter.rank == 0:
        time.sleep(seconds)
    start = time.process_time()
    waited = barrier(1)
    return 0.0 if adapter.rank == 0 else (time.process_time() - start) / waited
