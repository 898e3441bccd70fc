"""Pipelines: the ranks form a chain, and each passes the data on to the next.

The engine runs a plan once per segment, so with many segments all links are busy at once, and each
carries the data only once.
"""

from ringway.plans.steps import (
    Copy,
    Peer,
    Plan,
    Receive,
    Reduce,
    Send,
    inputs,
    outputs,
    plan,
    scratch,
)


def broadcast(rank: int, size: int, root: int) -> Plan:
    """The chain starts at the root. Each rank receives the data, and then sends it on."""
    below, above = (rank - 1) % size, (rank + 1) % size
    if rank == root:
        return plan(1, [Send(inputs(0), (above,))])
    send_on = [Send(outputs(0), (above,))] if above != root else []
    return plan(1, [Receive(below, outputs(0))], send_on)


def reduce(rank: int, size: int, root: int) -> Plan:
    """The chain ends at the root. Each rank adds its input to the sum from below, and forwards."""
    below, above = (rank - 1) % size, (rank + 1) % size
    if below == root:
        return plan(1, [Send(inputs(0), (above,))])
    sources = (Peer(below, partial=below != (root + 1) % size), inputs(0))
    if rank == root:
        return plan(1, [Reduce(sources, outputs(0))])
    return plan(1, [Reduce(sources, scratch(0), forward=(above,), keep=False)])


def scan(rank: int, size: int) -> Plan:
    """Each rank adds its input to the sum from below and forwards that, still unrounded. Then it
    rounds the same sum into its own result.
    """
    if rank == 0:
        return plan(1, [Send(inputs(0), (1,)), Copy(inputs(0), outputs(0))])
    sources = (_from_below(rank), inputs(0))
    if rank == size - 1:
        return plan(1, [Reduce(sources, outputs(0))])
    return plan(
        1,
        [Reduce(sources, scratch(0), forward=(rank + 1,))],
        [Reduce((scratch(0),), outputs(0))],
    )


def exclusive_scan(rank: int, size: int) -> Plan:
    """Each rank holds the sum from below, forwards it with its input added, and only then rounds
    it into its own result, which may take the input's place.
    """
    if rank == 0:
        return plan(1, [Send(inputs(0), (1,))], [Reduce((), outputs(0))])
    if rank == size - 1:
        return plan(1, [Reduce((_from_below(rank),), outputs(0))])
    return plan(
        1,
        [Reduce((_from_below(rank),), scratch(0))],
        [Reduce((scratch(0), inputs(0)), scratch(0), forward=(rank + 1,), keep=False)],
        [Reduce((scratch(0),), outputs(0))],
    )


def _from_below(rank: int) -> Peer:
    return Peer(rank - 1, partial=rank > 1)  # rank 0 sends its raw input
