"""Finds the first cause of a job's failure, and puts it into words.

The first rank to fail is often a victim: it raises as soon as its peer leaves the job, while that
peer is still printing its own traceback. So a victim says whom it blames, and we follow that.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ringway.errors import name_ranks
from ringway.launch.messages import RankExit, Report


class Cause(NamedTuple):
    ending: RankExit
    left_early: tuple[int, ...] = ()  # ranks that it blamed, which exited with 0
    stuck: tuple[int, ...] = ()  # ranks that it blamed, which the agent had to end
    evicted: tuple[RankExit, ...] = ()  # those of the first kind whose GPUs had failed


def first_cause(endings: Sequence[RankExit], blame: Mapping[int, Sequence[int]]) -> Cause | None:
    """None if no rank failed by itself. `endings` are in the order in which they happened."""
    failures = [ending for ending in endings if ending.failed]
    if not failures:
        return None
    chain = [failures[0]]
    while True:
        culprits = set(blame.get(chain[-1].rank, ())) - {chain[-1].rank}
        blamed = [ending for ending in failures if ending.rank in culprits]
        if not blamed:
            break
        unvisited = [ending for ending in blamed if ending not in chain]
        if not unvisited:  # they blame each other, so the order decides
            return Cause(blamed[0])
        chain.append(unvisited[0])

    others = [ending for ending in endings if ending.rank in culprits]
    return Cause(
        chain[-1],
        left_early=tuple(ending.rank for ending in others if not ending.forced),
        stuck=tuple(ending.rank for ending in others if ending.forced),
        evicted=tuple(ending for ending in others if ending.unfit),
    )


def pardon(index: int, endings: Sequence[RankExit], *, called_init: bool) -> str | None:
    """Why the failure of `endings[index]` does not fail a job that survives, if it does not."""
    ending = endings[index]
    if ending.status < 0:
        return "it was killed"
    if ending.dropped:
        return "the job went on without it"
    if not ending.joined:
        return "it was a replacement that never joined"
    survivors = [(at, one) for at, one in enumerate(endings) if _survived(one, called_init)]
    if any((ending.rank, ending.incarnation) in one.blames for _, one in survivors):
        return "a rank that saw it fail exited with 0"
    if not called_init and any(at > index for at, _ in survivors):
        return "a rank that outlived it exited with 0"
    return None


def cause_despite_survival(report: Report) -> Cause | None:
    """As `first_cause`, under --survive: None if a rank exited 0 and all failures are pardoned."""
    endings, called_init = report.endings, report.called_init
    if report.stillborn:
        return first_cause([ending for ending in endings if ending.joined], report.blame)
    guilty = [
        ending
        for index, ending in enumerate(endings)
        if ending.failed and not pardon(index, endings, called_init=called_init)
    ]
    if any(_survived(ending, called_init) for ending in endings):
        return first_cause(guilty, report.blame)
    # Nobody got through, so a pardoned failure may be the cause after all. Of each rank, only the
    # last member can be to blame, and it is the last group's loss that ended the job.
    last = {ending.rank: ending for ending in endings if ending.joined}
    last |= {ending.rank: ending for ending in endings if ending.joined and not ending.dropped}
    rest = [ending for ending in endings if last.get(ending.rank) is ending]
    members = [ending for ending in rest if not ending.dropped and ending not in guilty]
    dropped = [ending for ending in reversed(rest) if ending.dropped]
    return first_cause([*guilty, *members, *dropped], report.blame)


def _survived(ending: RankExit, called_init: bool) -> bool:
    is_member = (ending.joined or not called_init) and not ending.dropped
    return is_member and ending.status == 0 and not ending.forced


def explain(cause: Cause) -> str:
    """Completes "rank 3 ..."."""
    reasons = []
    if cause.ending.unfit:
        reasons.append(f"its GPU had failed ({cause.ending.unfit})")
    reasons += [f"rank {one.rank}'s GPU had failed ({one.unfit})" for one in cause.evicted]
    if cause.left_early:
        reasons.append(f"{name_ranks(cause.left_early)} had exited early, with code 0")
    if cause.stuck:
        reasons.append(f"{name_ranks(cause.stuck)} did not respond (still alive, perhaps frozen)")
    because = f" because {', and '.join(reasons)}" if reasons else ""
    where = f" on {cause.ending.node}" if cause.ending.node and not cause.ending.lost else ""
    return f"{cause.ending.how}{where}{because}"


def describe(cause: Cause, last_lines: Sequence[str]) -> str:
    """The summary of a failed job. `last_lines` are from the failed rank's stderr."""
    rank = cause.ending.rank
    headline = f"ringway: the job failed: rank {rank} {explain(cause)}."
    if not last_lines:
        return headline
    quoted = [f"  [{rank}] {line}" for line in last_lines]
    return "\n".join([f"{headline} The end of rank {rank}'s stderr:", *quoted])
