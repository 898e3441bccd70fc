"""A task farm that computes the Mandelbrot set, one row of the image for each task.

    ringway run -n 4 examples/task_farm.py --size 1000

Some rows take far longer than others, so rank 0 gives the next one to whichever worker is free.
`farm` works for any function whose arguments and results can be pickled.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ringway

Counts = NDArray[np.int32]


def farm(world: ringway.Group, function: Callable[..., Any], tasks: list[Any]) -> list[Any]:
    """Return `function(*task)` for each of rank 0's tasks, in order. Other ranks get no results."""
    if world.size == 1:
        return [function(*task) for task in tasks]
    if world.rank == 0:
        return manage(world, tasks)
    while (task := world.recv_object(0)) is not None:
        world.send_object(function(*task), 0)
    return []


def manage(world: ringway.Group, tasks: list[Any]) -> list[Any]:
    """Keep every worker busy until all tasks are done, and then tell the workers to stop."""
    results = [None] * len(tasks)
    idle = list(range(1, world.size))
    replies, assignments = [], []
    started = 0
    while started < len(tasks) or replies:
        if started < len(tasks) and idle:
            worker = idle.pop()
            world.send_object(tasks[started], worker)
            replies.append(world.irecv_object(worker))
            assignments.append((worker, started))
            started += 1
        else:
            ended = ringway.wait_any(replies)
            worker, number = assignments.pop(ended)
            results[number] = replies.pop(ended).wait()
            idle.append(worker)
    for worker in idle:
        world.send_object(None, worker)
    return results


def escape_times(y: float, size: int, iterations: int) -> Counts:
    """Return how many iterations each point of one row survives."""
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


def solve(world: ringway.Group, size: int, iterations: int) -> Counts:
    """Return the image on rank 0, and an empty array on the other ranks."""
    tasks = [(y, size, iterations) for y in np.linspace(-1.25, 1.25, size).tolist()]
    return np.array(farm(world, escape_times, tasks))


def main() -> None:
    parser = argparse.ArgumentParser(description="Compute the Mandelbrot set on all ranks.")
    parser.add_argument("--size", type=int, default=1000, help="points along a side of the image")
    parser.add_argument("--iterations", type=int, default=100, help="the most for one point")
    parser.add_argument("--save", metavar="FILE.npy", help="where to write the image")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be at least 1")

    world = ringway.init()
    image = solve(world, options.size, options.iterations)
    if world.rank == 0:
        print(f"{np.sum(image == options.iterations)} of {image.size} points are in the set")
        if options.save:
            np.save(options.save, image)


if __name__ == "__main__":
    main()
