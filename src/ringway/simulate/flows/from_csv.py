"""Reads a scenario from CSV."""

import re
import warnings

from ringway.files import FileError
from ringway.simulate.flows.scenario import FlowSpec, Location, Priority, Scenario
from ringway.tables import Table, parse_table
from ringway.units import parse_size

_COLUMNS = {
    "source": ("src", "from", "sender"),
    "destination": ("dst", "dest", "to", "target", "receiver"),
    "size": ("bytes", "nbytes"),
    "start": ("start_time", "time", "timestamp", "arrival"),
    "name": ("id", "flow", "flow_id"),
    "after": ("depends_on",),
    "priority": (),
}


def parse_csv(text: str, path: str) -> Scenario:
    """Parse a table of flows. Raises FileError, and warns of what it assumes or ignores."""
    table = parse_table(text, path, _COLUMNS, optional=("start", "name", "after", "priority"))
    if table.ignored:
        warnings.warn(f"these columns are not used: {table.ignored!a:.200}", stacklevel=4)
    sizes = table.numbers("size", parse_size, whole=True).tolist()
    starts = table.moments("start", default=0).tolist()
    for note in table.notes:
        warnings.warn(note, stacklevel=4)
    ends = table.texts("source"), table.texts("destination")
    flows = list(map(FlowSpec, sizes, *ends, starts))
    if "name" in table or "after" in table or "priority" in table:
        _add_details(flows, table)

    def error(where: Location, cause: str) -> FileError:
        return table.error(int(where[1]), f"{where[2]}: {cause}" if where[2:] else cause)

    return Scenario(error, flows)


def _add_details(flows: list[FlowSpec], table: Table) -> None:
    priorities = table.numbers("priority", whole=True, default=0, least=-(2**31)).tolist()
    names = table.texts("name")
    known = set(names)
    for flow, name, after, priority in zip(
        flows, names, table.texts("after"), priorities, strict=True
    ):
        flow.name, flow.priority = name or None, Priority(priority)
        if after:
            dependencies = [after] if after in known else re.findall(r"[^\s,;]+", after)
            # If the flows have names, a number that names none of them is a mistake, and no index.
            flow.after = [
                int(one[:20]) if one.isdecimal() and "name" not in table else one
                for one in dependencies
            ]
