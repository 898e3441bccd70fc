"""Jobs across test hosts. Their ranks join by settings, and have the notes of `faulting`."""

import pytest

from tests.support import hosts
from tests.support.faults import RankRunner, wants_forks

MiB = 1 << 20
PORT = 29500  # each test has hosts of its own, so it is free

PRELUDE = """
    def rails(peer):
        return {label: why or "up" for label, _, why, *_ in init()._job.engine.paths(peer)}

    def wait_for_rails(peer, count):
        while list(rails(peer).values()).count("up") < count:
            time.sleep(0.01)

    def checked_sum(step=0, count=BIG):
        world, ramp = init(), np.arange(count)
        total = world.allreduce(ramp * (rank + 1) + step)
        assert (total == ramp * sum(range(world.size + 1)) + step * world.size).all()
"""


class Site(RankRunner):
    def __init__(self, folder, cluster, forks=False):
        super().__init__(folder, forks)
        self.cluster = cluster

    def across(self, places, *parts, **options):
        """Start a rank on each of these hosts, to run these parts of a script."""
        self.script(PRELUDE, *parts)
        return self.program(places, None, **options)

    def program(self, places, command, at=None, **settings):
        """Rank 0 listens `at` that address, or else that of its first card."""
        at = at or places[0].cards[0].ip
        address = f"[{at}]:{PORT}" if ":" in at else f"{at}:{PORT}"
        settings |= {"size": len(places), "address": address, "token": "the secret of this test"}
        return [self.start_rank(n, settings, host, (), command) for n, host in enumerate(places)]

    def switched(self, count):
        """So many hosts, with a card each on one switch."""
        switch = self.cluster.switch()
        made = [self.cluster.host(f"node{number}") for number in range(1, count + 1)]
        for number, host in enumerate(made, 1):
            switch.plug(host, f"10.0.0.{number}/24")
        return made


@pytest.fixture
def site(tmp_path, request):
    hosts.require()
    with hosts.Cluster() as cluster, Site(tmp_path, cluster, wants_forks(request)) as site:
        yield site


def succeed(ranks):
    assert [rank.wait() for rank in ranks] == [0] * len(ranks), [rank.output() for rank in ranks]
    return ranks
