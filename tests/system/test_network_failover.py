"""Rails that are cut and mended while a job runs."""

import signal
import time

import pytest

from tests.support.faults import assert_prompt
from tests.support.launcher import wait_until
from tests.support.network import MiB, succeed
from tests.support.network import site as site

pytestmark = [pytest.mark.slow, pytest.mark.hosts, pytest.mark.forked_ranks]

RATE = "400mbit"  # so that a transfer is always under way
UNTIL_STOPPED = """
    world = init()
    wait_for_rails(1 - rank, RAILS)
    longest, step, stop = 0, 0, False
    while not stop:
        began = time.monotonic()
        checked_sum(step := step + 1)
        stop = world.allreduce(int(os.path.exists("stop")), op="max")
        longest = max(longest, time.monotonic() - began)
    note("longest", longest)
"""


def wait_for_traffic(cable, ranks):
    enough = cable.carried() + 16 * MiB
    wait_until(lambda: cable.carried() > enough or any(rank.ended() for rank in ranks))


@pytest.mark.parametrize("silently", [False, True], ids=["link down", "silent drop"])
def test_either_of_two_rails_is_cut_and_returns(site, silently):
    one, two, cables = site.cluster.pair(RATE, RATE)
    ranks = site.across([one, two], "RAILS = 2", UNTIL_STOPPED)
    for victim, other in (cables, cables[::-1]):
        wait_for_traffic(victim, ranks)
        victim.cut(silently)
        wait_for_traffic(other, ranks)
        time.sleep(1)
        victim.repair()
        wait_for_traffic(victim, ranks)
    site.touch("stop")
    for rank in succeed(ranks):
        assert_prompt("the longest call", rank["longest"].value, 3)


@pytest.mark.parametrize("silently", [False, True], ids=["link down", "silent drop"])
def test_a_short_outage_of_the_only_rail_loses_nothing(site, silently):
    one, two, (cable,) = site.cluster.pair(RATE)
    ranks = site.across([one, two], "RAILS = 1", UNTIL_STOPPED)
    wait_for_traffic(cable, ranks)
    cable.cut(silently)
    time.sleep(3)
    cable.repair()
    wait_for_traffic(cable, ranks)
    site.touch("stop")
    assert all(rank["longest"].value > 2.5 for rank in succeed(ranks))


def test_a_long_outage_is_an_error_on_both_sides(site):
    one, two, (cable,) = site.cluster.pair(RATE)
    body = "attempt('sums', lambda: [checked_sum(step) for step in range(10**6)])"
    ranks = site.across([one, two], body, heartbeat_timeout=2)
    wait_for_traffic(cable, ranks)
    cable.cut(silently=True)
    cut = time.monotonic()
    for other, rank in zip([1, 0], ranks, strict=True):
        assert (rank["sums"].error, rank["sums"].ranks) == ("RankFailedError", [other])
        assert_prompt("outage", rank["sums"].at - cut, 2)
        assert rank.wait() == 0


def test_a_slow_receiver_is_not_a_cut(site):
    one, two, cables = site.cluster.pair(None, None)
    body = """
        import ctypes, psutil
        def connections():
            return sorted(one.laddr + one.raddr for one in psutil.Process().net_connections("tcp"))

        world = init()
        wait_for_rails(1 - rank, 2)
        time.sleep(0.5)
        world.barrier()
        note("before", connections())
        if rank == 0:
            for step in range(64):
                world.send(np.full(BIG // 8, step), 1)
        else:
            ctypes.PyDLL(None).sleep(3)  # with the GIL
            for step in range(64):
                world.recv(x := np.empty(BIG // 8, int), 0)
                assert (x == step).all()
        note("after", connections())
        world.barrier()
    """
    for rank in succeed(site.across([one, two], body, heartbeat_timeout=2)):
        assert rank["before"].value == rank["after"].value
    assert 64 * MiB < sum(cable.carried() for cable in cables) < 96 * MiB


def test_a_receiver_that_is_stopped_for_a_while_loses_nothing(site):
    one, two, (cable, _) = site.cluster.pair(RATE, RATE)
    ranks = site.across([one, two], "RAILS = 2", UNTIL_STOPPED)
    wait_for_traffic(cable, ranks)
    ranks[1].process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    ranks[1].process.send_signal(signal.SIGCONT)
    wait_for_traffic(cable, ranks)
    site.touch("stop")
    assert [rank.output() for rank in succeed(ranks)] == ["", ""]
