"""Ring order, usable devices, chunk size and power advice."""

import itertools

import numpy as np
import pytest

from ringway.health import (
    Readings,
    State,
    Status,
    Strategy,
    chunk_size,
    power_advice,
    ring_order,
    usable_devices,
)
from ringway.health.ordering import score
from ringway.units import GiB


def statuses(*entries):
    """Build GPU statuses. Each entry has the readings, and perhaps the state and reasons."""
    return [
        Status(
            id=f"GPU-{index}",
            index=index,
            state=State(entry.get("state", "healthy")),
            reasons=entry.get("reasons", ()),
            readings=Readings(**{k: v for k, v in entry.items() if k not in ("state", "reasons")}),
        )
        for index, entry in enumerate(entries)
    ]


def cube_mesh():
    """Return the NVLink counts of a DGX-1 with V100s. Other pairs get 0.5, for PCIe."""
    links = np.full((8, 8), 0.5)
    for count, pairs in ((1, "01 02 13 26 37 45 46 57"), (2, "03 04 12 15 23 47 56 67")):
        for one, other in (map(int, pair) for pair in pairs.split()):
            links[one, other] = links[other, one] = count
    return links


def slowest(links, ring):
    return min(links[one, other] for one, other in zip(ring, [*ring[1:], ring[0]], strict=True))


@pytest.mark.parametrize(
    ("strategy", "reading", "order"),
    [
        ("thermal", "temperature", (3, 2, 4, 1, 0)),
        ("load", "utilization", (3, 2, 4, 1, 0)),
        ("power", "power", (3, 2, 4, 1, 0)),
        ("memory", "memory_free", (1, 2, 4, 3, 0)),
    ],
)
def test_by_one_reading_with_ties_as_given_and_the_unknown_last(strategy, reading, order):
    devices = statuses(*({reading: value} for value in (None, 70, 40, 0, 40)))
    assert ring_order(devices, strategy).order == order
    assert ring_order(devices, strategy, count=2).order == order[:2]
    unknown = ring_order(statuses({}, {}), strategy)
    assert unknown.order == (0, 1)
    assert "no device tells" in unknown.reason


MIXED = statuses(
    {"state": "failed", "reasons": ("drained",), "temperature": 20},
    {"state": "warning", "temperature": 85},
    {"state": "critical", "reasons": ("overheating",), "temperature": 95},
    {"temperature": 50},
)


def test_by_state():
    assert ring_order(MIXED, "scheduling").order == (3, 1, 2, 0)
    available = ring_order(MIXED, "availability")
    assert available.order == (1, 3)
    assert "GPU 0 is failed: drained" in available.reason
    usable = usable_devices(MIXED)
    assert usable.devices == (MIXED[1], MIXED[3])
    assert "GPU 2 is critical: overheating" in usable.reason


@pytest.mark.parametrize("strategy", Strategy)
def test_picking_takes_only_usable_devices(strategy):
    links = np.ones((4, 4))
    links[0, 2] = links[2, 0] = 9
    everyone = ring_order(MIXED, strategy, bandwidths=links).order
    assert sorted(everyone) == ([1, 3] if strategy == "availability" else [0, 1, 2, 3])
    assert sorted(ring_order(MIXED, strategy, bandwidths=links, count=2).order) == [1, 3]
    assert ring_order(MIXED, strategy, bandwidths=links, count=1).order in ((1,), (3,))
    assert ring_order(MIXED, strategy, bandwidths=links, count=0).order == ()
    assert ring_order([], strategy, bandwidths=[]).order == ()
    with pytest.raises(ValueError, match=r"2 of 4; GPU 0 is failed: drained; GPU 2 is critical"):
        ring_order(MIXED, strategy, count=3)


def test_the_score_weighs_four_things_equally_and_the_unknown_mid_range():
    known = {"temperature": 40, "memory_free": 3, "memory_total": 4, "power": 20, "power_limit": 80}
    scores = [score(gpu) for gpu in statuses(known, {}, {"state": "failed", "temperature": 120})]
    assert scores == pytest.approx([(0.6 + 0.75 + 0.75 + 1) / 4, 2.5 / 4, 1 / 4])


@pytest.mark.parametrize("strategy", ["balanced", "synchronization"])
@pytest.mark.parametrize("seed", range(3))
def test_the_cube_mesh_gets_double_nvlinks_whatever_the_readings(strategy, seed):
    heat = np.random.default_rng(seed).permutation(range(40, 48))
    devices = statuses(*({"temperature": degrees} for degrees in heat))
    advice = ring_order(devices, strategy, bandwidths=cube_mesh())
    assert sorted(advice.order) == list(range(8))
    assert advice.bandwidth == slowest(cube_mesh(), advice.order) == 2


def test_balanced_picks_by_score_and_synchronization_by_links():
    devices = statuses(*({"temperature": degrees} for degrees in (70, 40, 70, 70, 70, 70, 30, 70)))
    assert ring_order(devices, bandwidths=cube_mesh(), count=2).order == (6, 1)
    assert ring_order(devices, "synchronization", bandwidths=cube_mesh(), count=2).order == (0, 3)


def test_on_equal_links_balanced_orders_by_score():
    devices = statuses(*({"temperature": degrees} for degrees in (60, 40, 70, 50)))
    assert ring_order(devices, bandwidths=np.ones((4, 4))).order == (1, 3, 0, 2)
    assert ring_order(devices).order == (1, 3, 0, 2)


@pytest.mark.parametrize("seed", range(10))
def test_no_other_devices_have_a_faster_ring(seed):
    links = np.random.default_rng(seed).integers(0, 3 + seed, (7, 7))
    links = np.maximum(links, links.T)
    for count in range(2, 7):
        advice = ring_order(statuses(*[{}] * 7), "synchronization", bandwidths=links, count=count)
        assert len(set(advice.order)) == count
        rings = itertools.permutations(range(7), count)
        assert advice.bandwidth == max(slowest(links, ring) for ring in rings)


def test_picking_among_many_hosts_finds_the_one_with_room():
    host_of = np.arange(200) // 8
    links = np.where(host_of[:, None] == host_of, 300, 25)
    taken = [index % 8 == 3 and index // 8 != 17 for index in range(200)]
    devices = statuses(*({"state": "failed"} if out else {} for out in taken))
    advice = ring_order(devices, "synchronization", bandwidths=links, count=8)
    assert (advice.order, advice.bandwidth) == (tuple(range(136, 144)), 300)


def test_picking_among_many_finds_a_ring_that_dead_ends_hide():
    """The fast links are a ring of 50, with a longer tail on each that leads nowhere."""
    links, indices = np.ones((300, 300)), np.arange(300)
    links[indices[:50], np.roll(indices[:50], 1)] = 5
    links[indices[50:], indices[:-50]] = 9
    links = np.maximum(links, links.T)
    advice = ring_order(statuses(*[{}] * 300), "synchronization", bandwidths=links, count=50)
    assert (sorted(advice.order), advice.bandwidth) == (list(range(50)), 5)


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        ({"strategy": "cool"}, "no strategy 'cool'; there are balanced, thermal"),
        ({"count": -1}, "count=-1"),
        ({"bandwidths": np.ones((3, 3))}, "there are 4 devices"),
        ({"bandwidths": np.full((4, 4), np.nan)}, "0 or more"),
    ],
)
def test_wrong_arguments(wrong, text):
    with pytest.raises(ValueError, match=text):
        ring_order(MIXED, **wrong)


@pytest.mark.parametrize(
    ("free", "nbytes", "size"),
    [
        ([8 * GiB, None, 4 * GiB], 10 * GiB, GiB),
        ([4 * GiB + 1000], 10 * GiB, GiB),
        ([GiB], 1000, 768),
        ([GiB], 256, 256),
        ([GiB], 100, 100),
        ([GiB], 0, 0),
        ([400], 1000, 100),
        ([0, GiB], 1000, 0),
        ([None], 4096, 4096),
    ],
)
def test_chunk_size(free, nbytes, size):
    assert chunk_size(statuses(*({"memory_free": some} for some in free)), nbytes).size == size


def test_chunk_size_names_what_limits_it():
    assert "GPU 1" in chunk_size(statuses({"memory_free": 9}, {"memory_free": 8}), 100).reason
    with pytest.raises(ValueError, match="nbytes=-1"):
        chunk_size([], -1)


def test_power_advice():
    draws = ((360, 400), (380, 400), (None, 400), (300, None), (300, 0))
    devices = statuses(*({"power": power, "power_limit": limit} for power, limit in draws))
    advice = power_advice(devices)
    assert advice.devices == (devices[1],)
    assert advice.reason == "GPU 1 draws 95% of its power limit; reduce the batch size"
    assert power_advice(devices[:1]).devices == ()
    assert "no device tells" in power_advice(devices[2:]).reason
