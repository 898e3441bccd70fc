"""Says why flows can never finish."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ringway.errors import Error
from ringway.simulate.parts import FINISHED, PENDING, Flow, State
from ringway.text import printable

if TYPE_CHECKING:
    from ringway.simulate.simulation import Simulation

_MOST_NAMED = 5
_LONGEST_TRAIL = 200  # each step looks at all flows


class StuckError(Error):
    """Nothing more happens in a simulation, and `flows` have not ended."""

    __module__ = "ringway.simulate"

    def __init__(self, message: str, flows: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.flows = tuple(flows)  # their numbers


def stuck(simulation: "Simulation") -> StuckError:
    stages = simulation._timeline.stages()
    unfinished = np.flatnonzero(stages < FINISHED)
    # Causes first: a pending flow only waits for others.
    ordered = unfinished[np.argsort(stages[unfinished] == PENDING, kind="stable")]
    circle = _circle(simulation, int(ordered[0]))
    named = [simulation.flow(number) for number in (circle or ordered.tolist())[:_MOST_NAMED]]
    ending = ", and so on itself" if circle else ""
    lines = [f"  flow {flow.name} {_obstacle(simulation, flow)}{ending}" for flow in named]
    if more := len(unfinished) - len(named):
        lines.append(f"  and {more} more")
    count = "1 flow" if len(unfinished) == 1 else f"{len(unfinished)} flows"
    headline = f"{count} can never finish; nothing happens after {simulation.now:g} s"
    return StuckError("\n".join(map(printable, [headline, *lines])), unfinished.tolist())


def _circle(simulation: "Simulation", number: int) -> list[int]:
    """The circle of dependencies that a flow leads into, if it does so soon."""
    trail: list[int] = []
    while number not in trail:
        if len(trail) == _LONGEST_TRAIL or simulation.flow(number).state is not State.PENDING:
            return []
        trail.append(number)
        number = simulation._timeline.dependencies(number)[0]
    return trail[trail.index(number) :]


def _obstacle(simulation: "Simulation", flow: Flow) -> str:
    gate = simulation._gate
    match flow.state:
        case State.PREEMPTED:
            return "was preempted, and is never resumed"
        case State.WAITING_FOR_MEMORY:
            memory = flow._memory
            assert memory is not None
            needs = f"needs {flow._need:,} bytes of memory on {memory.name}"
            if flow._need > memory.capacity:
                return f"{needs}, which has only {memory.capacity:,}"
            ahead = ", and an earlier flow waits for more" if flow._need <= memory.free else ""
            held = _names(gate.holders(memory))
            return f"{needs}; {memory.free:,} are free{ahead}, and the rest is held by {held}"
        case State.WAITING_FOR_LINK:
            link = next(one for one in flow._path.limited if len(gate.holders(one)) == one.limit)
            return f"waits for its turn on link {link.name}, behind {_names(gate.holders(link))}"
        case State.RUNNING:
            if dead := [link.name for link in flow.path if link.bandwidth == 0]:
                return f"waits for link {dead[0]}, which has failed and never returns"
            return "is too slow for its finish to be a number"
    awaited = list(map(simulation.flow, simulation._timeline.dependencies(flow.number)))
    return f"depends on {_names(awaited)}"


def _names(flows: Sequence[Flow]) -> str:
    more = f" and {len(flows) - _MOST_NAMED} more" if len(flows) > _MOST_NAMED else ""
    names = ", ".join(flow.name for flow in flows[:_MOST_NAMED])
    return f"{'flow' if len(flows) == 1 else 'flows'} {names}{more}"
