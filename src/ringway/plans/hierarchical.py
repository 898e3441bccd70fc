"""Hierarchical plans: an ordinary algorithm runs between the hosts, as if each were one rank.

A host takes its steps through *leaders*. Where the algorithm first reads the host's input, the
host's ranks reduce their inputs to the leader, which sums them in the same pass. Where it comes to
a result, the leader delivers that to the ranks of the host that want it. So only what the algorithm
itself sends goes between hosts, and all else goes through shared memory.

To spread the work, several *leader groups* run the algorithm side by side, each on its *part* of
every block. A group has a leader on each host. If a host has fewer ranks than there are groups, its
ranks lead them in *turns*. If there is only one group, a host's ranks reach the leader by a tree.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from ringway.plans import direct
from ringway.plans.steps import (
    Blocks,
    Buffer,
    Copy,
    Peer,
    Plan,
    Receive,
    Reduce,
    Send,
    Step,
    inputs,
    outputs,
    plan,
    scratch,
)

Algorithm = Callable[..., Plan]

# The most children that a rank has in the tree within a host.
HOST_TREE_CHILDREN = 8


class Groups(Enum):
    """How many leader groups share the work."""

    ONE = auto()
    SMALLEST_HOST = auto()  # as many as that host has ranks, so that no rank leads two
    # Only one host may take turns. Two would have a frame of every turn on its way between the same
    # two ranks, which is more than is sure to be buffered. The algorithm must keep no SCRATCH.
    SECOND_SMALLEST_HOST = auto()


class HostLayout(Struct, frozen=True):
    """The ranks of each host, as one rank sees them. The root comes first on the first host."""

    rank: int
    host: int
    hosts: tuple[tuple[int, ...], ...]  # the ranks of each host

    @classmethod
    def of(cls, rank: int, host_numbers: Sequence[int], root: int) -> "HostLayout":
        hosts = _ranks_by_host(tuple(host_numbers), root)
        return cls(rank, next(host for host, ranks in enumerate(hosts) if rank in ranks), hosts)

    @property
    def local(self) -> tuple[int, ...]:
        return self.hosts[self.host]

    @property
    def local_peers(self) -> tuple[int, ...]:
        return tuple(rank for rank in self.local if rank != self.rank)

    @property
    def root(self) -> int:
        return self.hosts[0][0]

    @property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    def count(self, groups: Groups) -> int:
        smallest, second, *_ = sorted(map(len, self.hosts))
        counts = {
            Groups.ONE: 1,
            Groups.SMALLEST_HOST: smallest,
            Groups.SECOND_SMALLEST_HOST: second,
        }
        return counts[groups]


@lru_cache(maxsize=1)  # a simulation asks again for every rank
def _ranks_by_host(host_numbers: tuple[int, ...], root: int) -> tuple[tuple[int, ...], ...]:
    hosts: dict[int, list[int]] = {}
    for member in (*range(root, len(host_numbers)), *range(root)):
        hosts.setdefault(host_numbers[member], []).append(member)
    return tuple(map(tuple, hosts.values()))


def allreduce(algorithm: Algorithm, count: Groups, layout: HostLayout) -> Plan:
    """Leaders deliver each finished part to all the ranks of their host."""
    groups = _LeaderGroups.by_slice(layout, algorithm(layout.host, len(layout.hosts)), count)
    return groups.plan(groups.sum(groups.deliver_to_all))


def reduce(algorithm: Algorithm, count: Groups, layout: HostLayout) -> Plan:
    """The leaders on the root's host deliver their finished parts to the root."""
    groups = _LeaderGroups.by_slice(layout, algorithm(layout.host, len(layout.hosts), 0), count)
    return groups.plan(groups.sum(_deliver_to_root))


def reduce_scatter(algorithm: Algorithm, count: Groups, layout: HostLayout) -> Plan:
    """A host's block is the blocks of its ranks, and leaders deliver each to its owner."""
    groups = _LeaderGroups.by_owner(layout, algorithm(layout.host, len(layout.hosts)), count)
    return groups.plan(groups.sum(_deliver_to_owners))


def broadcast(algorithm: Algorithm, layout: HostLayout, *, tree: bool) -> Plan:
    """The data enters each host once, and the root serves its own host last. Without `tree`, all
    the ranks of a host read the one copy that their leader wrote.
    """
    groups = _LeaderGroups(layout, algorithm(layout.host, len(layout.hosts), 0), [[(0,)]], tree)
    at_root = {layout.root: outputs(0)}
    within_host = groups.deliver_to_all(layout, None, at_root) if layout.host == 0 else ()
    return groups.plan(groups.spread(), within_host)


def allgather(algorithm: Algorithm, layout: HostLayout) -> Plan:
    """The ranks of a host exchange their blocks, which together are then the host's block."""
    return _gather_after([Copy(inputs(layout.rank), outputs(layout.rank))], algorithm, layout)


def sliced_allreduce(algorithm: Algorithm, layout: HostLayout) -> Plan:
    """Each rank sums one slice of the raw inputs in rank order, and an allgather follows."""
    return _gather_after(_steps(direct.reduce_scatter(layout.rank, layout.size)), algorithm, layout)


def _gather_after(start: Iterable[Step], algorithm: Algorithm, layout: HostLayout) -> Plan:
    """An allgather of the blocks that `start` leaves in OUTPUT."""
    host_plan = algorithm(layout.host, len(layout.hosts))
    groups = _LeaderGroups.by_owner(layout, host_plan, Groups.SECOND_SMALLEST_HOST)
    within_host = _exchange(layout, {rank: outputs(rank) for rank in layout.local})
    return groups.plan(start, within_host, groups.spread())


# Between the hosts.

_Parts = dict[int, Blocks]  # by the rank on this host that has them

# Given this rank's step, if it is a leader, and the parts that the leaders' steps finish.
_Deliver = Callable[[HostLayout, Step | None, _Parts], Iterator[Step]]


class _LeaderGroups(Struct, frozen=True):
    """Turns a host's plan into the steps of one of its ranks."""

    layout: HostLayout
    host_plan: Plan
    parts: list[list[tuple[int, ...]]]  # for each group and block of the host's plan, our blocks
    tree: bool = False  # whether the host's ranks reach their only leader by a tree
    first_group: int = 0  # of the turn that is being translated

    @classmethod
    def by_slice(cls, layout: HostLayout, host_plan: Plan, groups: Groups) -> "_LeaderGroups":
        """Every block is cut into a slice for each group."""
        count = layout.count(groups)
        blocks = range(host_plan.blocks)
        parts: list[list[tuple[int, ...]]] = [
            [(b * count + group,) for b in blocks] for group in range(count)
        ]
        return cls(layout, host_plan, parts, tree=count == 1)

    @classmethod
    def by_owner(cls, layout: HostLayout, host_plan: Plan, groups: Groups) -> "_LeaderGroups":
        """The blocks of a host's ranks are dealt out to the groups."""
        count = layout.count(groups)
        return cls(
            layout, host_plan, [[r[group::count] for r in layout.hosts] for group in range(count)]
        )

    def plan(self, *stages: Iterable[Step]) -> Plan:
        """The stages one after another, with a width that does not depend on the rank."""
        lengths = [len(part) for parts in self.parts for part in parts]
        width = min(self.host_plan.width * max(lengths), sum(map(len, self.parts[0])))
        rounds = _pack(step for stage in stages for step in stage)
        return replace(plan(sum(lengths), *rounds), width=width)

    def sum(self, deliver: _Deliver) -> Iterator[Step]:
        """Run a plan that sums. A host's input that it reads twice is kept in SCRATCH."""
        steps = _steps(self.host_plan)
        last_read = {_input_of(step): index for index, step in enumerate(steps)}
        turns = self._turns()
        read = set()
        for index, step in enumerate(steps):
            blocks = _input_of(step)
            first_read = blocks is not None and blocks not in read
            read.add(blocks)
            for turn in turns:
                parts = turn._parts(_blocks_of(step))
                if not parts:
                    continue
                if blocks and first_read:
                    yield from turn._send_input(blocks)
                own = (
                    turn._summing(step, first_read, last_read[blocks] > index)
                    if self.layout.rank in parts
                    else None
                )
                if _result_of(step):
                    yield from deliver(self.layout, own, parts)
                elif own:
                    yield own

    def spread(self) -> Iterator[Step]:
        """Run a plan that only moves data, of which the host's own is in OUTPUT already."""
        for step, turn in product(_steps(self.host_plan), self._turns()):
            parts = turn._parts(outputs(*_blocks_of(step).numbers))
            part = parts.get(self.layout.rank)
            match step:
                case Send(_, to) if part:
                    yield Send(part, turn._leaders_on(to))
                case Receive(host):
                    own = Receive(turn._leader_on(host), part) if part else None
                    yield from self.deliver_to_all(self.layout, own, parts)

    def deliver_to_all(self, layout: HostLayout, own: Step | None, parts: _Parts) -> Iterator[Step]:
        """Run a leader's step, and give the parts to all the ranks of the host."""
        if own:
            yield own
        yield from _descend(layout, *parts.values()) if self.tree else _exchange(layout, parts)

    def _send_input(self, blocks: Blocks) -> Iterator[Step]:
        parts = self._parts(blocks)
        if self.tree:
            return _climb(self.layout, *parts.values())
        return _send_to_leaders(self.layout, parts)

    def _summing(self, step: Step, first_read: bool, read_again: bool) -> Step:
        """Translate a step of the host's plan into its leader's step."""
        match step:
            case Send(Blocks(Buffer.INPUT, numbers) as blocks, to) if self.layout.local_peers:
                into = self._part(scratch(*numbers))
                return Reduce(
                    self._terms(blocks, first_read), into, self._leaders_on(to), keep=read_again
                )
            case Send(blocks, to):
                return Send(self._part(blocks), self._leaders_on(to))
            case Receive(host, into):
                return Receive(self._leader_on(host), self._part(into))
            case Reduce(sources, into, forward, keep):
                terms = tuple(
                    term for source in sources for term in self._terms(source, first_read)
                )
                return Reduce(terms, self._part(into), self._leaders_on(forward), keep)
            case Copy():
                raise ValueError("a sum between hosts cannot copy its input")

    def _terms(self, source: Blocks | Peer, first_read: bool) -> tuple[Blocks | Peer, ...]:
        """Translate a source. The input of a host of several ranks is a partial sum."""
        layout = self.layout
        if isinstance(source, Peer):
            partial = source.partial or len(layout.hosts[source.rank]) > 1
            return (Peer(self._leader_on(source.rank), partial),)
        part = self._part(source)
        if source.buffer != Buffer.INPUT or not layout.local_peers:
            return (part,)
        if first_read and self.tree:
            return (part, *_children(layout))
        if first_read:
            return tuple(part if rank == layout.rank else Peer(rank) for rank in layout.local)
        return (scratch(*part.numbers),)

    @property
    def _group(self) -> int:
        return self.first_group + self.layout.local.index(self.layout.rank)

    def _turns(self) -> list["_LeaderGroups"]:
        firsts = range(0, len(self.parts), len(self.layout.local))
        return [replace(self, first_group=first) for first in firsts]

    def _leader_on(self, host: int) -> int:
        """The leader of this rank's group on another host."""
        ranks = self.layout.hosts[host]
        return ranks[self._group % len(ranks)]

    def _leaders_on(self, hosts: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self._leader_on, hosts))

    def _part(self, blocks: Blocks) -> Blocks:
        return self._parts(blocks)[self.layout.rank]

    def _parts(self, blocks: Blocks) -> _Parts:
        """The parts of this turn's leaders. A group may have no part of a small host's block."""
        return {
            leader: Blocks(blocks.buffer, numbers)
            for leader, parts in zip(
                self.layout.local, self.parts[self.first_group :], strict=False
            )
            if (numbers := tuple(n for b in blocks.numbers for n in parts[b]))
        }


def _blocks_of(step: Step) -> Blocks:
    return step.blocks if isinstance(step, Send) else step.into


def _steps(whole: Plan) -> list[Step]:
    return [step for steps in whole.rounds for step in steps]


def _input_of(step: Step) -> Blocks | None:
    return next((blocks for blocks in _reads(step) if blocks.buffer == Buffer.INPUT), None)


def _result_of(step: Step) -> Blocks | None:
    return next((blocks for blocks in _writes(step) if blocks.buffer == Buffer.OUTPUT), None)


# Within a host.


def _send_to_leaders(layout: HostLayout, parts: _Parts) -> Iterator[Step]:
    return (Send(part, (leader,)) for leader, part in parts.items() if leader != layout.rank)


def _exchange(layout: HostLayout, parts: _Parts) -> Iterator[Step]:
    """Each rank that has a part writes it once, for all its local peers to read."""
    if layout.rank in parts and layout.local_peers:
        yield Send(parts[layout.rank], layout.local_peers)
    yield from (Receive(rank, part) for rank, part in parts.items() if rank != layout.rank)


def _parent(layout: HostLayout) -> int | None:
    """The tree within a host has the host's ranks in order, level by level."""
    place = layout.local.index(layout.rank)
    return layout.local[(place - 1) // HOST_TREE_CHILDREN] if place else None


def _children(layout: HostLayout) -> tuple[Peer, ...]:
    """A child that has children of its own sends a partial sum."""
    local, most = layout.local, HOST_TREE_CHILDREN
    first = local.index(layout.rank) * most + 1
    places = range(first, min(first + most, len(local)))
    return tuple(Peer(local[place], partial=place * most + 1 < len(local)) for place in places)


def _climb(layout: HostLayout, part: Blocks) -> Iterator[Step]:
    """Each rank but the leader adds its children's sums to its input, for its parent."""
    if (parent := _parent(layout)) is None:
        return
    if children := _children(layout):
        yield Reduce((part, *children), scratch(*part.numbers), (parent,), keep=False)
    else:
        yield Send(part, (parent,))


def _descend(layout: HostLayout, part: Blocks) -> Iterator[Step]:
    """Each rank gets the leader's part from its parent, and writes it once for its children."""
    if (parent := _parent(layout)) is not None:
        yield Receive(parent, part)
    if children := _children(layout):
        yield Send(part, tuple(child.rank for child in children))


def _deliver_to_root(layout: HostLayout, own: Step | None, parts: _Parts) -> Iterator[Step]:
    if not isinstance(own, Reduce):
        return
    if layout.rank == layout.root:
        yield own
        yield from (Receive(rank, part) for rank, part in parts.items() if rank != layout.rank)
    else:
        yield replace(own, forward=(layout.root,), keep=False)


def _deliver_to_owners(layout: HostLayout, own: Step | None, parts: _Parts) -> Iterator[Step]:
    """A part of several blocks stays partial, and each owner rounds its block itself."""
    result = outputs(layout.rank)
    if not isinstance(own, Reduce):
        [leader] = (rank for rank, part in parts.items() if layout.rank in part.numbers)
        yield Reduce((Peer(leader, partial=True),), result)
    elif own.into == result:
        yield own
    else:
        owners = own.into.numbers
        yield replace(own, into=scratch(*owners))
        yield from (Send(scratch(owner), (owner,)) for owner in owners if owner != layout.rank)
        yield Reduce((scratch(layout.rank),), result)


# From steps to rounds.


def _pack(steps: Iterable[Step]) -> list[list[Step]]:
    """The steps in order, with a new round wherever one depends on the round so far."""
    rounds: list[list[Step]] = [[]]
    claimed: set[tuple[str, int]] = set()
    used: set[tuple[str, int]] = set()
    for step in steps:
        # Blocks go by number alone, since INPUT and OUTPUT may be the same memory.
        claims = _links(step) | {("block", n) for blocks in _writes(step) for n in blocks.numbers}
        uses = claims | {("block", n) for blocks in _reads(step) for n in blocks.numbers}
        if claims & used or uses & claimed:
            rounds.append([])
            claimed, used = set(), set()
        rounds[-1].append(step)
        claimed |= claims
        used |= uses
    return rounds


def _links(step: Step) -> set[tuple[str, int]]:
    match step:
        case Send(_, to):
            return {("to", peer) for peer in to}
        case Receive(peer):
            return {("from", peer)}
        case Reduce(sources, _, forward):
            takes = {("from", source.rank) for source in sources if isinstance(source, Peer)}
            return takes | {("to", peer) for peer in forward}
        case Copy():
            return set()


def _reads(step: Step) -> list[Blocks]:
    match step:
        case Send(blocks) | Copy(blocks):
            return [blocks]
        case Reduce(sources):
            return [source for source in sources if isinstance(source, Blocks)]
        case Receive():
            return []


def _writes(step: Step) -> list[Blocks]:
    if isinstance(step, Send) or (isinstance(step, Reduce) and not step.keep):
        return []
    return [step.into]
