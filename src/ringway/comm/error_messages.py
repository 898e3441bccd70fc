"""Words the engine's faults, as errors and warnings that name the ranks."""

import sys
import warnings
from collections.abc import Iterable
from typing import Protocol

from ringway import _engine, errors
from ringway._engine import Cause, PeerState, RequestType
from ringway.comm import dtypes
from ringway.comm.collectives import Purpose
from ringway.comm.membership.peers import PeerTable
from ringway.comm.p2p import Channel
from ringway.errors import name_ranks
from ringway.plans import Collective
from ringway.plans.collective import REDUCING, ROOTED
from ringway.settings import Settings
from ringway.units import format_size

# The kinds of call that follow the collectives in native/engine/frame.hpp.
_REFUSED, _FORGOTTEN, _OMITTED = range(len(Collective), len(Collective) + 3)
_NO_CALL = {
    _REFUSED: "made a call that raised an error before it began",
    _FORGOTTEN: "made another call, too long ago to say which",
    _OMITTED: "exited, or closed the group, without calling it",
}
_PAIRWISE = (Collective.GATHER, Collective.SCATTER, Collective.ALLTOALL)
_CAUSES = {
    PeerState.LEFT: Cause.LEFT,
    PeerState.RAISED: Cause.RAISED,
    PeerState.CRASHED: Cause.CRASHED,
    PeerState.CONNECTION_REFUSED: Cause.CONNECTION_REFUSED,
    PeerState.FENCED: Cause.SILENT,
    PeerState.UNREACHABLE: Cause.UNREACHABLE,
}


class PeerInfo(Protocol):
    """What the job knows about its processes."""

    settings: Settings
    directory: PeerTable
    rank: int  # this one's, in the first world
    unfit: str  # why this one has had to leave, if it has
    expects_failures: bool

    def blame(self, peers: Iterable[int]) -> None: ...
    def evicted(self) -> bool: ...
    def give_up(self, reason: str) -> None: ...
    def ends_this_thread(self) -> bool: ...


class ErrorFormatter:
    def __init__(self, job: PeerInfo, name: str, rank: int, peers: tuple[int, ...]) -> None:
        self._job = job
        self._name = name
        self._rank = rank
        self._peers = peers
        self._members = tuple(map(job.directory.rank_of, peers))
        self.raised: set[type[BaseException]] = set()

    def warn(self, subject: _engine.RequestInfo, absent: list[int], waited: float) -> None:
        text = f"{self._waiting(self._rank, waited, absent)} in {self._describe(subject)}"
        if subject.type is RequestType.CLOSING:
            text += ", which has calls under way"
        warn_still_waiting(text)

    def error(
        self, subject: _engine.RequestInfo, fault: _engine.Fault, waited: float
    ) -> BaseException:
        error = self._word(subject, fault, waited)
        if subject.call.digest != Purpose.AGREE:  # which goes on, and does not show the error
            self.raised.add(type(error))
        return error

    def _word(
        self, subject: _engine.RequestInfo, fault: _engine.Fault, waited: float
    ) -> BaseException:
        what = self._describe(subject)
        match fault.cause:
            case Cause.MISMATCH if self._omitted_by_lost_rank(fault):
                reason = _reason(self._job, self._peers[fault.ranks[0]], Cause.LEFT, "")
                return self.failure(what, fault.ranks, reason)
            case Cause.MISMATCH:
                return self._mismatch(fault)
            case Cause.DEADLINE:
                return self._deadline(what, fault, waited)
            case Cause.TOO_LONG | Cause.TOO_SHORT | Cause.WRONG_DTYPE:
                return self._unsuitable_message(subject, fault)
            case Cause.NO_MEMORY if fault.ranks == [self._rank]:
                return MemoryError(f"no memory for a message of {format_size(fault.sizes[0])}")
            # To a job that is at work and can heal, this is a split, not a mistake in its set-up.
            case Cause.UNREACHABLE if not self._job.expects_failures:
                tried = fault.text.splitlines() or [
                    "none: the hosts have no usable addresses alike"
                ]
                return errors.UnreachableError(
                    f"rank {fault.observer} cannot reach {self.name_ranks(fault.ranks)}, so rank "
                    f"{self._rank} cannot finish {what}. The pairs of interfaces tried:\n"
                    + "".join(f"  {line}\n" for line in tried)
                    + "Check routes and firewalls, and the setting `interfaces`."
                )
            # A rank that wakes may hear of failures, its own among them, before its eviction.
            case Cause.SILENT if self._rank in fault.ranks:
                return evict(self._job)
            case _ if fault.cause is Cause.EVICTED or self._job.evicted():
                return evict(self._job)
            case Cause.CLOSED if self._job.ends_this_thread():
                return SystemExit()
            case Cause.CLOSED:
                return ValueError(f"{self._name} is closed")
            case Cause.CANCELLED:
                return errors.Error(f"{what} was cancelled")
            case _:
                return self.failure(what, fault.ranks, self._reason(fault))

    def _omitted_by_lost_rank(self, fault: _engine.Fault) -> bool:
        """Whether the missing call is that of a rank which the program has gone on without."""
        lost = self._peers[fault.ranks[0]] in self._job.directory.lost
        return lost and fault.calls[1].kind == _OMITTED

    def _unsuitable_message(
        self, receive: _engine.RequestInfo, fault: _engine.Fault
    ) -> errors.Error:
        message = f"the message from {self.name_ranks(fault.ranks)} with tag {fault.number}"
        size, capacity = fault.sizes
        if fault.cause is Cause.TOO_LONG:
            return errors.MessageTooLongError(
                f"{message} has {size} bytes, but the buffer has room for {capacity}"
            )
        if fault.cause is Cause.TOO_SHORT:
            return errors.MessageMismatchError(
                f"{message} has {size} bytes, but the tensor has {capacity}\n"
                "Receive into a tensor of the size that was sent."
            )
        sent = dtypes.Datatype(fault.calls[0].dtype, fault.text)
        return errors.MessageMismatchError(
            f"{message} has dtype {sent}, but the buffer has dtype "
            f"{dtypes.Datatype(*receive.datatype)}\n"
            "Receive into the dtype that was sent, or into uint8 for the raw bytes."
        )

    def failure(self, what: str, ranks: list[int], reason: str) -> errors.RankFailedError:
        peers = [self._peers[rank] for rank in ranks]
        self._job.directory.lost.update(peers)
        self._job.blame(peers)
        text = f"{self.name_ranks(ranks)} {reason}\n  so rank {self._rank} cannot finish {what}"
        return errors.RankFailedError(text, ranks, reason)

    def _reason(self, fault: _engine.Fault) -> str:
        if fault.cause is Cause.NO_MEMORY:
            return f"had no memory for a message of {format_size(fault.sizes[0])}"
        if fault.cause is Cause.UNREACHABLE:
            tried = "; ".join(fault.text.splitlines()) or "no usable addresses alike"
            return f"cannot be reached from {self.name_ranks([fault.observer])} ({tried})"
        return _reason(self._job, self._peers[fault.ranks[0]], fault.cause, fault.text)

    def _deadline(self, what: str, fault: _engine.Fault, waited: float) -> errors.DeadlineError:
        # A shorter wait is a request's own timeout, which harms nothing.
        if waited >= self._job.settings.timeout:
            self._job.blame(self._peers[rank] for rank in fault.ranks)
        if fault.observer == self._rank:
            text = f"{self._waiting(self._rank, waited, fault.ranks)} in {what}"
        else:
            text = (
                f"rank {fault.observer} timed out waiting for {self.name_ranks(fault.ranks)}\n"
                f"  so rank {self._rank} cannot finish {what}"
            )
        return errors.DeadlineError(text)

    def _waiting(self, rank: int, waited: float, absent: list[int]) -> str:
        whom = f" for {self.name_ranks(absent)}" if absent else ""
        return f"rank {rank} has waited {waited:g} s{whom}"

    def _mismatch(self, fault: _engine.Fault) -> errors.MismatchError:
        size = len(self._members)
        sides = sorted(zip((fault.observer, *fault.ranks), fault.calls, strict=True), key=_first)
        lines = [f"  rank {rank} {_made(call, size)}" for rank, call in sides]
        one, other = fault.calls
        if one.kind == other.kind and one.kind in _PAIRWISE and one.count != other.count:
            lines.append(
                f"The part between them has {sides[0][1].count} elements on the first, "
                f"and {sides[1][1].count} on the second."
            )
        elif _made(one, size) == _made(other, size):
            lines.append("They differ in their counts, or in the details of the dtype.")
        return errors.MismatchError(
            "\n".join(
                (
                    f"ranks disagree on collective {fault.number} of {self._name}",
                    *lines,
                    "Every rank must make the same collective calls in the same order.",
                )
            )
        )

    def _describe(self, subject: _engine.RequestInfo) -> str:
        if subject.type is RequestType.COLLECTIVE:
            return f"{describe_call(subject.call, len(self._members))} on {self._name}"
        if subject.type is RequestType.CLOSING:
            return f"closing {self._name}"
        thing = "an array" if subject.channel == Channel.ARRAYS else "an object"
        tagged = subject.channel in (Channel.ARRAYS, Channel.OBJECTS) and subject.tag >= 0
        tag = f" with tag {subject.tag}" if tagged else ""
        if subject.type is RequestType.SEND:
            return f"sending {thing}{tag} to rank {subject.rank} on {self._name}"
        source = f"rank {subject.rank}" if subject.rank >= 0 else "any rank"
        return f"receiving {thing}{tag} from {source} on {self._name}"

    def name_ranks(self, ranks: list[int]) -> str:
        in_world = [self._members[rank] for rank in ranks]
        if in_world == ranks:
            return name_ranks(ranks)
        return f"{name_ranks(ranks)} (world {name_ranks(in_world)})"


def _reason(job: PeerInfo, peer: int, cause: Cause, last_words: str) -> str:
    """Completes "rank 3 ..."."""
    if word := job.directory.launchers_word_on(peer):
        return word
    unexplained = cause in (
        Cause.CRASHED,
        Cause.CONNECTION_REFUSED,
        Cause.SILENT,
        Cause.UNREACHABLE,
    )
    if unexplained and (ending := job.directory.ending_of(peer)):
        return ending
    match cause:
        case Cause.CRASHED:
            return "died: killed, crashed, or ended without Python's clean-up"
        case Cause.CONNECTION_REFUSED:
            return "died, or a firewall has cut it off: its port refuses connections"
        case Cause.RAISED:
            return last_words or "raised an exception"
        case Cause.SILENT:
            return (
                f"froze: no sign of life for {job.settings.heartbeat_timeout:g} s "
                "(the heartbeat_timeout setting)"
            )
        case Cause.UNREACHABLE:
            return "cannot be reached"
        case Cause.LEFT:
            return "exited, or closed the group, while still needed"
        case _:
            return "left a call half done, after a signal or an exception"


def departure_reason(job: PeerInfo, news: _engine.MembershipEvent) -> str:
    return _reason(job, news.peer, _CAUSES[news.state], news.text.decode(errors="replace"))


def evict(job: PeerInfo) -> errors.EvictedError:
    """Makes the error true: ranks that did not believe the accuser would wait for this one."""
    silent = (
        "was silent for longer than heartbeat_timeout, "
        "and the other ranks have dropped it from the job"
    )
    job.give_up(job.unfit or silent)
    return errors.EvictedError(f"rank {job.rank} {job.unfit}")


def warn_still_waiting(text: str) -> None:
    """The warning points at the user's call, however deep below it the wait is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ringway.comm."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"ringway: {text}, and is still waiting", RuntimeWarning, stacklevel=level)


def _first(side: tuple[int, _engine.Call]) -> int:
    return side[0]


def _made(call: _engine.Call, size: int) -> str:
    return _NO_CALL.get(call.kind) or f"called {describe_call(call, size)}"


def describe_call(call: _engine.Call, size: int) -> str:
    """The call as its rank wrote it, such as `allreduce(float32[1024], op="sum")`."""
    kind = Collective(call.kind)
    name = "scan" if kind is Collective.EXSCAN else kind.name.lower()
    words = [f"root={call.root}"] if kind in ROOTED else []
    if 0 < call.digest < len(Purpose):
        purpose = Purpose(call.digest)
        words = words or ["send_counts=..." if purpose is Purpose.ALLTOALL else "..."]
        return f"{purpose.name.lower()}({', '.join(words)})"
    if kind in REDUCING:
        words.append(f'op="{_engine.OPS[call.op]}"')
    if kind is Collective.EXSCAN:
        words.append("exclusive=True")
    if call.uneven:
        words.append("send_counts=..." if kind is Collective.ALLTOALL else "counts=...")
    if kind is not Collective.BARRIER:
        words.insert(0, _describe_array(kind, call, size))
    return f"{name}({', '.join(words)})"


def _describe_array(kind: Collective, call: _engine.Call, size: int) -> str:
    count: int | str = call.count
    if call.uneven and kind in (Collective.ALLGATHER, Collective.ALLTOALL):
        count = f"{count} in all" if kind is Collective.ALLGATHER else "..."
    elif kind is Collective.ALLGATHER:
        count = call.count // size
    elif kind is Collective.ALLTOALL:
        count = call.count * size
    if call.dtype == dtypes.NUMBER:
        return "a number"
    special = {dtypes.OPAQUE: "bytes", dtypes.UNTYPED: "any dtype"}
    dtype = special.get(call.dtype) or dtypes.NAMES[call.dtype]
    return f"{'out=' if kind is Collective.SCATTER else ''}{dtype}[{count}]"
