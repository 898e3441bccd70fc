"""The thread that keeps the membership manager, and hears from the launcher.

Callers hand it errands, so that a Ctrl-C cannot leave a step half done. It sleeps unless
something has failed, or a group is closed or healed.
"""

import errno
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringway import errors
from ringway.comm.membership.manager import MembershipManager, PendingDecision
from ringway.comm.membership.messages import Urgency

if TYPE_CHECKING:
    from ringway.comm.group import Group
    from ringway.comm.job import Job


class MembershipThread:
    def __init__(self, job: "Job") -> None:
        self._job = job
        self._engine = job.engine
        self._manager = MembershipManager(job)
        self._errands: deque[Callable[[], None]] = deque()
        self._stopping = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._bell_lock = threading.RLock()
        self._thread = threading.Thread(
            target=self._run, name="ringway-membership thread", daemon=True
        )

    # For other threads

    def start(self) -> None:
        self._engine.subscribe(self._bell)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise OSError(errno.EAGAIN, str(error)) from None

    def await_welcome(self) -> PendingDecision:
        """For a replacement, before `start`."""
        self._manager.await_welcome(pending := PendingDecision())
        return pending

    def register(self, group: "Group") -> None:
        self._manager.register(group)

    def vote(self, group: "Group", round: int, tally: int) -> PendingDecision:
        return self._plead(
            PendingDecision(round), lambda pending: self._manager.vote(group, pending, round, tally)
        )

    def heal(self, group: "Group") -> PendingDecision:
        return self._plead(PendingDecision(), lambda pending: self._manager.heal(group, pending))

    def urge(self, group: "Group", how: Urgency) -> None:
        self._post(lambda: self._manager.urge(group, how))

    def resign(self, group: "Group") -> None:
        identity = group._identity  # so that the errand does not keep the group alive
        self._post(lambda: self._manager.resign(identity))

    def wake(self) -> None:
        with self._bell_lock:
            if self._bell >= 0:
                os.eventfd_write(self._bell, 1)

    def stop(self) -> None:
        """Finish the errands, and end."""
        self._post(lambda: setattr(self, "_stopping", True))
        if self._thread.is_alive():
            self._thread.join()
        self._engine.subscribe(-1)
        with self._bell_lock:
            if self._bell >= 0:
                os.close(self._bell)
            self._bell = -1

    def _plead(
        self, pending: PendingDecision, errand: Callable[[PendingDecision], None]
    ) -> PendingDecision:
        self._post(lambda: errand(pending))
        if self._manager.over:  # and so the thread may have ended
            pending.done.set()
        return pending

    def _post(self, errand: Callable[[], None]) -> None:
        self._errands.append(errand)
        self.wake()

    # The thread

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._sleep()
                news = self._engine.take_events()
                # After that: a note may revoke its group, or be about a rank that fenced us.
                self._manager.catch_up()
                self._run_errands()
                self._manager.advance(news)
        except BaseException as error:  # peers must not wait for a rank that cannot answer
            self._job.give_up(f"could not keep track of its groups: {errors.summarize(error)}")
            raise
        finally:
            self._manager.dismiss()
            self._run_errands()

    def _run_errands(self) -> None:
        while self._errands:
            self._errands.popleft()()

    def _sleep(self) -> None:
        launcher = self._job.launcher
        poll = select.poll()
        poll.register(self._bell, select.POLLIN)
        if launcher.listening:
            poll.register(launcher, select.POLLIN)
        due = self._manager.due
        for ready, _ in poll.poll(None if due is None else max(0, due - time.monotonic()) * 1000):
            if ready == self._bell:
                os.eventfd_read(self._bell)
            else:
                for notice in launcher.notices():
                    self._job.heed(notice)
