"""What non-blocking calls and receives give back."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from ringway import _engine
from ringway.comm import pinning

T = TypeVar("T", covariant=True)


class Status(NamedTuple):
    """What a receive got."""

    source: int
    tag: int
    nbytes: int


Status.__module__ = "ringway"
_engine.set_status_type(Status)


def _check_timeout(timeout: float) -> None:
    if not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout={timeout!r} is not a number of seconds")


class Request(Generic[T]):
    """A call that is under way. Leave its arrays alone until `wait` or `done` says it is over."""

    __module__ = "ringway"

    def __init__(
        self,
        operation: _engine.Operation,
        finish: Callable[[], T],
        owner: "PendingRequests",
        receive: bool,
    ) -> None:
        self._operation = operation
        self._finish: Callable[[], T] | None = finish
        self._owner = owner
        self._receive = receive
        self._lock = threading.RLock()
        self._pin: pinning.Pin | None = None

    def wait(self, timeout: float | None = None) -> T:
        """The call's result, or its error. After a DeadlineError the call is still under way."""
        if timeout is not None:
            _check_timeout(timeout)
        try:
            self._operation.wait(timeout)
        finally:
            if self._pin is not None:
                self._is_over()
        if self._pin is not None and self._pin.moved:
            raise BufferError("a tensor was moved, as by share_memory_(), while a call used it")
        with self._lock:
            if self._finish is not None:
                self._result = self._finish()
                self._finish = None
                self._owner.discard(self)
        return self._result

    def done(self) -> bool:
        """Whether the call has ended, in success or not. Then `wait` returns or raises at once."""
        if not self._is_over():
            return False
        if self._finish is not None and self._operation.succeeded():
            with contextlib.suppress(BufferError, OverflowError, TypeError):  # `wait` raises again
                self.wait()
        return True

    def _is_over(self) -> bool:
        """Whether the engine has done with the call's arrays."""
        over = self._operation.poll()
        if over and self._pin is not None:
            self._pin.release()
        return over

    def cancel(self) -> bool:
        """Take back a receive that has no message yet, and say whether that worked."""
        if not self._receive:
            raise TypeError("only a receive can be cancelled")
        return self._operation.cancel() and self._is_over()

    def __await__(self) -> Generator[Any, None, T]:
        if not self._operation.poll():
            from ringway.comm.awaiting import until_done  # asyncio is slow to import

            yield from until_done(self._operation).__await__()
        return self.wait()


class PendingRequests:
    """Keeps a group's requests, and so their buffers, alive even if the caller drops them."""

    def __init__(self) -> None:
        self._requests: set[Request[Any]] = set()
        self._started = 0  # since the last sweep
        # The first call of each kind that has failed by a mistake, in case nobody waits for it.
        self.mistakes: dict[_engine.Cause, _engine.Operation] = {}

    def start(
        self,
        prepared: tuple[_engine.Operation, Callable[[], T]],
        buffers: Iterable[object] = (),
        *,
        receive: bool = False,
    ) -> Request[T]:
        """Start an operation that uses these buffers of the caller's.

        Its function gives the result, and is called only if the program asks for that.
        """
        operation, finish = prepared
        self._started += 1
        if 2 * self._started >= len(self._requests):  # so a start costs two polls, on average
            self.sweep()
        request = Request(operation, finish, self, receive)
        self._requests.add(request)
        if not operation.start():
            request._pin = pinning.pin(buffers)
        return request

    def discard(self, request: Request[Any]) -> None:
        self._requests.discard(request)

    def sweep(self) -> int:
        """Let go of the requests that are done, and count the rest."""
        for request in list(self._requests):
            if request._is_over():
                self.discard(request)
                if cause := request._operation.usage_error():
                    self.mistakes.setdefault(cause, request._operation)
        self._started = 0
        return len(self._requests)
