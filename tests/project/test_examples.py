"""The examples get the right result, and the same one on any number of ranks."""

import re

import numpy as np
import pytest

from tests import ROOT
from tests.support.digits import quick_loader
from tests.support.launcher import Lab

pytestmark = pytest.mark.slow


def run(example, folder, ranks, *options, env=()):
    with Lab(folder, timeout=120) as lab:
        program = ROOT / "examples" / f"{example}.py"
        return lab.ringway("run", "-n", str(ranks), program, *options, env=env)


def train(folder, ranks, *options, env=()):
    done = run("train", folder, ranks, *options, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def solve(example, folder, ranks, options):
    """Return what an example prints, and the array that it saves."""
    done = run(example, folder, ranks, *options.split(), "--save", folder / "result.npy")
    assert done.returncode == 0, done.stderr
    return done.stdout, np.load(folder / "result.npy")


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


# Five ranks form a column, and six a grid of 3 by 2. Neither divides the plate evenly.
@pytest.mark.parametrize("ranks", [1, 2, 5, 6])
def test_the_halo_exchange_gives_the_bits_of_a_serial_solver(ranks, tmp_path):
    u = np.zeros((15, 15))
    u[0] = 100
    for _ in range(60):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])
    expected = u[1:-1, 1:-1].copy()
    assert expected.all()  # the heat has crossed every border between ranks

    printed, plate = solve("halo_exchange", tmp_path, ranks, "--size 13 --steps 60")
    np.testing.assert_array_equal(plate, expected, strict=True)
    assert f"after 60 steps: {expected.mean():.9f}\n" in printed


# In the last case some workers get no task.
@pytest.mark.parametrize(("ranks", "size"), [(1, 37), (2, 37), (5, 37), (5, 3)])
def test_the_task_farm_gives_the_image_of_a_serial_program(ranks, size, tmp_path):
    c = np.linspace(-2, 0.5, size) + 1j * np.linspace(-1.25, 1.25, size)[:, None]
    z, expected = np.zeros_like(c), np.zeros(c.shape, np.int32)
    for _ in range(30):
        z = np.where(abs(z) <= 2, z * z + c, z)
        expected += abs(z) <= 2

    printed, image = solve("task_farm", tmp_path, ranks, f"--size {size} --iterations 30")
    np.testing.assert_array_equal(image, expected, strict=True)
    assert f"{np.sum(expected == 30)} of {size * size} points are in the set\n" in printed


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_conjugate_gradients_agree_with_a_direct_solver(ranks, tmp_path):
    line = 2 * np.eye(13) - np.eye(13, k=1) - np.eye(13, k=-1)
    matrix = (np.kron(line, np.eye(13)) + np.kron(np.eye(13), line)) * 14**2
    expected = np.linalg.solve(matrix, np.ones(13 * 13)).reshape(13, 13)

    printed, u = solve("conjugate_gradients", tmp_path, ranks, "--size 13 --tolerance 1e-12")
    np.testing.assert_allclose(u, expected, rtol=1e-10)
    assert f"peak of the solution: {expected.max():.6f}\n" in printed


@pytest.mark.parametrize("example", ["halo_exchange", "conjugate_gradients"])
def test_a_grid_too_small_for_the_ranks_is_refused(example, tmp_path):
    done = run(example, tmp_path, 3, "--size", "2")
    assert done.returncode == 2
    assert "--size must be at least 3" in done.stderr
