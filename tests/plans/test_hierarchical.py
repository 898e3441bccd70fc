"""Hierarchical plans are right on any placement, and send little between hosts."""

import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from ringway.comm.planner import Planner
from ringway.plans import Collective, Placement, build_on_hosts, selection
from ringway.plans.catalog import HIERARCHICAL
from ringway.plans.checker import check
from ringway.plans.collective import ROOTED
from ringway.plans.steps import Buffer, Peer, Receive, Reduce, Send
from tests.oracles.numpy_collectives import REDUCING, check_all, variants
from tests.support import forkserver

pytestmark = pytest.mark.slow


def scattered(size, seed):
    """Hosts of unequal size whose ranks are not adjacent. Odd seeds give each at least two."""
    generator = random.Random(f"{size} {seed}")
    least = 2 if seed % 2 and size > 3 else 1
    count = generator.randint(2, min(size // least, size - 1))
    hosts = [*range(count)] * least + generator.choices(range(count), k=size - count * least)
    generator.shuffle(hosts)
    return tuple(hosts)


PLACEMENTS = [
    *(scattered(size, seed) for size in range(3, 18) for seed in range(2)),
    (0, 0, 0, 0, 1, 1, 1, 1),
    (7, 3, 5) * 5,
    (0,) * 16 + (1,),
    (0,) * 11 + (1,) * 3 + (2,) * 10,
    (0, 1, 2, 3) * 5 + (4,),
]


def plans_of(collective, algorithm, hosts, root=0):
    return [build_on_hosts(collective, algorithm, rank, hosts, root) for rank in range(len(hosts))]


def crossings(plans, hosts):
    """The sender, receiver and blocks of every frame that goes between hosts."""
    for rank, plan in enumerate(plans):
        for step in (step for steps in plan.rounds for step in steps):
            if isinstance(step, Send | Reduce):
                sends = isinstance(step, Send)
                blocks, to = (step.blocks, step.to) if sends else (step.into, step.forward)
                yield from ((rank, peer, blocks) for peer in to if hosts[peer] != hosts[rank])


def leaving(plans, hosts):
    """How many times the size of the data each host sends."""
    sent = Counter()
    for sender, _, blocks in crossings(plans, hosts):
        sent[hosts[sender]] += Fraction(len(blocks.numbers), plans[0].blocks)
    return sent


def entering(frames, hosts):
    return Counter((hosts[peer], number) for _, peer, blocks in frames for number in blocks.numbers)


def once_into_each_other_host(hosts):
    return Counter((host, n) for n, home in enumerate(hosts) for host in set(hosts) - {home})


@pytest.mark.parametrize(
    ("collective", "algorithm"),
    [
        pytest.param(collective, algorithm, id=f"{collective.name.lower()}-{algorithm}")
        for collective in HIERARCHICAL
        if collective != Collective.BARRIER
        for algorithm in HIERARCHICAL[collective]
    ],
)
def test_plans_are_right_for_any_placement_and_root(collective, algorithm):
    for hosts in PLACEMENTS:
        for root in range(len(hosts) if collective in ROOTED else 1):
            plans = plans_of(collective, algorithm, hosts, root)
            proof = check(collective, plans, root)
            if algorithm in selection.REPRODUCIBLE:
                assert proof.rank_order
            elif collective not in (Collective.BROADCAST, Collective.ALLGATHER):
                for sender, _, blocks in crossings(plans, hosts):
                    assert blocks.buffer != Buffer.INPUT or hosts.count(hosts[sender]) == 1


@pytest.mark.parametrize("algorithm", ["hierarchical-halving", "hierarchical-ring"])
def test_a_large_allreduce_sends_the_least_possible_from_each_host(algorithm):
    for hosts in PLACEMENTS:
        count = len(set(hosts))
        sent = leaving(plans_of(Collective.ALLREDUCE, algorithm, hosts), hosts)
        assert sent == dict.fromkeys(hosts, Fraction(2 * (count - 1), count))


def test_the_ranks_of_equal_hosts_share_the_work_of_a_large_allreduce():
    hosts = (7, 3, 5) * 5
    plans = plans_of(Collective.ALLREDUCE, "hierarchical-ring", hosts)
    assert Counter(sender for sender, _, _ in crossings(plans, hosts)) == Counter([*range(15)] * 4)
    assert plans[0].width == 1


@pytest.mark.parametrize(
    ("collective", "algorithm"),
    [
        (Collective.ALLREDUCE, "hierarchical-ring"),
        (Collective.ALLREDUCE, "hierarchical-double-tree"),
        (Collective.REDUCE, "hierarchical-pipeline"),
        (Collective.ALLGATHER, "hierarchical-ring"),
        (Collective.REDUCE_SCATTER, "hierarchical-ring"),
    ],
)
@pytest.mark.parametrize("smallest", [1, 5])
def test_one_small_host_leaves_the_others_all_their_leaders(collective, algorithm, smallest):
    hosts = (0,) * smallest + (1, 2, 3) * 12
    plans = plans_of(collective, algorithm, hosts)
    check(collective, plans)
    frames = Counter(sender for sender, _, _ in crossings(plans, hosts))
    counts = [frames[rank] for rank in range(smallest, len(hosts))]
    assert min(counts) > 0
    assert max(counts) <= 2 * min(counts)
    assert plans[0].width == 1


def local_peers_of(rank, plan, hosts):
    peers = set()
    for step in (step for steps in plan.rounds for step in steps):
        match step:
            case Send(_, to):
                peers.update(to)
            case Receive(peer):
                peers.add(peer)
            case Reduce(sources, _, forward):
                peers.update(forward, (each.rank for each in sources if isinstance(each, Peer)))
    return {peer for peer in peers if hosts[peer] == hosts[rank]}


@pytest.mark.parametrize(
    "collective", [Collective.ALLREDUCE, Collective.REDUCE, Collective.BROADCAST]
)
def test_small_data_takes_a_tree_within_a_large_host(collective):
    hosts = (0, 1) * 192 + (2,) * 74 + (3,)
    algorithm = selection.choose(collective, Placement(hosts, False))[0].algorithm
    for root in (0, 77, len(hosts) - 1) if collective in ROOTED else (0,):
        plans = plans_of(collective, algorithm, hosts, root)
        check(collective, plans, root)
        assert max(len(local_peers_of(*each, hosts)) for each in enumerate(plans)) == 9


def test_a_barrier_takes_few_frames_from_one_rank_of_each_host():
    for hosts in PLACEMENTS:
        plans = plans_of(Collective.BARRIER, "hierarchical-doubling", hosts)
        frames = Counter(sender for sender, _, _ in crossings(plans, hosts))
        assert len(frames) == len(set(hosts))
        assert max(frames.values()) <= (len(frames) - 1).bit_length()


def test_a_reproducible_sum_enters_each_host_once():
    for hosts in PLACEMENTS:
        frames = crossings(plans_of(Collective.ALLREDUCE, "hierarchical-sliced", hosts), hosts)
        finished = [frame for frame in frames if frame[2].buffer == Buffer.OUTPUT]
        assert entering(finished, hosts) == once_into_each_other_host(hosts)


@pytest.mark.parametrize("algorithm", HIERARCHICAL[Collective.REDUCE])
def test_a_reduce_leaves_each_host_once(algorithm):
    for hosts in PLACEMENTS:
        sent = leaving(plans_of(Collective.REDUCE, algorithm, hosts, root=2), hosts)
        assert sent == dict.fromkeys(set(hosts) - {hosts[2]}, 1)


@pytest.mark.parametrize("algorithm", HIERARCHICAL[Collective.BROADCAST])
def test_a_broadcast_enters_each_host_once(algorithm):
    for hosts in PLACEMENTS:
        frames = crossings(plans_of(Collective.BROADCAST, algorithm, hosts, root=2), hosts)
        assert entering(frames, hosts) == {(host, 0): 1 for host in set(hosts) - {hosts[2]}}


@pytest.mark.parametrize("algorithm", HIERARCHICAL[Collective.ALLGATHER])
def test_each_block_of_an_allgather_enters_each_host_once(algorithm):
    for hosts in PLACEMENTS:
        frames = crossings(plans_of(Collective.ALLGATHER, algorithm, hosts), hosts)
        assert entering(frames, hosts) == once_into_each_other_host(hosts)


@pytest.mark.parametrize("algorithm", HIERARCHICAL[Collective.REDUCE_SCATTER])
def test_each_block_of_a_reduce_scatter_leaves_each_other_host_once(algorithm):
    for hosts in PLACEMENTS:
        sent = leaving(plans_of(Collective.REDUCE_SCATTER, algorithm, hosts), hosts)
        assert sent == {host: 1 - Fraction(hosts.count(host), len(hosts)) for host in hosts}


def test_one_host_has_no_hierarchy():
    with pytest.raises(ValueError, match="hierarchical-ring needs ranks on at least two hosts"):
        build_on_hosts(Collective.ALLREDUCE, "hierarchical-ring", 0, (4, 4))


def check_as_if_on_hosts(world, layouts, calls):
    # Small thresholds let small arrays reach every plan.
    selection.NETWORK_SMALL_BYTES, selection.NETWORK_BLOCK_BYTES = 64, 1024
    selection.ONE_SHOT_BYTES = 256
    for hosts, reproducible in layouts:

        def planner(peers, hosts=hosts, reproducible=reproducible):
            return Planner(peers.index(world.rank), Placement(hosts, False), "auto", reproducible)

        world._job.planner = planner
        if group := world.split(0 if world.rank < len(hosts) else None):
            check_all(group, calls)


def test_the_engine_runs_them():
    layouts = [((0, 1, 2, 1, 0, 2, 1), False), ((1, 0, 1, 1), False), ((0, 1, 0, 1, 1), True)]
    calls = []
    for rows in (0, 1, 50, 2001):
        calls += variants(roots=[0, 3], rows=rows, outs=(None, "plain", None))
        calls += variants(roots=[1], rows=rows, dtype=np.dtype(np.int32), outs=("plain",))
        for op in ("sum", "mean"):
            calls += variants(REDUCING, [1], rows=rows, dtype=np.dtype(np.float16), op=op)
    forkserver.spawn(check_as_if_on_hosts, 7, layouts, calls, segment_size=2048)


def test_the_engine_runs_trees_within_hosts_and_leaders_that_take_turns():
    layouts = [((0,) * 17, False), ((0,) * 12 + (1,), False), ((0, 1, 2, 1, 2) * 2 + (1, 2), False)]
    layouts.append(((0, 1, 2, 1, 2, 1, 2), False))
    calls = []
    for rows in (0, 1, 50, 701):
        calls += variants(roots=[0, 3], rows=rows, outs=("plain",))
        calls += variants(REDUCING, [1], rows=rows, dtype=np.dtype(np.float16), op="mean")
    forkserver.spawn(check_as_if_on_hosts, 17, layouts, calls, segment_size=2048)
