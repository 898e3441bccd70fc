"""The membership protocol of one group, on one rank. It has no clock and does no I/O.

Each `agree`, and each attempt to heal, is a numbered round. A member casts a ballot, and reports
it to the chair, the first member that it has not lost, together with all its losses. The chair
tells everyone of its own. Members adopt each other's losses, report again whenever theirs grow,
and never again listen to one that they have lost. The chair decides once every remaining member
has reported the very same losses. A member that holds the round's decision, from a plain vote or
an earlier chair, answers with that instead, and it is adopted.

So a new decision needs the word of every remaining member that it holds no other, and will accept
none from outside. Only two sides that have lost each other can differ, and at most one of them
has a quorum. A side without one first waits a moment, in case its lost members are proven dead.

It takes three things from the engine and from `evidence`. Notes arrive in order, and before word of
their sender's end. A member that is called DEAD acts no more. And none is called DEAD by a member
that it has voted to go on without.
"""

from collections.abc import Collection, Container, Mapping, Sequence

from ringway.comm.membership.messages import (
    Agreed,
    Ballot,
    Closed,
    Decided,
    Decision,
    Failed,
    Heal,
    Healed,
    Late,
    Loss,
    LossKind,
    NoQuorum,
    Note,
    Overdue,
    Report,
    Urgency,
    Vote,
)

Outgoing = list[tuple[int, Note]]

_RESIGNED = Loss(LossKind.LEFT, "exited, or closed the group, while still needed")


class Consensus:
    """Tell it what happens, then call `step` and send what that returns."""

    def __init__(
        self, me: int, members: Sequence[int], suspects: set[int], awaited: Container[int]
    ) -> None:
        """It adds to `suspects` those who are silent to others: cut them off, then call `lose`.

        A rank's consensus instances share that set, or each might believe another side of a quarrel.
        The owner keeps in `awaited` the silent peers of whose end a proof may still come.
        """
        self.me = me
        self.members = tuple(members)
        self.round = 0  # the first that is undecided
        self.ending: Healed | NoQuorum | None = None  # after which there are no more rounds
        self.losses: dict[int, Loss] = {}
        self.suspects = suspects
        self._awaited = awaited
        self._revision = 0  # of `losses`
        self._last: Decided | None = None
        self._untaken: dict[int, Decision] = {}
        self._ballot: Ballot | None = None
        self._healing: Heal | None = None  # the ballot of every round from now on
        self._reports: dict[int, Report] = {}  # the latest of each member
        self._reported: tuple[int, int] | None = None  # the round, and the revision
        self._outgoing: Outgoing = []

    @property
    def remaining(self) -> list[int]:
        return [peer for peer in self.members if peer not in self.losses]

    @property
    def absent(self) -> list[int]:
        """Who has no ballot in this round, as far as this member has heard."""
        heard = self._current_reports()
        return [peer for peer in self._others() if peer not in heard]

    def vote(self, round: int, tally: int) -> None:
        if round == self.round and self._ballot is None and not self.ending:
            self._ballot = Vote(tally)

    def heal(self, ballot: Heal) -> None:
        if not self.ending:
            self._healing = self._healing or ballot
            self._ballot = self._ballot or self._healing

    def take(self, round: int) -> Decision | None:
        """That round's decision, once there is one. Earlier ones are forgotten."""
        self._untaken = {at: kept for at, kept in self._untaken.items() if at >= round}
        return self._untaken.get(round, self.ending)

    def conclude(self, round: int, decision: Decision) -> None:
        """Hold a decision. The engine's plain vote gives one without any report."""
        if round < self.round or self.ending:
            return
        self._last = Decided(round, decision)
        self._untaken[round] = decision
        self.round = round + 1
        if isinstance(decision, Healed | NoQuorum):
            self.ending = decision
        self._ballot = None if self.ending else self._healing

    def lose(self, peer: int, loss: Loss) -> None:
        known = self.losses.get(peer)
        if peer != self.me and peer in self.members and (not known or known.fate < loss.fate):
            self.losses[peer] = loss
            self._revision += 1
            self._reports.pop(peer, None)

    def receive(self, sender: int, note: Note) -> None:
        if sender not in self.members and isinstance(note, Report):
            self._outgoing.append((sender, Closed()))  # it has healed to a rival of this group
        if sender in self.losses or sender not in self.members:
            return
        match note:
            case Decided(round, decision):
                self.conclude(round, decision)
            case Closed():
                self.lose(sender, _RESIGNED)
            case Report(round, _, _, urge):
                self._reports[sender] = note
                if round == self.round and urge is Urgency.HURRY and not self.ending:
                    self._ballot = self._ballot or Late()
                if round == self.round and urge is not Urgency.NONE:
                    self._report_to([sender])

    def urge(self, how: Urgency) -> None:
        self._report_to(self.absent, how)

    def resign(self) -> Outgoing:
        """The last words of a member that closes the group: it hands its last decision on."""
        notes: list[Note] = [self._last, Closed()] if self._last else [Closed()]
        return [(peer, note) for peer in self._others() for note in notes]

    def step(self) -> Outgoing:
        if self._ballot is None and not self._reports and not self._outgoing:
            return []
        self._adopt_losses()
        while self._ballot is not None:
            chair = self.remaining[0]
            if self._reported != (self.round, self._revision):
                self._reported = (self.round, self._revision)
                self._report_to(self._others() if chair == self.me else [chair])
            if chair != self.me or not self._decide(self._ballot):
                break
            self._adopt_losses()
        self._answer_laggards()
        outgoing, self._outgoing = self._outgoing, []
        return [(peer, note) for peer, note in outgoing if peer not in self.losses]

    def _others(self) -> list[int]:
        return [peer for peer in self.remaining if peer != self.me]

    def _current_reports(self) -> dict[int, Report]:
        return {peer: one for peer, one in self._reports.items() if one.round == self.round}

    def _report_to(self, peers: Collection[int], urge: Urgency = Urgency.NONE) -> None:
        if self._ballot is not None:
            report = Report(self.round, self._ballot, dict(self.losses), urge)
            self._outgoing += [(peer, report) for peer in peers]

    def _adopt_losses(self) -> None:
        # Not those of a later round: one who has left may have handed this round's decision on.
        for sender, report in self._current_reports().items():
            # Of two that accuse each other, only one need go.
            credible = sender not in self.suspects
            for peer, loss in report.losses.items():
                if loss.fate is not LossKind.SILENT:
                    self.lose(peer, loss)
                elif credible and peer not in self.losses:
                    self.suspects.add(peer)

    def _decide(self, own: Ballot) -> bool:
        ballots = {self.me: own}
        for peer, report in self._current_reports().items():
            if report.losses.keys() == self.losses.keys():
                ballots[peer] = report.ballot
        if len(ballots) < len(self.members) - len(self.losses):
            return False
        decision = decide(self.members, ballots, self.losses)
        if is_premature(decision, self._awaited):
            return False
        self.conclude(self.round, decision)
        return True

    def _answer_laggards(self) -> None:
        for peer, report in list(self._reports.items()):
            if self._last is not None and report.round < self.round:
                del self._reports[peer]
                self._outgoing.append((peer, self._last))


def decide(
    members: Sequence[int], ballots: Mapping[int, Ballot], losses: Mapping[int, Loss]
) -> Decision:
    """What follows when each member has either cast a ballot or been lost."""
    side = [peer for peer in members if peer in ballots]
    if not has_quorum(members, losses):
        silent = [
            peer for peer in members if peer in losses and losses[peer].fate is LossKind.SILENT
        ]
        return NoQuorum(tuple(side), tuple(silent))

    healing = {peer: ballot for peer in side if isinstance(ballot := ballots[peer], Heal)}
    if len(healing) == len(side):
        return _regroup(list(healing.values()))
    if losses:
        # One cause is told: a rank that left may only have heard of a failure.
        first = min(losses.values(), key=lambda loss: (loss.fate is LossKind.LEFT, loss.reason))
        return Failed(tuple(peer for peer in members if losses.get(peer) == first), first.reason)
    if healing:
        return Failed(tuple(healing), "called heal() without voting")
    if late := [peer for peer in side if isinstance(ballots[peer], Late)]:
        return Overdue(tuple(late))
    return Agreed(sum(ballot.tally for ballot in ballots.values() if isinstance(ballot, Vote)))


def is_premature(decision: Decision, awaited: Container[int]) -> bool:
    """Whether a side would give up for want of members that may yet be proven dead."""
    return isinstance(decision, NoQuorum) and any(peer in awaited for peer in decision.silent)


def has_quorum(members: Sequence[int], losses: Mapping[int, Loss]) -> bool:
    """Whether those who are not lost may go on without the silent ones."""
    if all(loss.fate is not LossKind.SILENT for loss in losses.values()):
        return True
    counted = [
        peer for peer in members if peer not in losses or losses[peer].fate is not LossKind.DEAD
    ]
    side = len(members) - len(losses)
    return 2 * side > len(counted) or (2 * side == len(counted) and counted[0] not in losses)


def _regroup(ballots: list[Heal]) -> Healed:
    """The survivors in their old order, and then the newcomers.

    So rank 0 is always the longest-serving member, and what it broadcasts, as DDP's constructor
    does with the weights, never overwrites a survivor's state with a newcomer's.
    """
    process_ids = [ballot.process_id for ballot in ballots]
    taken = {process_id.rank for process_id in process_ids}
    offered = sorted(
        (process_id for ballot in ballots for process_id in ballot.waiting),
        key=lambda s: s.incarnation,
    )
    newest = {process_id.rank: process_id for process_id in offered if process_id.rank not in taken}
    newcomers = [newest[rank] for rank in sorted(newest)]
    return Healed((*process_ids, *newcomers), tuple(process_id.peer for process_id in newcomers))
