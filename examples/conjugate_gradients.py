"""Conjugate gradients for Poisson's equation: -Δu = 1 on the unit square, and 0 on its edges.

    ringway run -n 4 examples/conjugate_gradients.py --size 255

Each rank owns a strip of the grid's rows. The sparse matrix is never stored: multiplying by it
takes one row from each neighbour, and a dot product takes an allreduce of one number. Any number of
ranks finds the same solution within rounding. On a fine grid its peak approaches 0.073671.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import ringway

Floats = NDArray[np.float64]


def solve(world: ringway.Group, size: int, tolerance: float) -> Floats:
    """Return this rank's rows of the solution, once the residual has shrunk by `tolerance`."""
    rows = len(range(world.rank, size, world.size))
    above = world.rank - 1 if world.rank > 0 else ringway.NO_RANK
    below = world.rank + 1 if world.rank < world.size - 1 else ringway.NO_RANK
    padded = np.zeros((rows + 2, size))  # the search direction, between the neighbours' rows
    direction = padded[1:-1]

    def matrix_times_direction() -> Floats:
        world.sendrecv(direction[0], above, padded[-1], below)
        world.sendrecv(direction[-1], below, padded[0], above)
        product = 4 * direction - padded[:-2] - padded[2:]
        product[:, 1:] -= direction[:, :-1]
        product[:, :-1] -= direction[:, 1:]
        return product

    def dot(a: Floats, b: Floats) -> float:
        return world.allreduce(float(np.vdot(a, b)))

    u = np.zeros((rows, size))
    residual = np.full((rows, size), 1 / (size + 1) ** 2)
    direction[:] = residual
    squared = dot(residual, residual)
    goal = tolerance**2 * squared
    while squared > goal:  # Every rank gets the same bits from allreduce, so all stop together.
        product = matrix_times_direction()
        step = squared / dot(direction, product)
        u += step * direction
        residual -= step * product
        previous, squared = squared, dot(residual, residual)
        direction *= squared / previous
        direction += residual
    return u


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Poisson's equation on all ranks.")
    parser.add_argument("--size", type=int, default=255, help="points along a side of the grid")
    parser.add_argument("--tolerance", type=float, default=1e-6, help="for the relative residual")
    parser.add_argument("--save", metavar="FILE.npy", help="where to write the solution")
    options = parser.parse_args()
    if not options.tolerance > 0:
        parser.error("--tolerance must be above 0")

    world = ringway.init()
    if options.size < world.size:
        parser.error(f"--size must be at least {world.size}, so that every rank has a row")

    strips = world.gather_object(solve(world, options.size, options.tolerance))
    if strips is not None:  # on rank 0
        u = np.concatenate(strips)
        print(f"peak of the solution: {u.max():.6f}")
        if options.save:
            np.save(options.save, u)


if __name__ == "__main__":
    main()
