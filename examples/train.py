"""Data-parallel training of a small network on scikit-learn's handwritten digits.

    ringway run -n 2 examples/train.py

Each rank works out the gradient of its share of a batch, and one allreduce adds the shares up.
So any number of ranks takes the same steps, and reaches the same weights within rounding.
"""

import argparse

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits  # type: ignore[import-untyped]

import ringway

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]

PIXELS, HIDDEN, DIGITS = 64, 64, 10
HELD_OUT = 360


def layers(weights: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Split one flat array into views, so that a single allreduce carries the whole gradient."""
    w1, b1, w2, b2 = np.split(weights, np.cumsum([PIXELS * HIDDEN, HIDDEN, HIDDEN * DIGITS]))
    return w1.reshape(PIXELS, HIDDEN), b1, w2.reshape(HIDDEN, DIGITS), b2


def forward(weights: Floats, images: Floats) -> tuple[Floats, Floats]:
    """Return the hidden layer, and each digit's probability."""
    w1, b1, w2, b2 = layers(weights)
    hidden = np.tanh(images @ w1 + b1)
    scores = hidden @ w2 + b2
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def loss_and_gradient(weights: Floats, images: Floats, labels: Labels) -> tuple[float, Floats]:
    """Return the cross-entropy and its gradient, as sums, so that unequal shares add up right."""
    hidden, probabilities = forward(weights, images)
    truth = np.eye(DIGITS)[labels]
    error = probabilities - truth
    hidden_error = error @ layers(weights)[2].T * (1 - hidden**2)
    parts = [images.T @ hidden_error, hidden_error.sum(axis=0), hidden.T @ error, error.sum(axis=0)]
    loss = -np.log(probabilities[truth == 1]).sum()
    return float(loss), np.concatenate([part.ravel() for part in parts])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier on all ranks.")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks together")
    parser.add_argument("--learning-rate", type=float, default=0.5)
    parser.add_argument("--save", metavar="FILE.npy", help="where to write the weights")
    options = parser.parse_args()

    world = ringway.init()
    images, labels = load_digits(return_X_y=True)
    images = images / 16

    # One seed on every rank: the same split, the same first weights and the same batches.
    random = np.random.default_rng(0)
    test, train = np.split(random.permutation(len(labels)), [HELD_OUT])
    weights = random.normal(0, 0.1, (PIXELS + 1) * HIDDEN + (HIDDEN + 1) * DIGITS)

    for epoch in range(1, options.epochs + 1):
        random.shuffle(train)
        own_loss = 0.0
        for start in range(0, len(train), options.batch_size):
            batch = train[start : start + options.batch_size]
            share = batch[world.rank :: world.size]
            loss, gradient = loss_and_gradient(weights, images[share], labels[share])
            world.allreduce(gradient)
            weights -= options.learning_rate / len(batch) * gradient
            own_loss += loss
        mean_loss = world.allreduce(own_loss) / len(train)
        if world.rank == 0 and epoch % 5 == 0:
            print(f"epoch {epoch:3}  loss {mean_loss:.4f}")

    if world.rank == 0:
        guesses = forward(weights, images[test])[1].argmax(axis=1)
        print(f"accuracy on {len(test)} held-out digits: {np.mean(guesses == labels[test]):.1%}")
        if options.save:
            np.save(options.save, weights)


if __name__ == "__main__":
    main()
