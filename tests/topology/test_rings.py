"""The best ring, against brute force for few devices and against known optima for many."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringway.topology import Ring, best_ring, load
from ringway.topology.tour import gpu_ring

DOUBLE = [(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)]
SINGLE = [(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)]


def hops(speeds, order):
    return [speeds[a][b] for a, b in zip(order, [*order[1:], order[0]], strict=True)]


def cube_mesh(double=40, single=20, other=6):
    speeds = np.full((8, 8), float(other))
    for pairs, speed in ((DOUBLE, double), (SINGLE, single)):
        for a, b in pairs:
            speeds[a, b] = speeds[b, a] = speed
    return speeds


def cluster(host, hosts, network):
    """`network` is a number, or a matrix by the devices' places in their hosts."""
    speeds = np.tile(np.broadcast_to(network, host.shape), (hosts, hosts)).astype(float)
    for first in range(0, len(speeds), len(host)):
        speeds[first : first + len(host), first : first + len(host)] = host
    return speeds


def shuffled(speeds):
    order = np.random.default_rng(0).permutation(len(speeds))
    return speeds[np.ix_(order, order)]


def checked_ring(speeds):
    ring = best_ring(speeds)
    assert ring.order[0] == 0
    assert sorted(ring.order) == list(range(len(speeds)))
    assert ring.bandwidth == min(hops(speeds, ring.order)) == speeds[ring.slowest]
    return ring


@st.composite
def problems(draw):
    count = draw(st.integers(2, 7))
    row = st.lists(st.sampled_from([0, 1, 2, 4, 8]), min_size=count, max_size=count)
    speeds = np.array(draw(st.lists(row, min_size=count, max_size=count)))
    if draw(st.booleans()):
        speeds = np.maximum(speeds, speeds.T)
    return speeds.tolist(), draw(st.permutations(range(count)))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(problems())
def test_the_ring_is_the_one_that_brute_force_finds(problem):
    speeds, prefer = problem

    def badness(order):
        found = hops(speeds, order)
        least = min(found)
        return -least, found.count(least), sum(8 // hop for hop in found if hop > least)

    orders = [(prefer[0], *rest) for rest in itertools.permutations(prefer[1:])]
    ring = best_ring(speeds, prefer=prefer)
    assert ring.order == min(orders, key=badness)
    assert ring.bandwidth == min(hops(speeds, ring.order))
    assert ring.exact


def test_the_cube_mesh_has_a_ring_of_double_links():
    assert best_ring(cube_mesh()) == Ring((0, 3, 2, 1, 5, 6, 7, 4), 40, (0, 3), exact=True)


def test_sixteen_devices_with_no_fast_ring_get_the_fewest_slow_hops():
    # A fast ring would have to alternate between seven and nine, which defeats backtracking.
    side = np.arange(16) < 7
    speeds = np.where(side[:, None] != side, 9.0, 1.0)
    ring = checked_ring(speeds)
    assert ring.exact
    assert hops(speeds, ring.order).count(1) == 2


@pytest.mark.parametrize("count", [5, 40])
@pytest.mark.parametrize("speed", [0, 3, math.inf])
def test_equal_links_leave_the_preferred_order(count, speed):
    prefer = np.random.default_rng(0).permutation(count).tolist()
    ring = best_ring(np.full((count, count), speed), prefer=prefer)
    assert (list(ring.order), ring.bandwidth, ring.exact) == (prefer, speed, True)


@pytest.mark.parametrize(
    ("host", "network"),
    [
        (cube_mesh(), 12),
        (cube_mesh(20, 20, 0), 12),
        (np.full((8, 8), 240), np.where(np.eye(8), 12, 5)),
        (cube_mesh(), np.where(np.outer(np.arange(8) < 2, np.arange(8) < 2), 12, 5)),
    ],
    ids=["cube mesh", "sparse hosts", "rails", "two GPUs near the NIC"],
)
def test_each_host_of_a_cluster_is_visited_once(host, network):
    speeds = shuffled(cluster(host, 125, network))
    ring = checked_ring(speeds)
    assert (ring.bandwidth, ring.exact) == (12, True)
    assert hops(speeds, ring.order).count(12) == 125


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_random_thousand_comes_near_the_bound(symmetric):
    speeds = np.random.default_rng(1).random((1000, 1000))
    if symmetric:
        speeds = np.triu(speeds) + np.triu(speeds).T
    np.fill_diagonal(speeds, 0)
    assert checked_ring(speeds).bandwidth > 0.99 * speeds.max(axis=1).min()


def test_a_torus_is_toured_along_its_links():
    line = np.roll(np.eye(12), 1, axis=0) + np.roll(np.eye(12), -1, axis=0)
    speeds = shuffled(np.kron(line, np.eye(12)) + np.kron(np.eye(12), line))
    assert checked_ring(speeds).bandwidth == 1


def test_a_ring_that_is_not_proven_best_says_so():
    side = np.arange(21) < 10
    ring = checked_ring(np.where(side[:, None] != side, 9.0, 1.0))
    assert (ring.bandwidth, ring.exact) == (1, False)


@pytest.mark.parametrize("preset", ["dgx-v100", "dgx-h100"])
def test_a_cluster_too_large_to_search_is_toured_as_fast_host_by_host(preset):
    topology = load(preset, nodes=5)
    ring, speeds = gpu_ring(topology, max_searched=8), topology.bandwidths()
    assert sorted(ring.order) == list(range(40))
    assert sorted(hops(speeds, ring.order)) == sorted(hops(speeds, gpu_ring(topology).order))
    assert (ring.order[0], ring.bandwidth, ring.exact) == (0, speeds[ring.slowest], False)


@pytest.mark.parametrize("count", [0, 1])
def test_fewer_than_two_devices_have_no_hop(count):
    assert best_ring(np.zeros((count, count))) == Ring(tuple(range(count)), math.inf, None, True)


@pytest.mark.parametrize(
    ("speeds", "prefer", "message"),
    [
        (np.ones((2, 3)), None, "square"),
        ([[0, math.nan], [1, 0]], None, "from 0 to 1 is nan"),
        ([[0, 1], [-1, 0]], None, "from 1 to 0 is -1"),
        (np.ones((3, 3)), [0, 1, 1], "each of the 3 devices once"),
    ],
)
def test_bad_arguments_are_refused(speeds, prefer, message):
    with pytest.raises(ValueError, match=message):
        best_ring(speeds, prefer=prefer)
