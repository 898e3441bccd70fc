"""Jobs across test hosts. Their ranks join by settings, and have the notes of `faulting`."""

import sys

import hosts
import pytest
from faulting import Rank, Ward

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


class Site(Ward):
    def __init__(self, folder, cluster):
        super().__init__(folder)
        self.cluster = cluster

    def across(self, places, *parts, **options):
        """Start a rank on each of these hosts, to run these parts of a script."""
        return self.program(places, [sys.executable, self.script(PRELUDE, *parts)], **options)

    def program(self, places, command, at=None, **settings):
        """Rank 0 listens `at` that address, or else that of its first card."""
        at = at or places[0].cards[0].ip
        address = f"[{at}]:{PORT}" if ":" in at else f"{at}:{PORT}"
        settings |= {"size": len(places), "address": address, "token": "the secret of this test"}
        env = {f"RINGWAY_{name.upper()}": str(value) for name, value in settings.items()}
        ranks = []
        for number, host in enumerate(places):
            own = env | {"RINGWAY_RANK": str(number), "OMP_NUM_THREADS": "1"}
            with (self.folder / f"output{number}").open("w") as output:
                process = self.popen([*host.enter, *command], own, stdout=output, stderr=output)
            ranks.append(Rank(self.folder, number, process))
        return ranks

    def switched(self, count):
        """So many hosts, with a card each on one switch."""
        switch = self.cluster.switch()
        made = [self.cluster.host(f"node{number}") for number in range(1, count + 1)]
        for number, host in enumerate(made, 1):
            switch.plug(host, f"10.0.0.{number}/24")
        return made


@pytest.fixture
def site(tmp_path):
    hosts.require()
    with hosts.Cluster() as cluster, Site(tmp_path, cluster) as site:
        yield site


def succeed(ranks):
    assert [rank.wait() for rank in ranks] == [0] * len(ranks), [rank.output() for rank in ranks]
    return ranks
