"""Builds one rank's call for each operation, and the result that the call must give."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ringway.bench.values import Array, Values

if TYPE_CHECKING:
    from ringway import Group


@dataclass(frozen=True)
class Call:
    """A prepared call and its expected output. It leaves its input alone, so it can be repeated."""

    make: Callable[[], object]
    out: Array
    expected: Array


def prepare(world: "Group", operation: str, count: int, values: Values, op: str) -> Call:
    """Prepare this rank's call. `count` is in elements, as `Sweep.counts` gives it."""
    rank, size = world.rank, world.size
    is_root = rank == 0
    part = count // size
    x = values.of(rank, part if operation in ("allgather", "gather") else count)

    expected = _expected(operation, count, values, rank, size)
    out = (expected == 0).astype(values.dtype)  # wrong everywhere, until the call has written it
    make: Callable[[], object]
    match operation:
        case "allreduce":
            make = partial(world.allreduce, x, op, out=out)
        case "reduce":
            make = partial(world.reduce, x, 0, op, out=out if is_root else None)
        case "scan":
            make = partial(world.scan, x, op, out=out)
        case "broadcast":
            out = x if is_root else out
            make = partial(world.broadcast, out)
        case "allgather":
            make = partial(world.allgather, x, out=out)
        case "gather":
            make = partial(world.gather, x, out=out if is_root else None)
        case "scatter":
            make = partial(world.scatter, x if is_root else None, out=out)
        case "reduce-scatter":
            make = partial(world.reduce_scatter, x, op, out=out)
        case "alltoall":
            make = partial(world.alltoall, x, out=out)
        case "sendrecv":
            make = partial(world.sendrecv, x, (rank + 1) % size, out, (rank - 1) % size)
        case "barrier":
            make = world.barrier
        case _:
            raise ValueError(f"there is no operation {operation!r}")
    return Call(make, out, expected)


def _expected(operation: str, count: int, values: Values, rank: int, size: int) -> Array:
    part = count // size
    match operation:
        case "reduce" | "gather" if rank != 0:
            return np.empty(0, values.dtype)
        case "allreduce" | "reduce":
            return values.reduced(size, count)
        case "scan":
            return values.reduced(rank + 1, count)
        case "broadcast":
            return values.of(0, count)
        case "allgather" | "gather":
            return np.concatenate([values.of(peer, part) for peer in range(size)])
        case "scatter":
            return values.of(0, part, rank * part)
        case "reduce-scatter":
            return values.reduced(size, part, rank * part)
        case "alltoall":
            return np.concatenate([values.of(peer, part, rank * part) for peer in range(size)])
        case "sendrecv":
            return values.of((rank - 1) % size, count)
        case _:
            return np.empty(0, values.dtype)
