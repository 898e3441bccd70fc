"""`Work`: what an asynchronous call returns to PyTorch."""

import sys
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ringway import _engine, errors
from ringway.comm.operations import Request
from ringway.torch import ddp, future_thread


def advise(error: Exception) -> None:
    """Add to a timeout's message what a PyTorch user can do about it."""
    if isinstance(error, errors.DeadlineError):
        advice = "If that is no fault, pass a longer timeout to init_process_group or new_group."
        error.args = (f"{error}\n{advice}",)


class Started(NamedTuple):
    """A call under way."""

    operation: _engine.Operation
    request: Request[None]


class Work(dist.Work):
    """One or more calls under way. The engine's thread advances them.

    Args:
        untimed: Whether polling never runs into the group's timeout, as for a send or a receive.
    """

    def __init__(
        self, started: Sequence[Started], outputs: Sequence[Tensor], untimed: bool = False
    ) -> None:
        super().__init__()
        self.untimed = untimed
        self.started = started
        self._outputs = list(outputs)
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._promise: Future[list[Tensor]] | None = None  # None once it is completed
        self._future: Future[list[Tensor]] | None = None
        self._polled_since = self._next_check = 0.0

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the calls. They go on after this `timeout`, but not after the group's."""
        if timeout:  # PyTorch passes zero for no timeout.
            deadline = time.monotonic() + timeout.total_seconds()
            for operation, _ in self.started:
                try:
                    operation.wait(max(round(deadline - time.monotonic(), 3), 0))
                except errors.Error:
                    if not operation.poll():
                        raise
        self._finish()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        for operation, request in self.started:
            if not request.done():
                # If there is a future, the future thread checks the timeout.
                if not self.untimed and self._future is None and self._error is None:
                    self._check_timeout(operation)
                return self._error is not None
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        if self.is_completed():
            self._finish()
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        self.wait()
        return self.started[0].operation.status()[0]

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is not None:
                return self._future
            gpus = {tensor.device for tensor in self._outputs if tensor.is_cuda}
            self._promise = Future(devices=list(gpus))
            # For C++, a future has succeeded even after `set_exception`, and DDP crashes on its
            # value. A future whose callback raises has really failed.
            self._future = self._promise.then(lambda promise: promise.value())
        if ddp.is_reducing(sys._getframe().f_back):
            ddp.raise_from_backward(self._future, lambda: self._error)
        # A callback, such as PowerSGD's, may wait for this future on the thread that completes it.
        if self.is_completed() or future_thread.is_this_thread():
            self._finish()
        else:
            future_thread.watch(self._poll)
        return self._future

    def _poll(self, eventfd: int) -> float | None:
        """Complete the future if the calls have ended. This is a `future_thread.Poller`."""
        for operation, _ in self.started:
            if operation.notify(eventfd):
                continue
            if (seconds := self._check_timeout(operation)) is None:
                break
            return seconds
        self._finish()
        return None

    def _check_timeout(self, operation: _engine.Operation) -> float | None:
        """Warn or fail as a wait would by now. Return the seconds to the next check, or None."""
        self._polled_since = self._polled_since or time.monotonic()
        waited = time.monotonic() - self._polled_since
        try:
            if waited >= self._next_check:
                self._next_check = operation.check_timeout(self._next_check)
        except Exception as error:
            self._fail(error)
            return None
        return max(self._next_check - waited, 0)

    def _finish(self) -> None:
        """Wait for the calls to end, and complete the future."""
        if self._error is None:
            try:
                for _, request in self.started:
                    request.wait()
            except Exception as error:
                self._fail(error)
        with self._lock:
            promise, self._promise = self._promise, None
        if promise is None:
            return
        if self._error is None:
            promise.set_result(self._outputs)
        else:
            promise.set_exception(self._error)  # type: ignore[arg-type]

    def _fail(self, error: Exception) -> None:
        advise(error)
        self._error = self._error or error
        for operation, request in self.started:
            operation.abandon()  # Nothing may write to the tensors after the error.
            request.done()  # This releases them.
