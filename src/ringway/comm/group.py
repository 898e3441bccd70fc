"""`Group`: the calls that users make.

A method under `@collective` or `@message` has a native shortcut in front of it, which runs the
plain case without entering Python (native/bindings/shortcut.hpp). The body here is the whole
truth; the shortcut is only faster.
"""

import contextlib
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from ringway import _engine, errors
from ringway._engine import collective, message
from ringway.comm.arguments import Counts
from ringway.comm.arrays import is_number
from ringway.comm.collectives import Collectives, Purpose
from ringway.comm.error_messages import ErrorFormatter
from ringway.comm.lifecycle import Closing
from ringway.comm.membership import calls as membership
from ringway.comm.objects import Objects
from ringway.comm.p2p import Messages
from ringway.comm.requests import PendingRequests, Request, Status
from ringway.comm.subgroups import group_id, split
from ringway.plans import Collective

if TYPE_CHECKING:
    from ringway.comm.job import Job

T = TypeVar("T")

# `agree` sums one number: 1 for each rank that says no, and this for each waiting replacement.
_REPLACEMENT = 1 << 32
_AGREE = int(Purpose.AGREE)


class Group:
    """Ranks that work together. `ringway.init()` gives the first one, and `split` makes more.

    `x` is anything with the buffer protocol or DLPack on the CPU, or a number. Calls return their
    result. With `out`, `x` is left as it was. `counts` are lengths along axis 0, one per rank.
    A call with an `i` in front of its name does not wait, and returns a `Request`.
    Every rank must make the same collective calls in the same order.
    """

    __module__ = "ringway"

    def __init__(
        self,
        job: "Job",
        peers: tuple[int, ...],
        identity: int,
        name: str,
        *,
        joined: Sequence[int] = (),
        is_world: bool = False,
    ) -> None:
        self._job = job
        self._peers = peers
        self._members = tuple(map(job.directory.rank_of, peers))
        self._joined = tuple(map(peers.index, joined))
        self._identity = identity
        self._name = name
        self._is_world = is_world
        self._rank = peers.index(job.peer)
        self._local = [peer for peer in peers if job.host_of[peer] == job.host_of[job.peer]]
        if is_world:  # programs choose a GPU by local_rank, so a replacement inherits that too
            self._local.sort(key=job.directory.rank_of)
        self._splits = 0
        self._counts_waiting = is_world and self._local[0] == job.peer  # for its host
        self._tally = 0  # of the last `agree`
        self._next_round = 0  # after the last `agree` that the engine did not finish by itself
        self._former_identity = 0
        self._successor: Group | None = None
        self._reporter = ErrorFormatter(job, name, self._rank, peers)
        self._handle = _engine.GroupHandle(
            job.engine, identity, peers, job.planner(peers), self._reporter
        )
        self._collectives = Collectives(self._handle, self._rank, self.size)
        self._messages = Messages(self._handle, self.size)
        self._objects = Objects(self._collectives, self._messages)
        self._outstanding = PendingRequests()
        self._closing = Closing(self._handle, self._reporter, self._outstanding)
        job.groups.append(self)
        job.membership_thread.register(self)

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._members)

    @property
    def local_rank(self) -> int:
        """This process's number among the members on its host.

        A world counts them in the order of `members`, so one that is whole again after `heal`
        gives the same numbers as the first.
        """
        return self._local.index(self._job.peer)

    @property
    def local_size(self) -> int:
        """The number of members on this host."""
        return len(self._local)

    @property
    def members(self) -> tuple[int, ...]:
        """For each rank, the one that it had in the first world. A replacement inherits it."""
        return self._members

    @property
    def joined(self) -> tuple[int, ...]:
        """The ranks that are new since the group that this one was healed from."""
        return self._joined

    @property
    def replacements_waiting(self) -> int:
        """How many replacements `heal` would take in, as of the last `agree`."""
        return self._tally // _REPLACEMENT

    @property
    def gpus(self) -> tuple[int, ...]:
        """The CUDA indices that the launcher gave this process. They never change."""
        return self._job.gpus

    def __repr__(self) -> str:
        return f"<ringway.Group: rank {self._rank} of {self.size} in {self._name}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to its process, and cannot be pickled or copied")

    # Collectives

    @collective
    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._collectives.barrier().run()

    @collective
    def allreduce(self, x: Any, op: str = "sum", *, out: Any = None) -> Any:
        """Combine all ranks' `x`, in place unless `out` is given. Every rank gets the same bits.

        `op` is sum, mean, prod, min or max, or one of the bitwise and, or and xor.
        """
        return self._collectives.reduction(Collective.ALLREDUCE, x, op, out).run()

    @collective
    def reduce(self, x: Any, root: int = 0, op: str = "sum", *, out: Any = None) -> Any:
        """Like `allreduce` on the root. Elsewhere it changes nothing, and returns None."""
        return self._collectives.reduction(Collective.REDUCE, x, op, out, root).run()

    @collective
    def scan(self, x: Any, op: str = "sum", *, exclusive: bool = False, out: Any = None) -> Any:
        """Combine the `x` of the ranks up to this one, in place unless `out` is given.

        `exclusive` leaves this rank's out, so that rank 0 gets the op's identity.
        """
        kind = Collective.EXSCAN if exclusive else Collective.SCAN
        return self._collectives.reduction(kind, x, op, out).run()

    @collective
    def broadcast(self, x: Any, root: int = 0) -> Any:
        """Overwrite `x` with the root's."""
        return self._collectives.broadcast(x, root).run()

    @collective
    def allgather(self, x: Any, *, out: Any = None, counts: Counts | None = None) -> Any:
        """All ranks' `x`, in the shape `(size, *x.shape)`, or with `counts` joined along axis 0."""
        return self._collectives.allgather(x, out, counts).run()

    @collective
    def gather(
        self, x: Any, root: int = 0, *, out: Any = None, counts: Counts | None = None
    ) -> Any:
        """Like `allgather` on the root, which alone needs `counts`. Elsewhere it returns None."""
        return self._collectives.gather(x, root, out, counts).run()

    @collective
    def scatter(self, x: Any, root: int = 0, *, out: Any, counts: Counts | None = None) -> Any:
        """Divide axis 0 of the root's `x` among the ranks. The others pass None for `x`."""
        return self._collectives.scatter(x, root, out, counts).run()

    @collective
    def reduce_scatter(
        self, x: Any, op: str = "sum", *, out: Any = None, counts: Counts | None = None
    ) -> Any:
        """Combine all ranks' `x`, and give this rank its part of axis 0."""
        return self._collectives.reduce_scatter(x, op, out, counts).run()

    @collective
    def alltoall(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Counts | None = None,
        recv_counts: Counts | None = None,
    ) -> Any:
        """Send part i of axis 0 to rank i, and join the parts that come.

        With `send_counts` alone, the ranks first tell each other their counts.
        """
        return self._collectives.alltoall(x, out, send_counts, recv_counts).run()

    # The same, without waiting

    @collective
    def ibarrier(self) -> Request[None]:
        return self._outstanding.start(self._collectives.barrier())

    @collective
    def iallreduce(self, x: Any, op: str = "sum", *, out: Any = None) -> Request[Any]:
        return self._start_reduction(Collective.ALLREDUCE, x, op, out)

    @collective
    def ireduce(self, x: Any, root: int = 0, op: str = "sum", *, out: Any = None) -> Request[Any]:
        return self._start_reduction(Collective.REDUCE, x, op, out, root)

    @collective
    def iscan(
        self, x: Any, op: str = "sum", *, exclusive: bool = False, out: Any = None
    ) -> Request[Any]:
        kind = Collective.EXSCAN if exclusive else Collective.SCAN
        return self._start_reduction(kind, x, op, out)

    def _start_reduction(
        self, kind: Collective, x: Any, op: str, out: Any, root: int = 0
    ) -> Request[Any]:
        if out is not None and is_number(x):
            raise TypeError("x is a number, so wait() returns the result; leave out `out`")
        return self._outstanding.start(
            self._collectives.reduction(kind, x, op, out, root), (x, out)
        )

    @collective
    def ibroadcast(self, x: Any, root: int = 0) -> Request[Any]:
        return self._outstanding.start(self._collectives.broadcast(x, root), (x,))

    @collective
    def iallgather(self, x: Any, *, out: Any = None, counts: Counts | None = None) -> Request[Any]:
        return self._outstanding.start(self._collectives.allgather(x, out, counts), (x, out))

    @collective
    def igather(
        self, x: Any, root: int = 0, *, out: Any = None, counts: Counts | None = None
    ) -> Request[Any]:
        return self._outstanding.start(self._collectives.gather(x, root, out, counts), (x, out))

    @collective
    def iscatter(
        self, x: Any, root: int = 0, *, out: Any, counts: Counts | None = None
    ) -> Request[Any]:
        return self._outstanding.start(self._collectives.scatter(x, root, out, counts), (x, out))

    @collective
    def ireduce_scatter(
        self, x: Any, op: str = "sum", *, out: Any = None, counts: Counts | None = None
    ) -> Request[Any]:
        return self._outstanding.start(
            self._collectives.reduce_scatter(x, op, out, counts), (x, out)
        )

    @collective
    def ialltoall(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Counts | None = None,
        recv_counts: Counts | None = None,
    ) -> Request[Any]:
        """With `send_counts` alone, this waits while the ranks tell each other their counts."""
        prepared = self._collectives.alltoall(x, out, send_counts, recv_counts)
        return self._outstanding.start(prepared, (x, out))

    # Messages

    @message
    def send(self, x: Any, dest: int, tag: int = 0) -> None:
        """Send the elements of `x`. A large message waits until it is received."""
        self._messages.send(x, dest, tag, blocking=True).run()

    @message
    def recv(self, x: Any, source: int | None = None, tag: int | None = None) -> Status:
        """Receive into `x` the oldest message that matches. None matches any.

        The message must fit `x` and have its dtype, unless one of them is raw bytes (uint8).
        """
        status: Status = self._messages.receive(x, source, tag).run()
        return status

    @message
    def sendrecv(self, x: Any, dest: int, out: Any, source: int | None, tag: int = 0) -> Status:
        """Send `x` while receiving into `out`, so that a ring of these cannot deadlock."""
        return self._messages.exchange(x, dest, out, source, tag)

    def isend(self, x: Any, dest: int, tag: int = 0) -> Request[None]:
        return self._outstanding.start(self._messages.send(x, dest, tag, blocking=False), (x,))

    def irecv(self, x: Any, source: int | None = None, tag: int | None = None) -> Request[Status]:
        return self._outstanding.start(self._messages.receive(x, source, tag), (x,), receive=True)

    # Python objects

    def send_object(self, obj: object, dest: int, tag: int = 0) -> None:
        """Send anything that can be pickled. Only `recv_object` receives it."""
        self._objects.send(obj, dest, tag)

    @overload
    def recv_object(
        self, source: int | None = None, tag: int | None = None, *, status: Literal[False] = False
    ) -> Any: ...
    @overload
    def recv_object(
        self, source: int | None = None, tag: int | None = None, *, status: Literal[True]
    ) -> tuple[Any, Status]: ...
    def recv_object(
        self, source: int | None = None, tag: int | None = None, *, status: bool = False
    ) -> Any:
        """The oldest object that matches, or with `status`, that and its Status."""
        received = self._objects.receive(source, tag)
        return received if status else received[0]

    @collective
    def broadcast_object(self, obj: Any = None, root: int = 0) -> Any:
        """The root's `obj`."""
        return self._objects.broadcast(obj, root)

    @collective
    def gather_object(self, obj: T, root: int = 0) -> list[T] | None:
        """All ranks' `obj` on the root, and None elsewhere."""
        return self._objects.gather(obj, root)

    @collective
    def allgather_object(self, obj: T) -> list[T]:
        """All ranks' `obj`."""
        return self._objects.allgather(obj)

    @collective
    def scatter_object(self, objs: Sequence[Any] | None = None, root: int = 0) -> Any:
        """This rank's entry of the root's `objs`."""
        return self._objects.scatter(objs, root)

    # Failures

    def agree(self, flag: object) -> bool:
        """Whether every rank's `flag` is true. All survivors get the same value, or the same error.

        It raises RankFailedError unless every member has voted. It also works after an error.
        """
        ballot = 0 if flag else 1
        self._job.expects_failures = True
        if self._counts_waiting and (waiting := self._job.directory.waiting):
            ballot += len(waiting) * _REPLACEMENT
        began = time.monotonic()
        try:
            tally = self._handle.vote(_AGREE, ballot)
        except errors.EvictedError:
            raise
        except (errors.Error, MemoryError):
            tally = None  # another rank may have finished it
        if tally is None:
            tally = membership.finish_vote(self, ballot, time.monotonic() - began)
        self._tally = tally
        return not tally % _REPLACEMENT

    def heal(self) -> "Group":
        """A new group of the survivors, in their old order, and then the waiting replacements.

        Every survivor must call it, and it closes this group. Raises EvictedError if the others
        have gone on without this rank, or may have.
        """
        return membership.heal(self)

    @cached_property
    def _next_identity(self) -> int:
        return group_id(self._identity, "healed")

    def _succeed(self, peers: tuple[int, ...], joined: Sequence[int]) -> None:
        self._job.directory.lost |= set(self._peers) - set(peers)
        if self._is_world:
            successor = self._job.open_world(peers, self._next_identity, joined)
        else:
            successor = self._subgroup(peers, self._next_identity)
        successor._former_identity = self._identity
        successor._handle.timeout = self._handle.timeout
        self._successor = successor

    # Groups

    @collective
    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """A new group of the ranks that give the same `color`, ordered by `key` and then by rank.

        A rank that gives None is in none, and gets None.
        """
        return split(self, color, key)

    @collective
    def reorder(self, strategy: str = "balanced") -> "Group | None":
        """A new group, in the ring order that the strategy gives to the ranks' GPUs or hosts.

        A rank that "availability" leaves out gets None. `ringway.health.Strategy` has the others.
        """
        from ringway.comm.reorder import reorder

        return reorder(self, strategy)

    def _subgroup(self, peers: tuple[int, ...], identity: int) -> "Group":
        ranks = errors.name_ranks(map(self._job.directory.rank_of, peers))
        return Group(self._job, peers, identity, f"the group of world {ranks}")

    def close(self) -> None:
        """Leave the group, after finishing the sends and collectives that are under way.

        Raises MismatchError if the ranks' last collectives differ, in their arguments or in their
        number, and the error of a mistaken call for which the program never waited.
        """
        self._resign()
        self._finish_closing()

    def _resign(self) -> None:
        self._closing.start()
        self._job.membership_thread.resign(self)

    def _finish_closing(self) -> None:
        if self in self._job.groups:
            self._job.groups.remove(self)
            self._closing.finish(heals=self._job.expects_failures)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            return self.close()
        if self._outstanding.sweep():
            self._handle.interrupt()  # the peers that those calls wait for may never come
        with contextlib.suppress(errors.Error):
            return self.close()
