"""`ringway.spawn`: the caller's side. `spawned` is the program of its ranks.

The function and the results travel over a private socket, so that nothing is written to disk. A
rank connects twice: saying nothing fetches the task, and anything else delivers its result.
"""

import contextlib
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from ringway import errors
from ringway.control import process, unix
from ringway.launch.job import run_job
from ringway.launch.pickling import pack_task
from ringway.settings import TABLE, load, variable

T = TypeVar("T")


class _Result(NamedTuple):
    pickled: bytes  # what the function returned or raised
    traceback: str | None  # if it raised,
    summary: str = ""  # and then the exception in one line


class RankTraceback(Exception):
    """The traceback of an exception as its rank saw it. It is shown as that exception's cause."""


def spawn(function: Callable[..., T], n: int, /, *args: Any, **settings: Any) -> list[T]:
    """Run `function(world, *args)` on `n` new ranks, and return their results in rank order.

    The function may be defined anywhere, a notebook included. If a rank raises, the first such
    exception is raised here, with that rank's traceback as its cause. Keywords are settings.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, not {n!r}")
    if fixed := settings.keys() & {"rank", "size", "address"}:
        raise TypeError(f"spawn places its ranks itself, and takes no {', '.join(sorted(fixed))}")
    chosen = load(settings, {})
    names = [name for name in settings if name in TABLE and settings[name] is not None]
    variables = {variable(name): str(getattr(chosen, name)) for name in names}
    task = pack_task((function, args))

    name = os.urandom(16).hex()
    program = process.program("ringway.launch.spawn_rank", name)
    with _serving(name, task) as results:
        outcome = run_job(program, n, env=variables, stdin=False)

    if outcome.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.signal is not None:
        signal.raise_signal(outcome.signal)  # it was meant for the caller too
    if outcome.rank in results and results[outcome.rank].traceback is not None:
        raise _revive(outcome.rank, results[outcome.rank])
    if outcome.exit_code != 0:
        text = outcome.summary.removeprefix("ringway: ")
        raise errors.RankFailedError(text, [] if outcome.rank is None else [outcome.rank], text)
    if silent := [rank for rank in range(n) if rank not in results]:
        reason = "exited before the function returned"
        raise errors.RankFailedError(f"{errors.name_ranks(silent)} {reason}", silent, reason)
    return [pickle.loads(results[rank].pickled) for rank in range(n)]


@contextlib.contextmanager
def _serving(name: str, task: bytes) -> Iterator[dict[int, _Result]]:
    results: dict[int, _Result] = {}

    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            with connection.makefile("rb") as stream:
                if stream.peek(1):
                    rank, *result = pickle.load(stream)
                    results[rank] = _Result(*result)
                    return
            connection.sendall(task, socket.MSG_NOSIGNAL)

    def serve() -> None:
        with contextlib.suppress(OSError):  # the listener has been shut down
            while True:
                if connection := unix.accept(listener):
                    answer(connection)

    with unix.listen(unix.local_address(name, "spawn")) as listener:
        server = threading.Thread(target=serve, name="ringway-spawn", daemon=True)
        server.start()
        try:
            yield results
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            server.join()


def _revive(rank: int, result: _Result) -> BaseException:
    assert result.traceback is not None
    try:
        error: BaseException = pickle.loads(result.pickled)
    except Exception:  # many exceptions do not survive pickling
        reason = f"raised {result.summary}"
        error = errors.RankFailedError(f"rank {rank} {reason}", [rank], reason)
    error.__cause__ = RankTraceback(f"on rank {rank}\n{result.traceback.rstrip()}")
    error.add_note(f"Raised on rank {rank}.")
    return error
