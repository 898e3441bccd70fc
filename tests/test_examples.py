import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

TRAIN = Path(__file__).parent.parent / "examples" / "train.py"


def train(ranks, *options):
    command = [sys.executable, "-m", "ringway", "run", "-n", str(ranks), TRAIN, *options]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_training_learns_the_digits():
    (accuracy,) = re.findall(r"held-out digits: ([\d.]+)%", train(2))
    assert float(accuracy) > 95


# Of 1437 images, batches of 64 leave 29, and batches of 359 leave one: some ranks get none of it.
@pytest.mark.parametrize("batch_size", ["64", "359"])
def test_training_reaches_the_same_weights_on_any_number_of_ranks(batch_size, tmp_path):
    def weights(ranks):
        file = tmp_path / f"{ranks}.npy"
        train(ranks, "--batch-size", batch_size, "--epochs", "10", "--save", file)
        return np.load(file)

    alone = weights(1)
    assert np.isfinite(alone).all()
    for ranks in (2, 3):
        np.testing.assert_allclose(weights(ranks), alone, rtol=0, atol=1e-9)
