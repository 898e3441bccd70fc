"""Heat spreading over a square plate, with the ranks arranged in a two-dimensional grid.

    ringway run -n 4 examples/halo_exchange.py --size 256 --steps 1000

Each rank owns a block of the plate, and around it a halo: a copy of its neighbours' nearest points.
A step refreshes the halo and then updates the block. Any number of ranks computes the same bits.
"""

import argparse
import math

import numpy as np
from numpy.typing import NDArray

import ringway

Floats = NDArray[np.float64]

RATE = 0.2  # diffusivity times time step over spacing squared; above 0.25 the steps are unstable


def process_grid(ranks: int) -> tuple[int, int]:
    """Return the rows and columns of the squarest grid of this many ranks."""
    columns = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    return ranks // columns, columns


def solve(world: ringway.Group, size: int, steps: int) -> Floats:
    """Return this rank's block of a plate whose top edge is held at 100°, and the others at 0°."""
    rows, columns = process_grid(world.size)
    row, column = divmod(world.rank, columns)
    height, width = len(range(row, size, rows)), len(range(column, size, columns))
    u = np.zeros((height + 2, width + 2))
    block = u[1:-1, 1:-1]
    if row == 0:
        u[0] = 100

    # Calls with NO_RANK do nothing, so at the plate's edges the halo keeps its temperature.
    north = world.rank - columns if row > 0 else ringway.NO_RANK
    south = world.rank + columns if row < rows - 1 else ringway.NO_RANK
    west = world.rank - 1 if column > 0 else ringway.NO_RANK
    east = world.rank + 1 if column < columns - 1 else ringway.NO_RANK
    sides = [
        (north, block[0], u[0, 1:-1]),
        (south, block[-1], u[-1, 1:-1]),
        (west, block[:, 0], u[1:-1, 0]),
        (east, block[:, -1], u[1:-1, -1]),
    ]

    for _ in range(steps):
        requests = []
        for neighbour, edge, halo in sides:
            requests += world.irecv(halo, neighbour), world.isend(edge, neighbour)
        ringway.wait_all(requests)
        block += RATE * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * block)
    return block


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve the heat equation on all ranks.")
    parser.add_argument("--size", type=int, default=256, help="points along a side of the plate")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save", metavar="FILE.npy", help="where to write the temperatures")
    options = parser.parse_args()

    world = ringway.init()
    rows, columns = process_grid(world.size)
    if options.size < rows:
        parser.error(f"--size must be at least {rows}, so that every rank has a point")

    blocks = world.gather_object(solve(world, options.size, options.steps))
    if blocks is not None:  # on rank 0
        plate = np.block([blocks[row * columns : (row + 1) * columns] for row in range(rows)])
        print(f"mean temperature after {options.steps} steps: {plate.mean():.9f}")
        if options.save:
            np.save(options.save, plate)


if __name__ == "__main__":
    main()
