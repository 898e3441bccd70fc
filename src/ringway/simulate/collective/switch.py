"""An allreduce in which an NVSwitch adds. No engine runs it, so it is not in the catalog.

The switch takes part as one more rank, the last, whose input is the operator's identity. Each GPU
owns a slice. It has the switch add up that slice, and then has the switch hand the sum to all. So
a link carries the data (1 + 1/n) times each way, where a ring's carries it nearly twice.
"""

from ringway.plans.steps import (
    Blocks,
    Peer,
    Plan,
    Receive,
    Reduce,
    Send,
    Step,
    inputs,
    outputs,
    plan,
)

IN_SWITCH = "in-switch"


def allreduce(rank: int, gpus: int) -> Plan:
    """Return the plan of one of the `gpus`, or of the switch if `rank` equals `gpus`."""
    blocks = everyone = tuple(range(gpus))
    rounds: list[list[Step]] = []
    if rank < gpus:
        rounds += ([Send(inputs(block), (gpus,))] for block in blocks)
        rounds += [Receive(gpus, outputs(rank))], [Send(outputs(rank), (gpus,))]
        rounds += ([Receive(gpus, outputs(block))] for block in blocks)
        return plan(gpus, *rounds)
    for block in blocks:
        terms: tuple[Blocks | Peer, ...] = (*map(Peer, everyone), inputs(block))
        rounds.append([Reduce(terms, outputs(block), forward=(block,), keep=False)])
    for block in blocks:
        rounds += [Receive(block, outputs(block))], [Send(outputs(block), everyone)]
    return plan(gpus, *rounds)
