"""Keeps the `_engine.Operation`s of the PyTorch backend alive until they end."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from ringway import _engine
from ringway.comm import pinning

T = TypeVar("T", covariant=True)


class Request(Generic[T]):
    """A non-blocking call. Do not touch its arrays until `wait` returns or `done` is true."""

    def __init__(
        self,
        operation: _engine.Operation,
        finish: Callable[[], T],
        pending: "PendingRequests",
        receive: bool,
    ) -> None:
        self._operation = operation
        self._finish: Callable[[], T] | None = finish
        self._pending = pending
        self._receive = receive
        self._lock = threading.RLock()
        self._pin: pinning.Pin | None = None

    def wait(self, timeout: float | None = None) -> T:
        """Wait until the call has ended.

        Args:
            timeout: The longest time to wait, in seconds. None uses the setting `timeout`.

        Returns:
            What the blocking call would return.

        Raises:
            DeadlineError: The time has run out. After this `timeout`, the call is still under way.
            BufferError: A tensor was moved to other memory while the call used it.
            Error: The call has failed, with the error that the blocking call would raise.
        """
        try:
            self._operation.wait(timeout)
        finally:
            if self._pin is not None:
                self._poll()
        if self._pin is not None and self._pin.moved:
            raise BufferError("a tensor was moved, as by share_memory_(), while a call used it")
        with self._lock:
            if self._finish is not None:
                self._result = self._finish()
                self._finish = None
                self._pending.discard(self)
        return self._result

    def done(self) -> bool:
        """Return whether the call has ended, in success or not. Then `wait` does not block."""
        if not self._poll():
            return False
        if self._finish is not None and self._operation.succeeded():
            with contextlib.suppress(BufferError, OverflowError, TypeError):  # `wait` repeats it.
                self.wait()
        return True

    def _poll(self) -> bool:
        """Return whether the engine has finished with the call's arrays, and if so unpin them."""
        over = self._operation.poll()
        if over and self._pin is not None:
            self._pin.release()
        return over


class PendingRequests:
    """Keeps a group's requests, and so their buffers, alive even if the caller drops them."""

    def __init__(self) -> None:
        self._requests: set[Request[Any]] = set()
        self._started = 0  # since the last `release_finished`
        # By cause, the first call that failed through wrong use, in case nobody waits for it.
        self.usage_errors: dict[_engine.Cause, _engine.Operation] = {}

    def start(
        self,
        prepared: tuple[_engine.Operation, Callable[[], T]],
        buffers: Iterable[object] = (),
        *,
        receive: bool = False,
    ) -> Request[T]:
        """Start an operation that uses the caller's `buffers`.

        The function in `prepared` returns the result. It runs only if the program asks for that.
        """
        operation, finish = prepared
        self._started += 1
        if 2 * self._started >= len(self._requests):  # A start then costs two polls on average.
            self.release_finished()
        request = Request(operation, finish, self, receive)
        self._requests.add(request)
        if not operation.start():
            request._pin = pinning.pin(buffers)
        return request

    def discard(self, request: Request[Any]) -> None:
        self._requests.discard(request)

    def release_finished(self) -> int:
        """Drop the requests that have ended, and return the number of those that remain."""
        for request in list(self._requests):
            if request._poll():
                self.discard(request)
                if cause := request._operation.usage_error():
                    self.usage_errors.setdefault(cause, request._operation)
        self._started = 0
        return len(self._requests)
