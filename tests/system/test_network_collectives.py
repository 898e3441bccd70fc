"""Collectives over hosts."""

import numpy as np
import pytest

from tests.support.network import MiB, succeed
from tests.support.network import site as site

pytestmark = [pytest.mark.hosts, pytest.mark.forked_ranks]

EVERY_CALL = """
    world = init()
    n = world.size
    for count in (1, 1000, 300_007):
        every = np.random.default_rng(count).integers(-99, 99, (n, n * count))
        own, total, part = every[rank], every.sum(0), slice(rank * count, (rank + 1) * count)
        assert (world.allreduce(own.copy()) == total).all()
        assert (world.iallreduce(own.copy(), op="max").wait() == every.max(0)).all()
        assert (world.reduce_scatter(own) == total[part]).all()
        assert (world.allgather(own[:count]) == every[:, :count]).all()
        assert (world.alltoall(own) == every[:, part].ravel()).all()
        assert (world.scan(own.copy()) == every[: rank + 1].sum(0)).all()
        for root in (0, n - 1):
            assert (world.broadcast(own.copy(), root) == every[root]).all()
            reduced, gathered = world.reduce(own.copy(), root), world.gather(own[:count], root)
            if rank == root:
                assert (reduced == total).all() and (gathered == every[:, :count]).all()
            out = world.scatter(own if rank == root else None, root, out=np.empty(count, int))
            assert (out == every[root, part]).all()
    assert world.allgather_object(str(rank)) == [str(other) for other in range(n)]
    with world.split(rank % 2) as half:
        assert half.allreduce(rank) == sum(range(rank % 2, n, 2))
    note("place", [world.local_rank, world.local_size])
"""


@pytest.mark.parametrize("layout", ["0001", "01201", "011"])
def test_every_collective_with_unequal_ranks_per_host(site, layout):
    site.forks = layout != "011"
    hosts = site.switched(len(set(layout)))
    ranks = succeed(site.across([hosts[int(host)] for host in layout], EVERY_CALL))
    places = [[layout[:rank].count(host), layout.count(host)] for rank, host in enumerate(layout)]
    assert [rank["place"].value for rank in ranks] == places


@pytest.mark.parametrize(
    ("call", "crossings"),
    [
        ("allreduce(x)", 2),
        ("broadcast(x, 1)", 1),
        ("reduce(x, 1)", 1),
        ("allgather(x[::5].copy())", 1),
    ],
)
def test_bytes_cross_between_hosts_no_more_than_they_must(site, call, crossings):
    one, two, (cable,) = site.cluster.pair(None, mtu=9000)
    succeed(site.across([one, one, one, two, two], f"x = np.ones(2 * BIG); init().{call}"))
    assert 1 <= cable.carried() / (crossings * 16 * MiB) < 1.25


def test_reproducible_sums_do_not_depend_on_size_transport_or_placement(site):
    one, two, _ = site.cluster.pair(None, None)
    rng, shape = np.random.default_rng(0), (4, MiB)
    scales = np.logspace(-3, 2, 6, dtype=np.float32)
    every = rng.standard_normal(shape, np.float32) * scales[rng.integers(0, 6, shape, np.uint8)]
    in_order = ((every[0] + every[1]) + every[2]) + every[3]
    assert (in_order != (every[0] + every[1]) + (every[2] + every[3])).any()
    np.save(site.folder / "rows.npy", [*every, in_order])
    body = """
        world = init()
        *every, in_order = np.load("rows.npy", mmap_mode="r")
        for count in (7, 5000, BIG):
            total = world.allreduce(np.array(every[rank][:count]))
            assert total.tobytes() == in_order[:count].tobytes()
    """
    for places, transport in [
        ([one] * 4, "auto"),
        ([one] * 4, "tcp"),
        ([one, one, two, two], "auto"),
        ([one, two, two, one], "tcp"),
        ([one, two, two, two], "auto"),
    ]:
        ranks = succeed(site.across(places, body, reproducible=1, transport=transport))
        assert [rank.output() for rank in ranks] == [""] * 4


@pytest.mark.parametrize("call", ["allreduce", "broadcast"])
def test_small_frames_of_a_large_call_load_two_rails_alike(site, call):
    one, two, cables = site.cluster.pair("100mbit", "100mbit")
    script = f"""
        world = init()
        x = np.ones(1 << 20)
        for _ in range(3):
            world.{call}(x)
        world.barrier()
    """
    succeed(site.across([one, one, two, two], script, buffer_memory="1MiB"))
    less, more = sorted(cable.carried() for cable in cables)
    assert less > 0.8 * more > 8 * MiB
