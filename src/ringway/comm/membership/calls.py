"""The caller's side of `agree`, `heal` and a replacement's `init`: waiting, and wording the end."""

import contextlib
from typing import TYPE_CHECKING

from ringway import errors
from ringway.comm.error_messages import evict, warn_still_waiting
from ringway.comm.membership.manager import PendingDecision
from ringway.comm.membership.messages import (
    Agreed,
    Decision,
    Failed,
    Healed,
    NoQuorum,
    Overdue,
    Urgency,
)

if TYPE_CHECKING:
    from ringway.comm.group import Group
    from ringway.comm.job import Job

# In seconds:
_SLICE = 0.05
_ASK_EVERY = 0.25  # who is there, once it is nearly time to name the absent
_LAST_CALL = 0.25  # after the timeout, for those whose plain vote has only just been broken off


def finish_vote(group: "Group", ballot: int, waited: float) -> int:
    """The tally of a vote that was interrupted, or the error that all survivors get."""
    round = max(group._handle.last_vote()[0], group._next_round)
    pending = group._job.membership_thread.vote(group, round, ballot)
    decision = _await(group, pending, "agree()", waited)
    group._next_round = round + 1
    match decision:
        case Agreed(tally):
            return tally
        case Failed(peers, reason):
            raise group._reporter.failure(_subject(group, "agree()"), _ranks(group, peers), reason)
        case Overdue(peers):
            late = group._reporter.name_ranks(_ranks(group, peers))
            raise errors.DeadlineError(f"{_subject(group, 'agree()')} timed out waiting for {late}")
    raise ValueError(f"{group._name} has been healed; use the group that heal() returned")


def heal(group: "Group") -> "Group":
    group._job.expects_failures = True
    group._handle.revoke_if_member_failed()
    group._closing.start()  # so that members that are still in a call hear of it
    if group._successor is None:
        _await(group, group._job.membership_thread.heal(group), "heal()")
    assert group._successor is not None
    with contextlib.suppress(errors.Error):
        group._finish_closing()
    return group._successor


def await_admission(job: "Job", pending: PendingDecision) -> None:
    """The survivors call `heal` when it suits them, so this has no timeout."""
    waited, warn_at = 0.0, job.settings.warn_after
    while not pending.done.wait(_SLICE):
        if (waited := waited + _SLICE) >= warn_at:
            warn_still_waiting(
                f"the replacement of rank {job.rank} has waited {warn_at:g} s "
                "for the other ranks to call heal()"
            )
            warn_at *= 2
    if not isinstance(pending.decision, Healed):
        raise _why_out(job, pending.decision, "the world group")


def _await(group: "Group", pending: PendingDecision, call: str, waited: float = 0) -> Decision:
    job, timeout = group._job, group._handle.timeout
    warn_at = job.settings.warn_after
    ask_at = min(timeout, warn_at) / 3
    waited = min(waited, timeout)
    while warn_at <= waited:
        warn_at *= 2

    def complaint(seconds: float) -> str:
        whom = group._reporter.name_ranks(_ranks(group, tuple(pending.absent)))
        whom = f" for {whom}" if pending.absent else ""
        return f"rank {group.rank} has waited {seconds:g} s{whom} in {_subject(group, call)}"

    while not pending.done.wait(_SLICE):
        waited += _SLICE  # and not by the clock: a job that is suspended does not wait
        overdue = waited >= timeout + _LAST_CALL
        if overdue and call == "heal()":  # the ballot stands, so calling again goes on
            raise errors.DeadlineError(complaint(timeout))
        if waited >= ask_at:
            job.membership_thread.urge(group, Urgency.HURRY if overdue else Urgency.ANSWER)
            ask_at = waited + _ASK_EVERY
        if waited >= warn_at:
            warn_still_waiting(complaint(warn_at))
            warn_at *= 2
    if pending.decision is None or isinstance(pending.decision, NoQuorum):
        raise _why_out(job, pending.decision, group._name)
    return pending.decision


def _why_out(job: "Job", decision: Decision | None, name: str) -> BaseException:
    if isinstance(decision, NoQuorum):
        silent = errors.name_ranks(map(job.directory.rank_of, decision.silent))
        side = errors.name_ranks(map(job.directory.rank_of, decision.side))
        return errors.EvictedError(
            f"rank {job.rank} cannot go on in {name}: it has lost touch with {silent}, and its "
            f"own side, {side}, has no majority. The others may be going on without it.\n"
            "  A rank counts as dead only if its own host says so: another rank there, or "
            "`ringway run --survive`.\n"
            "  Silence or a refused connection may also be a split of the network."
        )
    if job.evicted():
        return evict(job)
    return SystemExit() if job.ends_this_thread() else ValueError(f"{name} is closed")


def _ranks(group: "Group", peers: tuple[int, ...]) -> list[int]:
    return [rank for rank, peer in enumerate(group._peers) if peer in peers]


def _subject(group: "Group", call: str) -> str:
    return f"{call} on {group._name}"
