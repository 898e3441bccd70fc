"""Ranks that are started one by one, as a user without a launcher would."""

import socket

import pytest

from tests.support import hosts
from tests.support.faults import RankRunner, wants_forks

TOKEN = "a-token-for-tests"

WORK = """
    def work(**settings):
        world = init(**settings)
        assert (world.allreduce(np.ones(100_000)) == world.size).all()
        return [world.rank, world.size, world.local_rank, world.local_size]
"""

STORE = """
    from ringway.comm.job import join_through_store

    class Store:
        def set(self, key, value):
            with open(draft := str(os.getpid()), "wb") as file:
                file.write(value)
            os.rename(draft, key.replace("/", "-"))
        def get(self, key):
            wait_for_file(key.replace("/", "-"))
            with open(key.replace("/", "-"), "rb") as file:
                return file.read()
"""


def free_port():
    """A port to listen on, which for the next minute the kernel gives to no other test."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()  # the end that closes first stays in TIME_WAIT
    return address[1]


class Site(RankRunner):
    """Starts ranks that join by an address and a token.

    They get a config folder of their own, so that no test reads or creates the user's key file.
    """

    def __init__(self, folder, forks=False):
        super().__init__(folder, forks)
        self.env |= {"XDG_CONFIG_HOME": str(folder / "config"), "OMP_NUM_THREADS": "1"}
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def rank(self, number, size, host=None, env=(), **settings):
        """Start a rank of the script last written. A setting of None stays unset."""
        given = {"size": size, "address": self.address, "token": TOKEN} | settings
        return self.start_rank(number, given, host, env)


@pytest.fixture
def cluster():
    hosts.require()
    with hosts.Cluster() as cluster:
        yield cluster


@pytest.fixture
def site(tmp_path, request):
    with Site(tmp_path, wants_forks(request)) as site:
        yield site
