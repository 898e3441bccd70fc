"""examples/train.py learns, and learns the same on any number of ranks."""

import re

import numpy as np
import pytest

from tests import ROOT
from tests.support.digits import quick_loader
from tests.support.launcher import Lab

pytestmark = pytest.mark.slow

TRAIN = ROOT / "examples" / "train.py"


def train(folder, ranks, *options, env=()):
    with Lab(folder, timeout=120) as lab:
        done = lab.ringway("run", "-n", str(ranks), TRAIN, *options, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_training_learns_the_digits(tmp_path):
    (accuracy,) = re.findall(r"held-out digits: ([\d.]+)%", train(tmp_path, 2))
    assert float(accuracy) > 95


# Of 1437 images, batches of 64 leave 29, and batches of 359 leave one: some ranks get none of it.
@pytest.mark.parametrize("batch_size", ["64", "359"])
def test_training_reaches_the_same_weights_on_any_number_of_ranks(batch_size, tmp_path):
    def weights(ranks):
        file = tmp_path / f"{ranks}.npy"
        options = "--batch-size", batch_size, "--epochs", "10", "--save", file
        train(tmp_path, ranks, *options, env=quick_loader(tmp_path))
        return np.load(file)

    alone = weights(1)
    assert np.isfinite(alone).all()
    for ranks in (2, 3):
        np.testing.assert_allclose(weights(ranks), alone, rtol=0, atol=1e-9)
