"""The consensus instances of this rank's groups, joined to the engine. Only the membership thread uses it."""

import threading
import time
from typing import TYPE_CHECKING

import msgspec

from ringway._engine import MembershipEvent, PeerState
from ringway.comm.bootstrap import records
from ringway.comm.error_messages import departure_reason
from ringway.comm.membership.admission import admission
from ringway.comm.membership.consensus import Consensus, Outgoing, is_premature
from ringway.comm.membership.evidence import Evidence
from ringway.comm.membership.messages import (
    Agreed,
    Closed,
    Decision,
    Envelope,
    Heal,
    Healed,
    LossKind,
    NoQuorum,
    Note,
    Report,
    Urgency,
    Welcome,
)

if TYPE_CHECKING:
    from ringway.comm.group import Group
    from ringway.comm.job import Job

_ANY_GROUP = 0  # to the engine's `expect`
# In seconds:
_LAST_NOTES = 0.2  # to read what a peer sent, after the launcher has seen it end
_PROOF_PATIENCE = 2.0  # for a silent peer's host to say that it has ended


class PendingDecision(msgspec.Struct, eq=False):
    """A caller's wait for a decision. Without one, `done` means that this rank is out."""

    round: int | None = None  # None for the group's ending
    done: threading.Event = msgspec.field(default_factory=threading.Event)
    decision: Decision | None = None
    absent: list[int] = msgspec.field(default_factory=list)  # peers


class _GroupState(msgspec.Struct):
    """A group whose consensus has had something to do."""

    group: "Group"
    consensus: Consensus
    pendings: list[PendingDecision] = msgspec.field(default_factory=list)
    closed: bool = False  # by healing


class MembershipManager:
    def __init__(self, job: "Job") -> None:
        self.over = False  # this rank takes no more part
        self._job = job
        self._engine = job.engine
        self._directory = job.directory
        self._groups: dict[int, Group] = {}  # by identity, as are the next two
        self._cases: dict[int, _GroupState] = {}
        self._early: dict[int, list[tuple[int, Note]]] = {}  # for groups that are not open yet
        self._evidence = Evidence((job.rank, job.launcher.incarnation))
        self._suspects: set[int] = set()
        self._drops: dict[int, float] = {}  # by peer: when the engine is to give up on it
        self._awaited: dict[int, float] = {}  # by peer: until when a proof of its end may come
        self._doubted: set[int] = set()  # all that have ever been awaited
        self._arrival: PendingDecision | None = None  # of a replacement, until it has joined
        self._welcomes: dict[int, tuple[int, Healed]] = {}

    @property
    def due(self) -> float | None:
        """When `advance` will have work without any news."""
        return min((*self._drops.values(), *self._awaited.values()), default=None)

    def register(self, group: "Group") -> None:
        """Unlike the rest, this is safe on any thread."""
        self._groups[group._identity] = group

    def await_welcome(self, pending: PendingDecision) -> None:
        self._engine.expect_group(_ANY_GROUP, True)
        self._arrival = pending

    def vote(self, group: "Group", pending: PendingDecision, round: int, tally: int) -> None:
        if consensus := self._file(group, pending):
            consensus.vote(round, tally)

    def heal(self, group: "Group", pending: PendingDecision) -> None:
        if (consensus := self._file(group, pending)) and not consensus.ending:
            self._early.setdefault(group._next_identity, [])
            self._engine.expect_group(group._next_identity, True)
            waiting = self._directory.waiting if group._is_world else ()
            consensus.heal(Heal(self._directory.process_id(self._job.peer), waiting))

    def urge(self, group: "Group", how: Urgency) -> None:
        if case := self._cases.get(group._identity):
            case.consensus.urge(how)

    def resign(self, identity: int) -> None:
        if (group := self._groups.get(identity)) is None:
            return
        self.resign(group._former_identity)
        self._stop_expecting(group)
        has_voted = group._handle.last_vote()[0] > 0
        if (has_voted or identity in self._cases) and not self.over:
            case = self._case(identity)
            assert case is not None
            self._catch_up(case)
            self._send(group, case.consensus.resign())
            for pending in case.pendings:
                pending.done.set()
        self._groups.pop(identity)
        self._cases.pop(identity, None)

    def catch_up(self) -> None:
        """Learn what the engine knows without any news: finished votes, and its own eviction."""
        for case in self._cases.values():
            self._catch_up(case)
        if self._job.evicted():
            self.dismiss()

    def advance(self, news: list[MembershipEvent]) -> None:
        if self.over:
            return
        self._heed_deaths()
        for item in news:
            self._hear(item)
        for peer in _take_due(self._drops):
            self._engine.drop_peer(peer)
        _take_due(self._awaited)
        if self._arrival is not None:
            self._try_to_join(self._arrival)

        stepped: set[int] = set()
        while unstepped := self._cases.keys() - stepped:  # healing may add one
            stepped.add(identity := unstepped.pop())
            self._step(self._cases[identity])
        self._heed_deaths()  # again, since a step may have welcomed a dead replacement
        self._engine.set_eager_polling(
            bool(self._arrival) or any(case.pendings for case in self._cases.values())
        )

    def dismiss(self) -> None:
        """End this rank's part, and every wait."""
        self.over = True
        self._engine.set_eager_polling(False)
        self._drops.clear()
        self._awaited.clear()
        if self._arrival is not None:
            self._arrival.done.set()
        for case in self._cases.values():
            for pending in case.pendings:
                pending.done.set()
        self._cases.clear()
        self._groups.clear()

    def _file(self, group: "Group", pending: PendingDecision) -> Consensus | None:
        if self.over or (case := self._case(group._identity)) is None:
            pending.done.set()
            return None
        case.pendings.append(pending)
        return case.consensus

    def _case(self, identity: int) -> _GroupState | None:
        if identity not in self._cases and (group := self._groups.get(identity)):
            consensus = Consensus(self._job.peer, group._peers, self._suspects, self._awaited)
            case = self._cases[identity] = _GroupState(group, consensus)
            self._catch_up(case)
            for peer, loss in self._evidence.losses.items():
                case.consensus.lose(peer, loss)
        return self._cases.get(identity)

    def _catch_up(self, case: _GroupState) -> None:
        votes, tally = case.group._handle.last_vote()
        if votes:
            case.consensus.conclude(votes - 1, Agreed(tally))

    def _hear(self, news: MembershipEvent) -> None:
        if news.state is PeerState.ALIVE:
            letter = records.decode(
                news.text, Envelope, f"rank {self._directory.rank_of(news.peer)}"
            )
            self._read(news.peer, letter.group, letter.note)
            return
        peer, reason = news.peer, departure_reason(self._job, news)
        self._evidence.note_departure(peer, news.state, news.certain, reason)
        if self._evidence.losses[peer].fate is LossKind.SILENT:
            self._job.launcher.report_lost_touch(self._directory.process_id(peer))
            self._await_proof(peer)
        elif news.certain and news.state is PeerState.FENCED:
            # Nothing else would make the launcher notice.
            self._job.launcher.report_dropped(self._directory.process_id(peer), reason)
        self._lose(peer)

    def _heed_deaths(self) -> None:
        """As with suspects, a peer is lost only once the engine says that it has cut it off."""
        for peer, death in self._directory.take_deaths():
            self._evidence.note_death(peer, death)
            if peer in self._evidence.losses:
                self._lose(peer)
            elif peer != self._job.peer:
                self._drops[peer] = time.monotonic() + _LAST_NOTES

    def _read(self, sender: int, identity: int, note: Note | Welcome) -> None:
        if isinstance(note, Welcome):
            if self._arrival is not None:
                self._welcomes[sender] = (identity, note.healed)
                healed = note.healed
                self._job.welcome(
                    one for one in healed.process_ids if one.peer not in healed.joined
                )
        elif case := self._case(identity):
            case.consensus.receive(sender, note)
        elif identity in self._early or self._arrival is not None:
            self._early.setdefault(identity, []).append((sender, note))
        elif isinstance(note, Report):
            self._tell(sender, identity, Closed())

    def _lose(self, peer: int) -> None:
        for case in self._cases.values():
            case.consensus.lose(peer, self._evidence.losses[peer])

    def _await_proof(self, peer: int) -> None:
        if peer not in self._doubted:
            self._doubted.add(peer)
            self._awaited[peer] = time.monotonic() + _PROOF_PATIENCE

    def _step(self, case: _GroupState) -> None:
        consensus = case.consensus
        self._send(case.group, consensus.step())
        for peer in self._suspects - self._evidence.losses.keys():
            self._engine.drop_peer(peer)
        if consensus.ending and not case.closed:
            case.closed = True
            self._end(case.group, consensus, consensus.ending)
        for pending in list(case.pendings):
            pending.absent = consensus.absent
            pending.decision = (
                consensus.ending if pending.round is None else consensus.take(pending.round)
            )
            if pending.decision is not None:
                case.pendings.remove(pending)
                pending.done.set()

    def _end(self, old: "Group", consensus: Consensus, ending: Healed | NoQuorum) -> None:
        if isinstance(ending, NoQuorum):
            self._stop_expecting(old)
            return
        # Every member has reached `old`, so none will ask about the group before it.
        self._groups.pop(old._former_identity, None)
        self._cases.pop(old._former_identity, None)
        self._job.welcome(ending.process_ids)
        old._succeed(ending.peers, ending.joined)
        self._open(old._next_identity, ending)
        for peer, loss in consensus.losses.items():
            if loss.fate is not LossKind.LEFT:
                self._job.launcher.report_dropped(self._directory.process_id(peer), loss.reason)
        self._job.launcher.report_healed(map(self._directory.process_id, ending.joined))

    def _stop_expecting(self, old: "Group") -> None:
        if self._early.pop(old._next_identity, None) is not None:
            self._engine.expect_group(old._next_identity, False)

    def _try_to_join(self, arrival: PendingDecision) -> None:
        found = admission(self._welcomes, self._early, self._evidence.losses)
        if isinstance(found, NoQuorum):
            for peer in found.silent:
                self._await_proof(peer)
            if is_premature(found, self._awaited):
                return
        if found is None:
            return
        self._arrival = None
        if isinstance(found, NoQuorum):
            arrival.decision = found
        else:
            identity, arrival.decision = found
            self._job.welcome(arrival.decision.process_ids)
            self._job.open_world(arrival.decision.peers, identity, arrival.decision.joined)
            self._open(identity, arrival.decision)
        for identity in list(self._early):  # of groups that it will never be in
            self._read_early(identity)
        arrival.done.set()

    def _open(self, identity: int, healed: Healed) -> None:
        for peer in healed.joined:
            self._tell(peer, identity, Welcome(healed))
        self._read_early(identity)

    def _read_early(self, identity: int) -> None:
        for sender, note in self._early.pop(identity, ()):
            self._read(sender, identity, note)

    def _send(self, group: "Group", outgoing: Outgoing) -> None:
        for peer, note in outgoing:
            self._tell(peer, group._identity, note, group if isinstance(note, Report) else None)

    def _tell(
        self, peer: int, identity: int, note: Note | Welcome, about: "Group | None" = None
    ) -> None:
        letter = msgspec.msgpack.encode(Envelope(identity, note))
        self._engine.send_membership(peer, letter, about._handle if about else None)


def _take_due(deadlines: dict[int, float]) -> list[int]:
    now = time.monotonic()
    due = [peer for peer, at in deadlines.items() if at <= now]
    for peer in due:
        del deadlines[peer]
    return due
