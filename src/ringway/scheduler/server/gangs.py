"""Attempts with ranks on several workers: each one's part, and the verdict on the whole."""

import random
from collections.abc import Mapping, Sequence
from ipaddress import ip_address

from msgspec.structs import replace

from ringway.launch.messages import rank_ranges
from ringway.launch.outcome import explain, first_cause
from ringway.launch.queue_agent.messages import Ended, NodePart
from ringway.scheduler.server.jobs import RunningAttempt
from ringway.scheduler.server.node import Node

_PORTS = range(20000, 29400)  # below those that Linux hands out, and those of torchrun

# What ends one part makes ranks fail in the others, so these come before any rank's failure.
_CAUSES = ("lost", "gpu-failed", "failed", "timed-out", "cancelled")


def spans(run: RunningAttempt, workers: Sequence[Node]) -> list[NodePart]:
    """Also picks the run's port."""
    taken = {other.port for other in workers[0].runs.values()}
    run.port = next((port for port in random.sample(_PORTS, 20) if port not in taken), _PORTS[0])
    # A node on the server's machine may have come through loopback, where others cannot reach it.
    assert workers[0].node is not None
    addresses = [workers[0].node.address, *(worker.our_address for worker in workers)]
    address = next((one for one in addresses if not ip_address(one).is_loopback), addresses[0])
    counts = [len(part.seats) for part in run.seating.parts]
    return [NodePart(share, sum(counts), address, run.port) for share in rank_ranges(counts)]


def verdict(ends: Mapping[str, Ended]) -> Ended:
    """`ends` has those of all parts, by worker and in the order in which they came."""
    parts = list(ends.values())
    if stopped := [end for end in parts if not end.exits]:
        whole = min(stopped, key=lambda end: _CAUSES.index(end.result))
    else:
        endings = [ending for end in parts for ending in end.exits]
        blame = dict(pair for end in parts for pair in end.blame)
        if (cause := first_cause(endings, blame)) is None:
            whole = next((end for end in parts if end.reason), parts[0])
        else:
            worker = next(name for name, end in ends.items() if cause.rank_exit in end.exits)
            reason = f"rank {cause.rank_exit.rank} on {worker} {explain(cause)}"
            whole = replace(ends[worker], exit_code=cause.rank_exit.exit_code, reason=reason)
    return replace(
        whole, started=min(end.started for end in parts), ended=max(end.ended for end in parts)
    )
