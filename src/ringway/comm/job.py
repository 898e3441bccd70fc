"""This process's part in a job, from `init` to exit."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from typing import Any

from ringway import _engine, errors, settings, wire
from ringway.comm import startup
from ringway.comm.group import Group, group_id
from ringway.comm.identity import Identity, identify
from ringway.comm.meeting import Meeting
from ringway.comm.planner import Planner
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
        try:
            self._join()
        except errors.RankFailedError as error:
            self.blame([rank for rank in error.ranks if rank != self.peer])
            raise
        atexit.register(self._at_exit)
        # A forked child of multiprocessing ends with os._exit, which skips atexit.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self._at_exit, exitpriority=0)

    def _join(self) -> None:
        identity = self._identity
        with contextlib.ExitStack() as stack:
            if identity.size > 1:
                with startup.naming_limits(identity, self.settings):
                    meeting = stack.enter_context(Meeting(identity, self.settings))
            stack.enter_context(startup.naming_limits(identity, self.settings))
            if identity.size > 1:
                self.engine, self._terms = startup.start_together(meeting, identity, self.settings)
            else:
                self.engine, self._terms = startup.start_alone(self.settings)
            try:
                members = tuple(range(identity.size))
                self.world = Group(self, members, group_id("world"), "the world group")
                if identity.size > 1:
                    meeting.exchange(b"")  # nobody uses the world before all have opened it
            except BaseException as error:
                self.engine.stop(errors.summarize(error))
                raise

    def planner(self, members: tuple[int, ...]) -> Planner:
        return Planner(
            members.index(self.peer),
            Placement((0,) * len(members), self._terms.crowded),
            self.settings.algorithm,
            self.settings.reproducible,
            self.settings.single_copy_limit if self._terms.single_copy else 0,
        )

    def last_words(self, peer: int) -> str:
        return self.engine.last_words(peer).decode(errors="replace") or "an exception"

    def silence_allowed(self) -> float:
        return self.settings.heartbeat_timeout

    def blame(self, peers: list[int]) -> None:
        """Tell the launcher that, should this rank now fail, it is not the first cause."""
        if not peers or not self._identity.job:
            return
        with contextlib.suppress(OSError):
            if keeper := wire.connect(wire.local_address(self._identity.job, "keeper")):
                with wire.Channel[None](keeper, None) as channel:
                    channel.send(wire.Blame(self.peer, tuple(peers)))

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

    def _at_exit(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child
        try:
            self.leave(_uncaught_exception())
        except BaseException as error:
            traceback.print_exception(error.with_traceback(None))
            _engine.fail_at_exit()


def _uncaught_exception() -> BaseException | None:
    """What is ending the process. Prompts and debuggers keep exceptions that it survived, too."""
    if hasattr(sys, "ps1"):
        return None
    error = sys.exception()  # multiprocessing finalizes a child while its exception is in flight
    if error is None and (last := getattr(sys, "last_traceback", None)) is not None:
        outermost = last.tb_frame.f_back is None and last.tb_frame.f_code.co_name in _OUTERMOST
        error = sys.last_value if outermost else None
    return None if isinstance(error, SystemExit) else error


_OUTERMOST = ("<module>", "_run_module_as_main")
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
        chosen = settings.load(given)
        if _job is None:
            identity = identify(chosen)
            if identity.job:
                os.environ[settings.JOINED_VARIABLE] = str(os.getpid())
            _job = Job(identity, chosen)
        else:
            _check_unchanged(_job.settings, chosen, [n for n in given if given[n] is not None])
        return _job.world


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
