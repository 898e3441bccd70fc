"""The thread that keeps the docket, and hears from the launcher.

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
from ringway.comm.membership.manager import Docket, Plea
from ringway.comm.membership.messages import Urge

if TYPE_CHECKING:
    from ringway.comm.group import Group
    from ringway.comm.job import Job


class Secretary:
    def __init__(self, job: "Job") -> None:
        self._job = job
        self._engine = job.engine
        self._docket = Docket(job)
        self._errands: deque[Callable[[], None]] = deque()
        self._stopping = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._bell_lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="ringway-secretary", daemon=True)

    # For other threads

    def start(self) -> None:
        self._engine.subscribe(self._bell)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise OSError(errno.EAGAIN, str(error)) from None

    def await_welcome(self) -> Plea:
        """For a replacement, before `start`."""
        self._docket.await_welcome(plea := Plea())
        return plea

    def register(self, group: "Group") -> None:
        self._docket.register(group)

    def vote(self, group: "Group", round: int, tally: int) -> Plea:
        return self._plead(Plea(round), lambda plea: self._docket.vote(group, plea, round, tally))

    def heal(self, group: "Group") -> Plea:
        return self._plead(Plea(), lambda plea: self._docket.heal(group, plea))

    def urge(self, group: "Group", how: Urge) -> None:
        self._post(lambda: self._docket.urge(group, how))

    def resign(self, group: "Group") -> None:
        identity = group._identity  # so that the errand does not keep the group alive
        self._post(lambda: self._docket.resign(identity))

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

    def _plead(self, plea: Plea, errand: Callable[[Plea], None]) -> Plea:
        self._post(lambda: errand(plea))
        if self._docket.over:  # and so the thread may have ended
            plea.done.set()
        return plea

    def _post(self, errand: Callable[[], None]) -> None:
        self._errands.append(errand)
        self.wake()

    # The thread

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._sleep()
                news = self._engine.take_news()
                # After that: a note may revoke its group, or be about a rank that fenced us.
                self._docket.catch_up()
                self._run_errands()
                self._docket.advance(news)
        except BaseException as error:  # peers must not wait for a rank that cannot answer
            self._job.give_up(f"could not keep track of its groups: {errors.summarize(error)}")
            raise
        finally:
            self._docket.dismiss()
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
        due = self._docket.due
        for ready, _ in poll.poll(None if due is None else max(0, due - time.monotonic()) * 1000):
            if ready == self._bell:
                os.eventfd_read(self._bell)
            else:
                for notice in launcher.notices():
                    self._job.heed(notice)
