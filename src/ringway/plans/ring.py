"""Ring algorithms: a rank takes from the rank below it and sends to the one above, and to no other.

Each link carries the least data possible, one block at a time, but the rounds grow with the ranks.
"""

from ringway.plans.steps import (
    Copy,
    Peer,
    Plan,
    Receive,
    Reduce,
    Send,
    Step,
    inputs,
    outputs,
    plan,
    scratch,
)


def reduce_scatter(rank: int, size: int) -> Plan:
    """Each block starts just above its owner and goes once round the ring. Every rank on the way
    adds its input and passes the sum on, and the owner, which comes last, keeps it.
    """
    return plan(size, *_sum_round_the_ring(rank, size, forward=()))


def allgather(rank: int, size: int) -> Plan:
    """Each block starts at its owner and goes round the ring. Every rank on the way keeps it."""
    first, *later = _pass_round_the_ring(rank, size)
    start: list[Step] = [
        Send(inputs(rank), ((rank + 1) % size,)),
        Copy(inputs(rank), outputs(rank)),
    ]
    return plan(size, [*start, *first], *later)


def allreduce(rank: int, size: int) -> Plan:
    """A reduce-scatter, then an allgather that each owner starts by forwarding its sum."""
    return plan(
        size,
        *_sum_round_the_ring(rank, size, forward=((rank + 1) % size,)),
        *_pass_round_the_ring(rank, size),
    )


def _sum_round_the_ring(rank: int, size: int, forward: tuple[int, ...]) -> list[list[Step]]:
    below, above = (rank - 1) % size, (rank + 1) % size
    rounds: list[list[Step]] = [[Send(inputs(below), (above,))]]
    for hops in range(1, size):
        block = (below - hops) % size
        sources = (Peer(below, partial=hops > 1), inputs(block))
        if block == rank:
            rounds.append([Reduce(sources, outputs(block), forward)])
        else:
            rounds.append([Reduce(sources, scratch(block), forward=(above,), keep=False)])
    return rounds


def _pass_round_the_ring(rank: int, size: int) -> list[list[Step]]:
    """The rounds of an allgather, but for the sending of the rank's own block."""
    below, above = (rank - 1) % size, (rank + 1) % size
    rounds: list[list[Step]] = [[Receive(below, outputs(below))]]
    for hops in range(2, size):
        block = (rank - hops) % size
        newest = (block + 1) % size
        rounds.append([Send(outputs(newest), (above,)), Receive(below, outputs(block))])
    return rounds
