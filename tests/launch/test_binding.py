"""Which cores each rank gets."""

import pytest

from ringway.launch.binding import assign_cores
from ringway.topology.cpus import Core

# Two nodes of six cores. Core c has the hardware threads c and c + 12.
CORES = [Core(core // 6, (core, core + 12)) for core in range(12)]


def nodes(cpus):
    return {cpu % 12 // 6 for cpu in cpus}


@pytest.mark.parametrize("ranks", range(1, 13))
def test_ranks_get_equally_many_whole_cores_of_their_own(ranks):
    binding = assign_cores(CORES, ranks)
    assert binding.threads == 12 // ranks
    assert [len(cpus) for cpus in binding.cpus] == [2 * binding.threads] * ranks
    assert len(set().union(*binding.cpus)) == 2 * binding.threads * ranks
    assert all((cpu + 12) % 24 in cpus for cpus in binding.cpus for cpu in cpus)


def test_ranks_keep_to_one_node_and_use_both():
    assert [nodes(cpus) for cpus in assign_cores(CORES, 4).cpus] == [{0}, {0}, {1}, {1}]
    assert [nodes(cpus) for cpus in assign_cores(CORES, 8).cpus] == [{0}] * 4 + [{1}] * 4
    assert sorted(len(nodes(cpus)) for cpus in assign_cores(CORES, 3).cpus) == [1, 1, 2]


def test_no_binding_without_enough_cores_or_on_request():
    assert assign_cores(CORES, 13)[:2] == (None, 1)
    assert assign_cores(CORES, 2, bind=False)[:2] == (None, 6)


@pytest.mark.parametrize(("quota", "threads"), [(0.5, 1), (5.0, 2), (100.0, 6)])
def test_threads_respect_the_quota(quota, threads):
    assert assign_cores(CORES, 2, quota=quota).threads == threads
