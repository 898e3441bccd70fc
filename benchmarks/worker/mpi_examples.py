"""The `solve` functions of three programs in examples/, as an expert would write them for mpi4py.

The arithmetic is the same, line for line. It is repeated here because the examples import ringway,
which the peers' environments lack.
"""

import math
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI  # type: ignore[import-not-found]
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Counts = NDArray[np.int32]

RATE = 0.2


def halo_exchange(world: MPI.Intracomm, size: int, steps: int) -> Floats:
    columns = max(n for n in range(1, math.isqrt(world.size) + 1) if world.size % n == 0)
    rows = world.size // columns
    row, column = divmod(world.rank, columns)
    height, width = len(range(row, size, rows)), len(range(column, size, columns))
    u = np.zeros((height + 2, width + 2))
    block = u[1:-1, 1:-1]
    if row == 0:
        u[0] = 100

    a_column = MPI.DOUBLE.Create_vector(height, 1, width + 2).Commit()

    def row_at(i: int) -> tuple[Any, ...]:
        return MPI.buffer(u[i, 1:-1]), MPI.DOUBLE

    def column_at(j: int) -> tuple[Any, ...]:
        return MPI.buffer(u.ravel()[width + 2 + j :]), 1, a_column

    north = world.rank - columns if row > 0 else MPI.PROC_NULL
    south = world.rank + columns if row < rows - 1 else MPI.PROC_NULL
    west = world.rank - 1 if column > 0 else MPI.PROC_NULL
    east = world.rank + 1 if column < columns - 1 else MPI.PROC_NULL
    sides = [
        (north, row_at(1), row_at(0)),
        (south, row_at(height), row_at(height + 1)),
        (west, column_at(1), column_at(0)),
        (east, column_at(width), column_at(width + 1)),
    ]

    for _ in range(steps):
        requests = []
        for neighbour, edge, halo in sides:
            requests += world.Irecv(halo, neighbour), world.Isend(edge, neighbour)
        MPI.Request.Waitall(requests)
        block += RATE * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * block)
    a_column.Free()
    return block


def task_farm(world: MPI.Intracomm, size: int, iterations: int) -> Counts:
    tasks = [(y, size, iterations) for y in np.linspace(-1.25, 1.25, size).tolist()]
    return np.array(_farm(world, _escape_times, tasks))


def _farm(world: MPI.Intracomm, function: Callable[..., Any], tasks: list[Any]) -> list[Any]:
    if world.rank == 0:
        return _manage(world, tasks)
    while (task := world.recv(None, 0)) is not None:
        world.send(function(*task), 0)
    return []


def _manage(world: MPI.Intracomm, tasks: list[Any]) -> list[Any]:
    """Receive from any source, since mpi4py's `irecv` must know the largest size of a result."""
    results = [None] * len(tasks)
    idle = list(range(1, world.size))
    assignments = {}
    status = MPI.Status()
    started = 0
    while started < len(tasks) or assignments:
        if started < len(tasks) and idle:
            worker = idle.pop()
            world.send(tasks[started], worker)
            assignments[worker] = started
            started += 1
        else:
            result = world.recv(status=status)
            worker = status.source
            results[assignments.pop(worker)] = result
            idle.append(worker)
    for worker in idle:
        world.send(None, worker)
    return results


def _escape_times(y: float, size: int, iterations: int) -> Counts:
    c = np.linspace(-2, 0.5, size) + 1j * y
    z, alive = np.zeros_like(c), np.arange(size)
    counts = np.zeros(size, np.int32)
    for _ in range(iterations):
        z = z * z + c
        near = abs(z) <= 2
        z, c, alive = z[near], c[near], alive[near]
        if not alive.size:
            break
        counts[alive] += 1
    return counts


def conjugate_gradients(world: MPI.Intracomm, size: int, tolerance: float) -> Floats:
    rows = len(range(world.rank, size, world.size))
    above = world.rank - 1 if world.rank > 0 else MPI.PROC_NULL
    below = world.rank + 1 if world.rank < world.size - 1 else MPI.PROC_NULL
    padded = np.zeros((rows + 2, size))
    direction = padded[1:-1]
    top, first, last, bottom = ((MPI.buffer(padded[i]), MPI.DOUBLE) for i in (0, 1, -2, -1))
    total = array("d", [0])
    total_message = MPI.buffer(total), MPI.DOUBLE

    def matrix_times_direction() -> Floats:
        world.Sendrecv(first, above, 0, bottom, below)
        world.Sendrecv(last, below, 0, top, above)
        product = 4 * direction - padded[:-2] - padded[2:]
        product[:, 1:] -= direction[:, :-1]
        product[:, :-1] -= direction[:, 1:]
        return product

    def dot(a: Floats, b: Floats) -> float:
        total[0] = np.vdot(a, b)
        world.Allreduce(MPI.IN_PLACE, total_message)
        return total[0]

    u = np.zeros((rows, size))
    residual = np.full((rows, size), 1 / (size + 1) ** 2)
    direction[:] = residual
    squared = dot(residual, residual)
    goal = tolerance**2 * squared
    while squared > goal:
        product = matrix_times_direction()
        step = squared / dot(direction, product)
        u += step * direction
        residual -= step * product
        previous, squared = squared, dot(residual, residual)
        direction *= squared / previous
        direction += residual
    return u
