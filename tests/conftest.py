"""Options, and how the suite shares the machine.

Under `-n`, each file goes to one worker, so that a file's tests can share a build or a cluster.
Different files run at the same time: they must share no port, folder or name.
"""

import os

# These start first, so that none of them is left to run alone at the end.
LONGEST = [
    "test_native",
    "test_torch_suite",
    "test_ray",
    "test_collectives",
    "test_reductions",
    "test_bench",
    "test_arrays",
]


def pytest_addoption(parser):
    group = parser.getgroup("ringway")
    group.addoption(
        "--stress-seconds", type=float, default=10.0, help="how long the stress test runs in all"
    )
    group.addoption("--stress-seed", type=int, default=0, help="what the stress test's calls are")
    group.addoption("--chaos-rounds", type=int, default=4, help="of harm, on each transport")
    group.addoption("--chaos-seed", type=int, default=0, help="who is harmed, how and when")


def pytest_configure(config):
    config.addinivalue_line("markers", "forked_ranks: ranks come from tests/nursery.py")
    # Or each rank of each test would compile all that it imports from src and tests.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_xdist_auto_num_workers():
    """A test keeps several cores busy, or sleeps. One more worker than cores fills the gaps."""
    return min(len(os.sched_getaffinity(0)) + 1, 8)


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
