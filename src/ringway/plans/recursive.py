"""Recursive doubling and halving: about log2(size) rounds, with one partner each way in a round.

Allgather and reduce-scatter work on a *window*: the blocks from the rank's own upward, wrapping
round at the end. Windows double or halve, rounding up, so any number of ranks works with no extra
round and no extra data. Only the allreduce by doubling needs a power of two.
"""

from itertools import pairwise

from ringway.plans import direct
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


def doubling_allreduce(rank: int, size: int) -> Plan:
    """Partners swap their sums and both add them, the lower rank's first, so they get the same
    bits. The distance between partners doubles every round, and so does what a sum covers.

    That needs a *core* of ranks whose number is a power of two. Each *extra* rank beyond it is
    paired with a core rank, which takes its input first and gives it the result last.
    """
    if size == 2:
        return direct.allreduce(rank, size)
    core = 1 << (size.bit_length() - 1)
    if rank >= core:
        return plan(1, [Send(inputs(0), (rank - core,))], [Receive(rank - core, outputs(0))])

    def extra_of(member: int) -> tuple[int, ...]:
        return (member + core,) if member + core < size else ()

    partners = [rank ^ (1 << bit) for bit in range(core.bit_length() - 1)]
    rounds: list[list[Step]]
    if extra := extra_of(rank):
        rounds = [[Reduce((inputs(0), Peer(extra[0])), scratch(0), forward=(partners[0],))]]
    else:
        rounds = [[Send(inputs(0), (partners[0],))]]

    for turn, partner in enumerate(partners):
        mine = scratch(0) if turn > 0 or extra else inputs(0)
        theirs = Peer(partner, partial=turn > 0 or bool(extra_of(partner)))
        sources = (mine, theirs) if rank < partner else (theirs, mine)
        if partner == partners[-1]:
            rounds.append([Reduce(sources, outputs(0), forward=extra)])
        else:
            rounds.append([Reduce(sources, scratch(0), forward=(partners[turn + 1],))])
    return plan(1, *rounds)


def doubling_allgather(rank: int, size: int) -> Plan:
    """A rank starts with a window of its own block. In each round it doubles the window with
    blocks from the rank just past its end, and serves the rank as far below in the same way.
    """
    first, *later = _double(rank, size)
    start: list[Step] = [
        Send(inputs(rank), ((rank - 1) % size,)),
        Copy(inputs(rank), outputs(rank)),
    ]
    return plan(size, [*start, *first], *later)


def doubling_scan(rank: int, size: int) -> Plan:
    """A rank starts with the sum of its own input and the one below. In each round it doubles the
    range that its sum covers, by adding the sum of the rank just below that range.
    """
    return _scan(rank, size, offset=0)


def doubling_exclusive_scan(rank: int, size: int) -> Plan:
    """As `doubling_scan`, but a rank starts with the sum of the two inputs below its own."""
    return _scan(rank, size, offset=1)


def halving_reduce_scatter(rank: int, size: int) -> Plan:
    """A rank starts with a window of all blocks. In each round it sends the upper half to the rank
    at which that half starts, and adds what it gets from as far below to the lower half. In the
    end the window is its own block, and holds every rank's input.
    """
    return plan(size, *_halve(rank, size, forward=()))


def halving_allreduce(rank: int, size: int) -> Plan:
    """A reduce-scatter by halving, then an allgather by doubling that each owner starts by
    forwarding its sum.
    """
    if size == 2:
        return direct.sliced_allreduce(rank, size)
    return plan(size, *_halve(rank, size, forward=((rank - 1) % size,)), *_double(rank, size))


def _scan(rank: int, size: int, offset: int) -> Plan:
    """A scan in which a rank's sum ends with the input of the rank `offset` below it."""

    def above(*distances: int) -> tuple[int, ...]:
        return tuple(rank + distance for distance in distances if rank + distance < size)

    readers = above(*range(1, offset + 2))
    rounds: list[list[Step]] = [[Send(inputs(0), readers)] if readers else []]
    last = rank - offset
    if last < 0:
        return plan(1, *rounds, [Reduce((), outputs(0))])

    distances = [1 << bit for bit in range(1, (size - 1).bit_length())]
    pair = range(max(last - 1, 0), last + 1)
    sources = tuple(inputs(0) if source == rank else Peer(source) for source in pair)
    while distances and distances[0] <= last:
        distance = distances.pop(0)
        rounds.append([Reduce(sources, scratch(0), forward=above(distance))])
        sources = (Peer(rank - distance, partial=True), scratch(0))
    # The sum is now complete, and all ranks that still need it get it before it is rounded.
    if waiting := above(*distances):
        rounds.append([Reduce(sources, scratch(0), forward=waiting)])
        sources = (scratch(0),)
    return plan(1, *rounds, [Reduce(sources, outputs(0))])


def _halve(rank: int, size: int, forward: tuple[int, ...]) -> list[list[Step]]:
    window = _window(rank, size)
    rounds: list[list[Step]] = []
    for wide, narrow in pairwise(_widths(size)):
        first, last = wide == size, narrow == 1
        held = inputs if first else scratch
        upper, lower = window[narrow:wide], window[: wide - narrow]
        sources = (held(*lower), Peer((rank - narrow) % size, partial=not first))
        steps: list[Step] = [
            Send(held(*upper), ((rank + narrow) % size,)),
            Reduce(sources, outputs(rank), forward) if last else Reduce(sources, scratch(*lower)),
        ]
        if first and size % 2:
            # Nothing is added to the middle block, but later frames come from SCRATCH alone.
            middle = window[narrow - 1]
            steps.append(Reduce((inputs(middle),), scratch(middle)))
        rounds.append(steps)
    return rounds


def _double(rank: int, size: int) -> list[list[Step]]:
    """The rounds of an allgather, but for the sending of the rank's own block."""
    window = _window(rank, size)
    rounds: list[list[Step]] = []
    for narrow, wide in pairwise(reversed(_widths(size))):
        send = Send(outputs(*window[: wide - narrow]), ((rank - narrow) % size,))
        receive = Receive((rank + narrow) % size, outputs(*window[narrow:wide]))
        rounds.append([send, receive] if narrow > 1 else [receive])
    return rounds


def _window(rank: int, size: int) -> tuple[int, ...]:
    return (*range(rank, size), *range(rank))


def _widths(size: int) -> list[int]:
    """The widths of a window as it halves: for 11 ranks 11, 6, 3, 2, 1."""
    widths = [size]
    while widths[-1] > 1:
        widths.append((widths[-1] + 1) // 2)
    return widths
