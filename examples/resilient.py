"""The training of train.py, in a job that outlives its ranks. Start it, and `kill -9` any of them.

    ringway run -n 4 --survive --restarts 10 examples/resilient.py

A step counts only once all ranks agree that it is done. If a rank dies before that, the survivors
heal the group and share the same batch out again. So whoever dies, the job takes the same steps.
"""

import argparse
import os
import time
import zlib

import numpy as np
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from train import DIGITS, HELD_OUT, HIDDEN, PIXELS, Floats, forward, loss_and_gradient

import ringway

BATCH_SIZE, LEARNING_RATE = 64, 0.5


def catch_up(world: ringway.Group, step: int, weights: Floats) -> tuple[int, Floats]:
    """Return the step and weights of the rank that has come furthest.

    That need not be an old member: a replacement may have outlived them all. If none lived to
    hand anything over, it is step 0, and training starts again.
    """
    steps = world.allgather(step)
    # Broadcast into a copy, since a call that fails may leave anything in its buffer.
    return int(steps.max()), world.broadcast(weights.copy(), root=int(steps.argmax()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier while ranks die.")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--pause", type=float, default=0.03, help="seconds a step, to aim a kill")
    parser.add_argument("--save", metavar="FILE.npy", help="where to write the weights")
    options = parser.parse_args()

    # Slow preparations come before init: once a replacement has joined, the others wait for it.
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    random = np.random.default_rng(0)
    test, train = np.split(random.permutation(len(labels)), [HELD_OUT])
    weights = random.normal(0, 0.1, (PIXELS + 1) * HIDDEN + (HIDDEN + 1) * DIGITS)

    print(f"pid {os.getpid()}")
    world = ringway.init()
    step, caught_up = 0, False
    while step < options.steps:
        if world.replacements_waiting:
            world, caught_up = world.heal(), False
        try:
            if not caught_up:
                step, weights = catch_up(world, step, weights)
                caught_up = True
                if world.rank == 0:
                    print(f"step {step:4}  with ranks {world.members}")
            batch = np.random.default_rng(step).choice(train, BATCH_SIZE, replace=False)
            share = batch[world.rank :: world.size]
            _, gradient = loss_and_gradient(weights, images[share], labels[share])
            world.allreduce(gradient)
            world.agree(True)
        except ringway.RankFailedError:
            world, caught_up = world.heal(), False
        else:
            weights -= LEARNING_RATE / BATCH_SIZE * gradient
            step += 1
            time.sleep(options.pause)

    accuracy = np.mean(forward(weights, images[test])[1].argmax(axis=1) == labels[test])
    print(f"step {step:4}  accuracy {accuracy:.1%}  checksum {zlib.crc32(weights.data):08x}")
    if options.save and world.rank == 0:
        np.save(options.save, weights)


if __name__ == "__main__":
    main()
