"""This process's part in a job, from `init` to exit."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ringway import errors, log
from ringway.comm import user_signals
from ringway.comm.agent_client import AgentClient, Notice
from ringway.comm.bootstrap import children, startup
from ringway.comm.bootstrap.ancestry import inherited_variables
from ringway.comm.bootstrap.identity import ALONE, Identity, agents_job, by_store, identify
from ringway.comm.bootstrap.rendezvous import Rendezvous
from ringway.comm.exit_hooks import ExitHook
from ringway.comm.group import Group
from ringway.comm.membership.calls import await_admission
from ringway.comm.membership.peers import PeerTable
from ringway.comm.membership.thread import MembershipThread
from ringway.comm.planner import Planner
from ringway.comm.subgroups import group_id
from ringway.control import claims, messages
from ringway.plans import Placement
from ringway.settings import GPUS_VARIABLE, JOB_VARIABLE, TABLE, Settings, load, variable

if TYPE_CHECKING:
    from ringway.comm.bootstrap.store import Store


class Job:
    def __init__(self, identity: Identity, chosen: Settings, launcher: AgentClient) -> None:
        _check_interfaces(chosen)
        if chosen.log == "debug":
            log.enable()
        if JOB_VARIABLE in os.environ:
            user_signals.hold_instead_of_ignoring()
        self.settings = chosen
        self.launcher = launcher
        self.rank = self.peer = identity.rank
        self.groups: list[Group] = []  # the open ones
        self.directory = PeerTable(identity.size)
        self.unfit = ""  # why this rank has had to leave; it completes "rank 3 ..."
        self.expects_failures = bool(
            launcher.incarnation
        )  # or once it has called `agree` or `heal`
        self._identity = identity
        self._leaving_thread: int | None = None
        if identity.size == 1:
            with startup.naming_limits(identity, chosen):
                self.engine, self._terms = startup.start_alone(chosen)
                with self._starting():
                    self._open_first_world()
        elif launcher.spares and launcher.incarnation:
            self._join_late()
        else:
            self._join()
        self._farewell = ExitHook(self.leave)

    def _join(self) -> None:
        identity, chosen = self._identity, self.settings
        # The limits are named inside the rendezvous, so that it passes the advice on.
        with (
            Rendezvous(identity, chosen, self.blame) as rendezvous,
            startup.naming_limits(identity, chosen, self.launcher.spares),
        ):
            rendezvous.open()
            self.engine, self._terms = startup.start_together(
                rendezvous, identity, chosen, self.launcher
            )
            with self._starting():
                self._open_first_world()
                startup.await_watch(self.engine, self._terms, identity.rank)
                rendezvous.exchange(b"")  # nobody uses the world before all have opened it

    def _join_late(self) -> None:
        with startup.naming_limits(self._identity, self.settings, self.launcher.spares):
            self.engine, self._terms, process_id = startup.start_late(
                self.rank, self.settings, self.launcher
            )
            self.peer = process_id.peer
            self.directory.enter(process_id)
            with self._starting():
                arrival = self.membership_thread.await_welcome()
                self.membership_thread.start()
                self.launcher.send(messages.Ready(process_id))
                await_admission(self, arrival)
                self.launcher.send(messages.Joined(process_id))

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """For what remains to be done once the engine runs, and peers can see a failure."""
        try:
            self.launcher.listen()
            self.membership_thread = MembershipThread(self)
            yield
        except BaseException as error:
            self._stop(error)
            raise

    def _open_first_world(self) -> None:
        self.open_world(tuple(range(self._identity.size)), group_id("world"))
        self.membership_thread.start()

    def open_world(
        self, peers: tuple[int, ...], identity: int, joined: Sequence[int] = ()
    ) -> Group:
        self.world = Group(self, peers, identity, "the world group", joined=joined, is_world=True)
        return self.world

    def welcome(self, process_ids: Iterable[messages.ProcessId]) -> None:
        """Have the engine reach and watch these processes, if it does not yet."""
        for process_id in process_ids:
            self.directory.enter(process_id)
            self.engine.add_peer(process_id.peer, process_id.port)

    # Where it runs

    @property
    def host_of(self) -> tuple[int, ...]:
        """For each peer, the number of its host."""
        return self._terms.host_of

    @cached_property
    def gpus(self) -> tuple[int, ...]:
        """The CUDA indices that `ringway run` gave, or else the one that torchrun's scripts use."""
        if given := os.environ.get(GPUS_VARIABLE):
            cards = tuple(map(int, given.split(",")))
            if (
                self.settings.size == 1 < self._identity.size
            ):  # they were given to an inner launcher
                return (cards[self.world.local_rank % len(cards)],)
            return cards
        if JOB_VARIABLE in os.environ or self._identity is ALONE:
            return ()
        from ringway import nvml

        count = len(nvml.survey(os.environ, self.settings.health_deadline).gpus)
        local_rank = int(os.environ.get("LOCAL_RANK", self.world.local_rank))
        return (local_rank % count,) if count else ()

    @property
    def single_copy(self) -> bool:
        """Whether the ranks of this host read large messages straight from each other."""
        return self._terms.single_copy

    def planner(self, peers: tuple[int, ...]) -> Planner:
        # To a plan, a host is a set of ranks that share memory.
        places = peers if self.settings.transport == "tcp" else [self.host_of[p] for p in peers]
        numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
        return Planner(
            peers.index(self.peer),
            Placement(tuple(numbers[place] for place in places), any(self._terms.crowded)),
            self.settings.algorithm,
            self.settings.reproducible,
        )

    # The launcher

    def blame(self, peers: Iterable[int]) -> None:
        """But not those that the world has healed without: old groups still meet their loss."""
        if hasattr(self, "world"):
            peers = (peer for peer in peers if peer in self.world._peers)
        self.launcher.blame(self.directory.process_id(peer) for peer in peers if peer != self.peer)

    def heed(self, notice: Notice) -> None:
        match notice:
            case messages.Waiting(process_ids):
                self.directory.note_waiting(process_ids)
            case messages.Evict(rank, incarnation, reason):
                word = f"was evicted: {reason}"
                self.directory.note_eviction((rank, incarnation), word)
                if (rank, incarnation) == (self.rank, self.launcher.incarnation):
                    self.give_up(word)
            # On this host, shared memory shows every death.
            case messages.Died(rank) if self.host_of[rank] != self._terms.here:
                self.directory.note_death(notice)

    # Leaving

    def ends_this_thread(self) -> bool:
        """Whether the process is exiting under this thread, which must then be a daemon."""
        return self._leaving_thread not in (None, threading.get_ident())

    def evicted(self) -> bool:
        return bool(self.unfit) or self.engine.evicted()

    def give_up(self, reason: str) -> None:
        """Leave under the program's feet. Its calls raise EvictedError from now on."""
        self.unfit = reason
        self.engine.stop(reason)
        self.membership_thread.wake()

    def leave(self, error: BaseException | None = None) -> None:
        """Close all groups, or with an `error` fail at once, and stop the engine."""
        if self._leaving_thread is not None:
            return
        self._leaving_thread = threading.get_ident()
        self._farewell.cancel()
        try:
            if error is None:
                # All at once, since a peer may be waiting for us in any of them.
                groups = list(self.groups)
                for group in groups:
                    group._resign()
                for group in groups:
                    group._finish_closing()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._stop(error)

    def _stop(self, error: BaseException | None) -> None:
        try:
            if hasattr(self, "membership_thread"):
                self.membership_thread.stop()
        finally:
            self.engine.stop(None if error is None else f"raised {errors.summarize(error)}")
            self.launcher.close()


def _check_interfaces(chosen: Settings) -> None:
    """Also on one host, so that a mistake does not wait for the first large job."""
    if chosen.interfaces:
        from ringway.comm.net import interfaces

        interfaces.parse_selection(chosen.interfaces)


def _variables() -> dict[str, str]:
    """The environment, less the unknown names that a launcher has already warned about."""
    variables = dict(os.environ)
    if JOB_VARIABLE in variables:
        known = set(map(variable, TABLE))
        for name in inherited_variables("self").keys() - known:
            variables.pop(name, None)
    return variables


_lock = threading.Lock()
_job: Job | None = None


def _forget_job() -> None:
    global _lock, _job
    _lock, _job = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_job)


def init(**settings: Any) -> Group:
    """Join the job that this process was started in, and return its world group.

    Run alone, or as a child of a rank, the process is a world of one. Later calls return the same
    group, or the newest that it was healed to. A replacement waits here until the survivors heal.
    The arguments are settings, which `ringway settings` lists.
    """
    global _job
    with _lock:
        chosen = load(settings, _variables() if _job is None else {})
        arguments = [name for name in settings if settings[name] is not None]
        if _job is None:
            identity = identify(chosen, arguments)
            if identity.endpoint is None:
                claims.withdraw()
            else:
                claims.confirm(str(chosen.address or ""))
            launcher = AgentClient(identity.job, identity.rank, replaceable=True)
            with children.taking_place(identity.place, identity.rank):
                _job = Job(identity, chosen, launcher)
        else:
            _check_unchanged(_job.settings, chosen, arguments)
        return _job.world


def join_through_store(store: "Store", rank: int, size: int, **settings: Any) -> Job:
    """A new job of the `size` processes that call this with one store."""
    chosen = load(settings, _variables())
    launcher = AgentClient(agents_job(rank, size), rank, replaceable=False)
    if size > 1 and not claims.has_joined:
        claims.confirm(str(chosen.address or ""))
    return Job(by_store(store, rank, size, chosen), chosen, launcher)


def leave(error: BaseException | None = None) -> None:
    """Do now what exit would."""
    if _job is not None:
        _job.leave(error)


def _check_unchanged(first: Settings, later: Settings, names: list[str]) -> None:
    for name in names:
        if name in TABLE and getattr(later, name) != getattr(first, name):
            raise ValueError(
                f"{name} is {first.show(name)} since the first call of init(), "
                f"and cannot become {later.show(name)}"
            )
