"""This process's part in a job, from `init` to exit."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ringway import _engine, errors, settings, wire
from ringway.comm import startup
from ringway.comm.group import Group, group_id
from ringway.comm.identity import Identity, identify
from ringway.comm.meeting import Meeting
from ringway.comm.planner import Planner
from ringway.comm.store import Store, identify_through
from ringway.plans import Placement
from ringway.settings import Settings


class Job:
    def __init__(self, identity: Identity, chosen: Settings) -> None:
        self.settings = chosen
        self.peer = identity.rank
        self.groups: list[Group] = []  # the open ones
        self._identity = identity
        self._pid = os.getpid()
        self._leaving_thread: int | None = None
        if identity.size == 1:
            with startup.naming_limits(identity, chosen):
                self.engine, self._terms = startup.start_alone(chosen)
            self._open_world()
        else:
            self._join()
        atexit.register(self._at_exit)
        # Before atexit, Python waits for threads and workers, which may never end. This hook,
        # which concurrent.futures uses too, comes earlier. It is refused once exit has begun.
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(self._leave_if_failed)  # type: ignore[attr-defined]
        if (multiprocessing := sys.modules.get("multiprocessing")) and (
            multiprocessing.parent_process() is not None
        ):
            from multiprocessing.util import Finalize

            Finalize(None, self._at_exit, exitpriority=0)  # forked workers skip atexit

    def _join(self) -> None:
        identity, chosen = self._identity, self.settings
        # The limits are named inside the meeting, so that it passes the advice on.
        with (
            Meeting(identity, chosen, self.blame) as meeting,
            startup.naming_limits(identity, chosen),
        ):
            meeting.open()
            self.engine, self._terms = startup.start_together(meeting, identity, chosen)
            try:
                self._open_world()
                meeting.exchange(b"")  # nobody uses the world before all have opened it
            except BaseException as error:
                self.engine.stop(errors.summarize(error))
                raise

    def _open_world(self) -> None:
        members = tuple(range(self._identity.size))
        self.world = Group(self, members, group_id("world"), "the world group")

    def planner(self, members: tuple[int, ...]) -> Planner:
        return Planner(
            members.index(self.peer),
            Placement((0,) * len(members), self._terms.crowded),
            self.settings.algorithm,
            self.settings.reproducible,
        )

    def blame(self, peers: Iterable[int]) -> None:
        """Tell the launcher that, should this rank now fail, it is not the first cause."""
        others = tuple(peer for peer in peers if peer != self.peer)
        if not others or not self._identity.job:
            return
        with contextlib.suppress(OSError):
            if keeper := wire.connect(wire.local_address(self._identity.job, "keeper")):
                with wire.Channel[None](keeper, None) as channel:
                    channel.send(wire.Blame(self.peer, others))

    def ends_this_thread(self) -> bool:
        """Whether the process is exiting under this thread, which must then be a daemon."""
        return self._leaving_thread not in (None, threading.get_ident())

    def leave(self, error: BaseException | None = None) -> None:
        """Close all groups, or with an `error` fail at once, and stop the engine."""
        if self._leaving_thread is not None:
            return
        self._leaving_thread = threading.get_ident()
        try:
            if error is None:
                # All at once, since a peer may be waiting for us in any of them.
                groups = list(self.groups)
                for group in groups:
                    group._start_closing()
                for group in groups:
                    group._finish_closing()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.engine.stop(None if error is None else errors.summarize(error))

    def _leave_if_failed(self) -> None:
        if self._pid == os.getpid() and (error := _uncaught_exception()) is not None:
            self.leave(error)

    def _at_exit(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child
        try:
            self.leave(_uncaught_exception())
        except BaseException as error:
            traceback.print_exception(error.with_traceback(None))
            _engine.fail_at_exit()


def _uncaught_exception() -> BaseException | None:
    """What is ending the process, if that is an exception."""
    # Prompts, debuggers and test runners also keep there the exceptions that they caught.
    last = getattr(sys, "last_traceback", None)
    if last is None or last.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def _variables() -> dict[str, str]:
    """The environment, less the unknown names that a launcher has already warned about."""
    variables = dict(os.environ)
    if settings.JOB_VARIABLE in variables:
        known = set(map(settings.variable, settings.TABLE))
        with contextlib.suppress(OSError):
            for inherited in os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0"):
                if (name := inherited.partition("=")[0]) not in known:
                    variables.pop(name, None)
    return variables


_lock = threading.Lock()
_job: Job | None = None


def _forget_job() -> None:
    global _lock, _job
    _lock, _job = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_job)


def init(**given: Any) -> Group:
    """Join the job that this process was started in, and return its world group.

    Run alone, or as a child of a rank, the process is a world of one. Later calls return the same
    group. The arguments are settings, which `ringway settings` lists.
    """
    global _job
    with _lock:
        chosen = settings.load(given, _variables() if _job is None else {})
        if _job is None:
            identity = identify(chosen)
            if identity.job:
                os.environ[settings.JOINED_VARIABLE] = str(os.getpid())
            _job = Job(identity, chosen)
        else:
            _check_unchanged(_job.settings, chosen, [n for n in given if given[n] is not None])
        return _job.world


def join_through_store(store: Store, rank: int, size: int, **given: Any) -> Job:
    """A new job of the `size` processes that call this with one store. `given` are settings."""
    chosen = settings.load(given, _variables())
    return Job(identify_through(store, rank, size), chosen)


def leave(error: BaseException | None = None) -> None:
    """Do now what exit would."""
    if _job is not None:
        _job.leave(error)


def _check_unchanged(first: Settings, later: Settings, names: list[str]) -> None:
    for name in names:
        if name in settings.TABLE and getattr(later, name) != getattr(first, name):
            raise ValueError(
                f"{name} is {first.show(name)} since the first call of init(), "
                f"and cannot become {later.show(name)}"
            )
