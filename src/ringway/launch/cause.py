"""Finds the first cause of a job's failure, and puts it into words.

The first rank to fail is often a victim: it raises as soon as its peer leaves the job, while that
peer is still printing its own traceback. So a victim says whom it blames, and we follow that.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ringway.errors import name_ranks
from ringway.launch.messages import Ending


class Cause(NamedTuple):
    ending: Ending
    left_early: tuple[int, ...] = ()  # ranks that it blamed, which exited with 0
    stuck: tuple[int, ...] = ()  # ranks that it blamed, which the keeper had to end


def first_cause(endings: Sequence[Ending], blame: Mapping[int, Sequence[int]]) -> Cause | None:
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
    )


def describe(cause: Cause, last_lines: Sequence[str]) -> str:
    """The summary of a failed job. `last_lines` are from the failed rank's stderr."""
    rank = cause.ending.rank
    reasons = []
    if cause.left_early:
        reasons.append(f"{name_ranks(cause.left_early)} had exited early, with code 0")
    if cause.stuck:
        reasons.append(f"{name_ranks(cause.stuck)} did not respond (still alive, perhaps frozen)")
    because = f" because {', and '.join(reasons)}" if reasons else ""
    headline = f"ringway: the job failed: rank {rank} {cause.ending.how}{because}."
    if not last_lines:
        return headline
    quoted = [f"  [{rank}] {line}" for line in last_lines]
    return "\n".join([f"{headline} The end of rank {rank}'s stderr:", *quoted])
