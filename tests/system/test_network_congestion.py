"""A slow or congested link ends no job, and does not hide a link that is cut."""

import time

import pytest

from tests.support.faults import assert_prompt
from tests.support.network import site as site
from tests.support.network import succeed

pytestmark = [pytest.mark.slow, pytest.mark.hosts, pytest.mark.forked_ranks]


def test_all_pairs_connect_at_once_over_a_slow_link(site):
    one, two, (cable,) = site.cluster.pair("2mbit", ipv6=False)
    body = """
        world = init()
        assert (world.alltoall(np.full(world.size, rank)) == np.arange(world.size)).all()
        world.barrier()
    """
    succeed(site.across([one] * 12 + [two] * 12, body))
    assert max(end.sent() for end in cable.ends) < 12 * 12 * (16 << 10)


ALLTOALL = """
    world = init()
    world.alltoall(np.ones(world.size))
    world.barrier()
    note("connected")
    wait_for_file("go")
    blocks = np.full((world.size, 64 << 10), rank, np.uint8)
    def exchange():
        assert (world.alltoall(blocks) == np.arange(world.size)[:, None]).all()
        world.barrier()
    attempt("alltoall", exchange)
"""


def congest(site, rate):
    one, two, (cable,) = site.cluster.pair(None, ipv6=False)
    ranks = site.across([one] * 12 + [two] * 12, ALLTOALL, heartbeat_timeout=3)
    for rank in ranks:
        rank["connected"]
    cable.shape(rate)
    site.touch("go")
    return cable, ranks


def test_a_link_that_the_job_congests_is_no_failure(site):
    _, ranks = congest(site, "10mbit")
    assert [rank["alltoall"].text for rank in ranks if rank["alltoall"].error] == []
    succeed(ranks)


def test_a_congested_link_that_is_cut_is_reported(site):
    cable, ranks = congest(site, "2mbit")
    time.sleep(3)
    cable.cut(silently=True)
    cut = time.monotonic()
    for rank in ranks:
        assert rank["alltoall"].error in ("RankFailedError", "EvictedError")
        assert_prompt("cut while congested", rank["alltoall"].at - cut, 4)
