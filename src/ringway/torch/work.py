"""What an asynchronous call gives back."""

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
from ringway.comm.requests import Request
from ringway.torch import ddp, future_thread


def advise(error: Exception) -> None:
    """Add to an error what a user of PyTorch can do about it."""
    if isinstance(error, errors.DeadlineError):
        advice = "If that is no fault, pass a longer timeout to init_process_group or new_group."
        error.args = (f"{error}\n{advice}",)


class Started(NamedTuple):
    operation: _engine.Operation
    request: Request[None]


class Work(dist.Work):
    """Calls under way, which the engine's thread advances."""

    def __init__(
        self, started: Sequence[Started], outputs: Sequence[Tensor], may_idle: bool = False
    ) -> None:
        """With `may_idle`, as for a message, polling does not count toward the group's timeout."""
        super().__init__()
        self.may_idle = may_idle
        self.started = started
        self._outputs = list(outputs)
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._promise: Future[list[Tensor]] | None = None  # until it is kept
        self._future: Future[list[Tensor]] | None = None
        self._watched_since = self._patience = 0.0

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout` of its own the call goes on. After the group's, it is given up."""
        if timeout:  # PyTorch writes "none" as zero
            deadline = time.monotonic() + timeout.total_seconds()
            for operation, _ in self.started:
                try:
                    operation.wait(max(round(deadline - time.monotonic(), 3), 0))
                except errors.Error:
                    if not operation.poll():
                        raise
        self._conclude()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        for operation, request in self.started:
            if not request.done():
                # With a future, its thread keeps the time.
                if not self.may_idle and self._future is None and self._error is None:
                    self._keep_time(operation)
                return self._error is not None
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        if self.is_completed():
            self._conclude()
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
            # To C++, a future with `set_exception` has succeeded, and DDP crashes on its value.
            # One whose callback raises has really failed.
            self._future = self._promise.then(lambda promise: promise.value())
        if ddp.is_reducing(sys._getframe().f_back):
            ddp.raise_from_backward(self._future, lambda: self._error)
        # A callback may wait for this future, as PowerSGD's do, on the thread that would keep it.
        if self.is_completed() or future_thread.is_this_thread():
            self._conclude()
        else:
            future_thread.watch(self._attend)
        return self._future

    def _attend(self, eventfd: int) -> float | None:
        """Keep the promise if the calls are over, or else say in how many seconds to look again."""
        for operation, _ in self.started:
            if operation.notify(eventfd):
                continue
            if (seconds := self._keep_time(operation)) is None:
                break
            return seconds
        self._conclude()
        return None

    def _keep_time(self, operation: _engine.Operation) -> float | None:
        """Warn or fail as a wait would by now. Unless it fails, say when that is next due."""
        self._watched_since = self._watched_since or time.monotonic()
        waited = time.monotonic() - self._watched_since
        try:
            if waited >= self._patience:
                self._patience = operation.check_timeout(self._patience)
        except Exception as error:
            self._fail(error)
            return None
        return max(self._patience - waited, 0)

    def _conclude(self) -> None:
        """Wait for the end, and tell the future of it."""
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
            operation.abandon()  # so that nothing writes to the tensors after the error
            request.done()  # which lets go of them
