"""Explains why flows can never finish."""

from collections.abc import Sequence

import numpy as np

from ringway.errors import Error
from ringway.simulate.admission import Gate
from ringway.simulate.parts import FINISHED, PENDING, Context, Flow, State
from ringway.text import printable

_MAX_NAMED = 5
_MAX_CHAIN = 200  # bounded, because each step scans all flows


class StuckError(Error):
    """A simulation has no more events, but some flows have not ended."""

    __module__ = "ringway.simulate"

    def __init__(self, message: str, flows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.flows = tuple(flows)  # the numbers of the flows that have not ended


def stuck_error(context: Context, gate: Gate) -> StuckError:
    """Return an error that says what the first few unfinished flows wait for."""
    stages = context.timeline.stages()
    unfinished = np.flatnonzero(stages < FINISHED)
    # Name the causes first: a pending flow only waits for others.
    ordered = unfinished[np.argsort(stages[unfinished] == PENDING, kind="stable")]
    cycle = _cycle(context, int(ordered[0]))
    named = [context.flow(number) for number in (cycle or ordered.tolist())[:_MAX_NAMED]]
    ending = ", and so on itself" if cycle else ""
    lines = [f"  flow {flow.name} {_reason(context, gate, flow)}{ending}" for flow in named]
    if more := len(unfinished) - len(named):
        lines.append(f"  and {more} more")
    count = "1 flow" if len(unfinished) == 1 else f"{len(unfinished)} flows"
    headline = f"{count} can never finish; nothing happens after {context.timeline.now:g} s"
    return StuckError("\n".join(map(printable, [headline, *lines])), unfinished.tolist())


def _cycle(context: Context, number: int) -> list[int]:
    """Return the cycle of dependencies that a flow leads into, or [] if none is near."""
    chain: list[int] = []
    while number not in chain:
        if len(chain) == _MAX_CHAIN or context.flow(number).state is not State.PENDING:
            return []
        chain.append(number)
        number = context.timeline.dependencies(number)[0]
    return chain[chain.index(number) :]


def _reason(context: Context, gate: Gate, flow: Flow) -> str:
    match flow.state:
        case State.PREEMPTED:
            return "was preempted, and is never resumed"
        case State.WAITING_FOR_MEMORY:
            memory = flow._memory
            assert memory is not None
            needs = f"needs {flow._memory_bytes:,} bytes of memory on {memory.name}"
            if flow._memory_bytes > memory.capacity:
                return f"{needs}, which has only {memory.capacity:,}"
            ahead = (
                ", and an earlier flow waits for more" if flow._memory_bytes <= memory.free else ""
            )
            held = _names(gate.holders(memory))
            return f"{needs}; {memory.free:,} are free{ahead}, and the rest is held by {held}"
        case State.WAITING_FOR_LINK:
            link = next(one for one in flow._path.limited if len(gate.holders(one)) == one.limit)
            return f"waits for its turn on link {link.name}, behind {_names(gate.holders(link))}"
        case State.RUNNING:
            if dead := [link.name for link in flow.path if link.bandwidth == 0]:
                return f"waits for link {dead[0]}, which has failed and never returns"
            return "is too slow for its finish to be a number"
    awaited = list(map(context.flow, context.timeline.dependencies(flow.number)))
    return f"depends on {_names(awaited)}"


def _names(flows: Sequence[Flow]) -> str:
    more = f" and {len(flows) - _MAX_NAMED} more" if len(flows) > _MAX_NAMED else ""
    names = ", ".join(flow.name for flow in flows[:_MAX_NAMED])
    return f"{'flow' if len(flows) == 1 else 'flows'} {names}{more}"
