"""A rank's way out of a group, for `close`, `heal` and exit."""

import threading

from ringway import _engine, errors
from ringway.comm.error_messages import ErrorFormatter
from ringway.comm.requests import PendingRequests


class Closing:
    """In two steps, so that a rank can tell its peers, and wait for them later."""

    def __init__(
        self, handle: _engine.GroupHandle, reporter: ErrorFormatter, outstanding: PendingRequests
    ) -> None:
        self._handle = handle
        self._reporter = reporter
        self._outstanding = outstanding
        self._lock = threading.RLock()  # a signal handler may close the group too
        self._operation: _engine.Operation | None = None

    def start(self) -> None:
        """Threads that heal together all call this."""
        with self._lock:
            if self._operation is None:
                self._operation = self._handle.closing()
                self._operation.start()

    def finish(self, *, heals: bool) -> None:
        """Wait until the group is closed, and raise what the program has not heard of yet.

        Call it once, after `start`. In a job that `heals`, a member may leave calls unanswered.
        """
        assert self._operation is not None
        reported = set(self._reporter.raised)
        try:
            self._operation.run()
        except (errors.MismatchError, errors.DeadlineError) as error:
            if type(error) not in reported:
                raise
        except (errors.Error, MemoryError):
            pass  # a rank that has made its last call need not fail because another did
        finally:
            self._outstanding.sweep()
        mistakes, self._outstanding.mistakes = self._outstanding.mistakes, {}
        for cause, operation in mistakes.items():
            if heals and cause is _engine.Cause.LEFT:
                continue
            try:
                operation.wait(0)
            except errors.Error as error:
                if type(error) not in reported:
                    error.add_note("The program did not wait for this call.")
                    raise
