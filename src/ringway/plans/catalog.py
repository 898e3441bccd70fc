"""Which collective has which algorithms, and the plans that they give."""

from collections.abc import Callable
from functools import lru_cache, partial

from ringway.plans import direct, hierarchical, pipeline, recursive, ring, trees
from ringway.plans.collective import ROOTED, Collective
from ringway.plans.hierarchical import Groups
from ringway.plans.steps import Copy, Plan, Reduce, inputs, outputs, plan

# An algorithm takes the rank, a size of at least two and, if its collective has one, the root.
_Algorithms = dict[str, Callable[..., Plan]]

_ALLREDUCE: _Algorithms = {
    "one-shot": direct.allreduce,
    "sliced": direct.sliced_allreduce,
    "ring": ring.allreduce,
    "recursive-doubling": recursive.doubling_allreduce,
    "recursive-halving": recursive.halving_allreduce,
    "binomial-tree": trees.binomial_allreduce,
    "double-tree": trees.double_tree_allreduce,
}

_CATALOG: dict[Collective, _Algorithms] = {
    Collective.BARRIER: _ALLREDUCE,
    Collective.ALLREDUCE: _ALLREDUCE,
    Collective.REDUCE: {
        "one-shot": direct.reduce,
        "sliced": direct.sliced_reduce,
        "binomial-tree": trees.binomial_reduce,
        "pipeline": pipeline.reduce,
    },
    Collective.SCAN: {
        "one-shot": direct.scan,
        "recursive-doubling": recursive.doubling_scan,
        "pipeline": pipeline.scan,
    },
    Collective.EXSCAN: {
        "one-shot": direct.exclusive_scan,
        "recursive-doubling": recursive.doubling_exclusive_scan,
        "pipeline": pipeline.exclusive_scan,
    },
    Collective.BROADCAST: {
        "one-shot": direct.broadcast,
        "binomial-tree": trees.binomial_broadcast,
        "pipeline": pipeline.broadcast,
    },
    Collective.ALLGATHER: {
        "one-shot": direct.allgather,
        "ring": ring.allgather,
        "recursive-doubling": recursive.doubling_allgather,
    },
    Collective.GATHER: {"one-shot": direct.gather},
    Collective.SCATTER: {"one-shot": direct.scatter},
    Collective.REDUCE_SCATTER: {
        "one-shot": direct.reduce_scatter,
        "ring": ring.reduce_scatter,
        "recursive-halving": recursive.halving_reduce_scatter,
    },
    Collective.ALLTOALL: {"one-shot": direct.alltoall},
}

# These need to know the hosts, of which there are at least two. Each is named after what runs
# between them. Small data goes through one leader group, as frames then cost more than sums.
_HIERARCHICAL_ALLREDUCE: _Algorithms = {
    "hierarchical-doubling": partial(
        hierarchical.allreduce, recursive.doubling_allreduce, Groups.ONE
    ),
    "hierarchical-halving": partial(
        hierarchical.allreduce, recursive.halving_allreduce, Groups.SMALLEST_HOST
    ),
    "hierarchical-double-tree": partial(
        hierarchical.allreduce, trees.double_tree_allreduce, Groups.SECOND_SMALLEST_HOST
    ),
    "hierarchical-ring": partial(
        hierarchical.allreduce, ring.allreduce, Groups.SECOND_SMALLEST_HOST
    ),
    "hierarchical-sliced": partial(hierarchical.sliced_allreduce, ring.allgather),
}

HIERARCHICAL: dict[Collective, _Algorithms] = {
    Collective.BARRIER: _HIERARCHICAL_ALLREDUCE,
    Collective.ALLREDUCE: _HIERARCHICAL_ALLREDUCE,
    Collective.REDUCE: {
        "hierarchical-tree": partial(hierarchical.reduce, trees.binomial_reduce, Groups.ONE),
        "hierarchical-pipeline": partial(
            hierarchical.reduce, pipeline.reduce, Groups.SECOND_SMALLEST_HOST
        ),
    },
    Collective.BROADCAST: {
        "hierarchical-tree": partial(hierarchical.broadcast, trees.binomial_broadcast, tree=True),
        "hierarchical-pipeline": partial(hierarchical.broadcast, pipeline.broadcast, tree=False),
    },
    Collective.ALLGATHER: {
        "hierarchical-doubling": partial(hierarchical.allgather, recursive.doubling_allgather),
        "hierarchical-ring": partial(hierarchical.allgather, ring.allgather),
    },
    Collective.REDUCE_SCATTER: {
        "hierarchical-halving": partial(
            hierarchical.reduce_scatter, recursive.halving_reduce_scatter, Groups.SMALLEST_HOST
        ),
        "hierarchical-ring": partial(
            hierarchical.reduce_scatter, ring.reduce_scatter, Groups.SECOND_SMALLEST_HOST
        ),
    },
}


def algorithms(collective: Collective) -> tuple[str, ...]:
    """The names of the algorithms that a collective has wherever its ranks run."""
    return tuple(_CATALOG[collective])


@lru_cache(maxsize=256)  # bounded, because a simulation asks for the plans of all ranks
def build(collective: Collective, algorithm: str, rank: int, size: int, root: int = 0) -> Plan:
    """One rank's plan. A collective that has no root ignores `root`."""
    collective = Collective(collective)
    if algorithm not in _CATALOG[collective]:
        raise ValueError(
            f"{collective.name.lower()} has no algorithm {algorithm!r}; "
            f"it has {', '.join(algorithms(collective))}"
        )
    _check_member("rank", rank, size)
    if collective in ROOTED:
        _check_member("root", root, size)

    if size == 1:
        return _alone(collective)
    write = _CATALOG[collective][algorithm]
    return write(rank, size, root) if collective in ROOTED else write(rank, size)


def build_on_hosts(
    collective: Collective, algorithm: str, rank: int, hosts: tuple[int, ...], root: int = 0
) -> Plan:
    """As `build`, given the number of each rank's host, and so for hierarchical plans too."""
    write = HIERARCHICAL.get(collective, {}).get(algorithm)
    if write is None:
        return build(collective, algorithm, rank, len(hosts), root)
    if len(set(hosts)) < 2:
        raise ValueError(f"{algorithm} needs ranks on at least two hosts")
    root = root if collective in ROOTED else 0
    _check_member("rank", rank, len(hosts))
    _check_member("root", root, len(hosts))
    return write(hierarchical.HostLayout.of(rank, hosts, root))


def _check_member(name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"{name}={rank} is not in a group of size {size}")


def _alone(collective: Collective) -> Plan:
    """With one rank, all algorithms come to the same."""
    if collective is Collective.EXSCAN:
        return plan(1, [Reduce((), outputs(0))])
    return plan(1, [Copy(inputs(0), outputs(0))])
