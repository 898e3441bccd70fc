"""Reads a workload, from a case in JSON or a trace in SWF."""

import os

from ringway.files import FileError, read_text
from ringway.simulate.queue.cases import parse_case
from ringway.simulate.queue.swf import parse_swf
from ringway.simulate.queue.workload import Workload
from ringway.units import MiB

_LIMIT = 256 * MiB


def read_workload(
    path: str | os.PathLike[str],
    *,
    case: str | None = None,
    workers: int | None = None,
    cpus: int | None = None,
) -> Workload:
    """Read a workload. Raises ValueError.

    `case` picks from a file of several cases, by name. A trace runs on `workers` with `cpus` each.
    """
    path = os.fspath(path)
    text = read_text(path, _LIMIT)
    if not text.strip():
        raise FileError(path, "the file is empty")
    if path.lower().endswith(".json") or text.lstrip().startswith(("{", "[")):
        if (workers, cpus) != (None, None):
            raise FileError(path, "a case has its own workers; --workers and --cpus are for traces")
        return parse_case(text, path, case)
    if case is not None:
        raise FileError(path, "this is a trace, and --case is for a JSON file of cases")
    return parse_swf(text, path, workers, cpus)
