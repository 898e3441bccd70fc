"""Hierarchical plans: an ordinary algorithm runs between the hosts, as if each were one rank.

A host takes its steps through *delegates*. Where the algorithm first reads the host's input, the
host's ranks *feed* their inputs to the delegate, which sums them in the same pass. Where it comes
to a result, the delegate *hands* that to the ranks of the host that want it. So only what the
algorithm itself sends goes between hosts, and all else goes through shared memory.

To spread the work, several *teams* run the algorithm side by side, each on its *share* of every
block. A team has a delegate on each host and no rank is in two teams, so there can be as many teams
as the smallest host has ranks.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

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


class Site(Struct, frozen=True):
    """A rank among the hosts. The root is the first rank of the first host."""

    rank: int
    host: int
    hosts: tuple[tuple[int, ...], ...]  # the ranks of each host

    @classmethod
    def of(cls, rank: int, host_numbers: Sequence[int], root: int) -> "Site":
        hosts = _ranks_by_host(tuple(host_numbers), root)
        return cls(rank, next(host for host, ranks in enumerate(hosts) if rank in ranks), hosts)

    @property
    def local(self) -> tuple[int, ...]:
        return self.hosts[self.host]

    @property
    def neighbors(self) -> tuple[int, ...]:
        return tuple(rank for rank in self.local if rank != self.rank)

    @property
    def root(self) -> int:
        return self.hosts[0][0]

    @property
    def size(self) -> int:
        return sum(map(len, self.hosts))

    @property
    def most_teams(self) -> int:
        return min(map(len, self.hosts))


@lru_cache(maxsize=1)  # a simulation asks again for every rank
def _ranks_by_host(host_numbers: tuple[int, ...], root: int) -> tuple[tuple[int, ...], ...]:
    hosts: dict[int, list[int]] = {}
    for member in (*range(root, len(host_numbers)), *range(root)):
        hosts.setdefault(host_numbers[member], []).append(member)
    return tuple(map(tuple, hosts.values()))


def allreduce(algorithm: Algorithm, site: Site, *, one_team: bool = False) -> Plan:
    """Delegates hand each finished share to all the ranks of their host."""
    teams = _Teams.by_slice(site, algorithm(site.host, len(site.hosts)), one_team)
    return teams.plan(teams.sum(_hand_to_all))


def reduce(algorithm: Algorithm, site: Site, *, one_team: bool = False) -> Plan:
    """The delegates on the root's host hand their finished shares to the root."""
    teams = _Teams.by_slice(site, algorithm(site.host, len(site.hosts), 0), one_team)
    return teams.plan(teams.sum(_hand_to_root))


def reduce_scatter(algorithm: Algorithm, site: Site) -> Plan:
    """A host's block is the blocks of its ranks, and delegates hand each to its owner."""
    teams = _Teams.by_owner(site, algorithm(site.host, len(site.hosts)))
    return teams.plan(teams.sum(_hand_to_owners))


def broadcast(algorithm: Algorithm, site: Site) -> Plan:
    """The data enters each host once, and the root serves its own host last."""
    teams = _Teams.by_slice(site, algorithm(site.host, len(site.hosts), 0), one_team=True)
    at_home = _exchange(site, {site.root: outputs(0)}) if site.host == 0 else ()
    return teams.plan(teams.spread(), at_home)


def allgather(algorithm: Algorithm, site: Site) -> Plan:
    """The ranks of a host exchange their blocks, which together are then the host's block."""
    return _gather_after([Copy(inputs(site.rank), outputs(site.rank))], algorithm, site)


def sliced_allreduce(algorithm: Algorithm, site: Site) -> Plan:
    """Each rank sums one slice of the raw inputs in rank order, and an allgather follows."""
    return _gather_after(_steps(direct.reduce_scatter(site.rank, site.size)), algorithm, site)


def _gather_after(start: Iterable[Step], algorithm: Algorithm, site: Site) -> Plan:
    """An allgather of the blocks that `start` leaves in OUTPUT."""
    teams = _Teams.by_owner(site, algorithm(site.host, len(site.hosts)))
    at_home = _exchange(site, {rank: outputs(rank) for rank in site.local})
    return teams.plan(start, at_home, teams.spread())


# Between the hosts.

_Shares = dict[int, Blocks]  # by the rank on this host that has them

# Given this rank's step, if it is a delegate, and the shares that the delegates' steps finish.
_Hand = Callable[[Site, Step | None, _Shares], Iterator[Step]]


class _Teams(Struct, frozen=True):
    """Turns a host's plan into the steps of one of its ranks."""

    site: Site
    host_plan: Plan
    shares: list[list[tuple[int, ...]]]  # for each team and block of the host's plan, our blocks

    @classmethod
    def by_slice(cls, site: Site, host_plan: Plan, one_team: bool) -> "_Teams":
        """Every block is cut into a slice for each team."""
        count = 1 if one_team else site.most_teams
        blocks = range(host_plan.blocks)
        return cls(
            site, host_plan, [[(b * count + team,) for b in blocks] for team in range(count)]
        )

    @classmethod
    def by_owner(cls, site: Site, host_plan: Plan) -> "_Teams":
        """The blocks of a host's ranks are dealt to the teams."""
        count = site.most_teams
        return cls(site, host_plan, [[r[team::count] for r in site.hosts] for team in range(count)])

    def plan(self, *stages: Iterable[Step]) -> Plan:
        """The stages one after another, with a width that does not depend on the rank."""
        lengths = [len(share) for shares in self.shares for share in shares]
        width = min(self.host_plan.width * max(lengths), sum(map(len, self.shares[0])))
        rounds = _pack(step for stage in stages for step in stage)
        return replace(plan(sum(lengths), *rounds), width=width)

    def sum(self, hand: _Hand) -> Iterator[Step]:
        """Run a plan that sums. A host's input that it reads twice is kept in SCRATCH."""
        steps = _steps(self.host_plan)
        last_read = {_input_of(step): index for index, step in enumerate(steps)}
        fed = set()
        for index, step in enumerate(steps):
            blocks = _input_of(step)
            feeds = blocks is not None and blocks not in fed
            if blocks and feeds:
                fed.add(blocks)
                yield from _feed(self.site, self._shares(blocks))
            own = self._summing(step, feeds, last_read[blocks] > index) if self._delegate else None
            if finished := _result_of(step):
                yield from hand(self.site, own, self._shares(finished))
            elif own:
                yield own

    def spread(self) -> Iterator[Step]:
        """Run a plan that only moves data, of which the host's own is in OUTPUT already."""
        for step in _steps(self.host_plan):
            match step:
                case Send(blocks, to) if self._delegate:
                    yield Send(self._share(outputs(*blocks.numbers)), self._mates(to))
                case Receive(host, into):
                    own = Receive(self._mate(host), self._share(into)) if self._delegate else None
                    yield from _hand_to_all(self.site, own, self._shares(into))

    def _summing(self, step: Step, feeds: bool, read_again: bool) -> Step:
        """A step of the host, as its delegate takes it."""
        match step:
            case Send(Blocks(Buffer.INPUT, numbers) as blocks, to) if self.site.neighbors:
                into = self._share(scratch(*numbers))
                return Reduce(self._terms(blocks, feeds), into, self._mates(to), keep=read_again)
            case Send(blocks, to):
                return Send(self._share(blocks), self._mates(to))
            case Receive(host, into):
                return Receive(self._mate(host), self._share(into))
            case Reduce(sources, into, forward, keep):
                terms = tuple(term for source in sources for term in self._terms(source, feeds))
                return Reduce(terms, self._share(into), self._mates(forward), keep)
            case Copy():
                raise ValueError("a sum between hosts cannot copy its input")

    def _terms(self, source: Blocks | Peer, feeds: bool) -> tuple[Blocks | Peer, ...]:
        """What stands for a source. The input of a host of several ranks is a partial sum."""
        site = self.site
        if isinstance(source, Peer):
            partial = source.partial or len(site.hosts[source.rank]) > 1
            return (Peer(self._mate(source.rank), partial),)
        share = self._share(source)
        if source.buffer != Buffer.INPUT or not site.neighbors:
            return (share,)
        if feeds:
            return tuple(share if rank == site.rank else Peer(rank) for rank in site.local)
        return (scratch(*share.numbers),)

    @property
    def _team(self) -> int:
        return self.site.local.index(self.site.rank)

    @property
    def _delegate(self) -> bool:
        return self._team < len(self.shares)

    def _mate(self, host: int) -> int:
        """The delegate of this rank's team on another host."""
        return self.site.hosts[host][self._team]

    def _mates(self, hosts: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self._mate, hosts))

    def _share(self, blocks: Blocks) -> Blocks:
        return self._shares(blocks)[self.site.rank]

    def _shares(self, blocks: Blocks) -> _Shares:
        return {
            delegate: Blocks(blocks.buffer, tuple(n for b in blocks.numbers for n in shares[b]))
            for delegate, shares in zip(self.site.local, self.shares, strict=False)
        }


def _steps(whole: Plan) -> list[Step]:
    return [step for steps in whole.rounds for step in steps]


def _input_of(step: Step) -> Blocks | None:
    return next((blocks for blocks in _reads(step) if blocks.buffer == Buffer.INPUT), None)


def _result_of(step: Step) -> Blocks | None:
    return next((blocks for blocks in _writes(step) if blocks.buffer == Buffer.OUTPUT), None)


# Within a host.


def _feed(site: Site, shares: _Shares) -> Iterator[Step]:
    return (Send(share, (delegate,)) for delegate, share in shares.items() if delegate != site.rank)


def _exchange(site: Site, shares: _Shares) -> Iterator[Step]:
    """Each rank that has a share writes it once, for all its neighbors to read."""
    if site.rank in shares and site.neighbors:
        yield Send(shares[site.rank], site.neighbors)
    yield from (Receive(rank, share) for rank, share in shares.items() if rank != site.rank)


def _hand_to_all(site: Site, own: Step | None, shares: _Shares) -> Iterator[Step]:
    if own:
        yield own
    yield from _exchange(site, shares)


def _hand_to_root(site: Site, own: Step | None, shares: _Shares) -> Iterator[Step]:
    if not isinstance(own, Reduce):
        return
    if site.rank == site.root:
        yield own
        yield from (Receive(rank, share) for rank, share in shares.items() if rank != site.rank)
    else:
        yield replace(own, forward=(site.root,), keep=False)


def _hand_to_owners(site: Site, own: Step | None, shares: _Shares) -> Iterator[Step]:
    """A share of several blocks stays partial, and each owner rounds its block itself."""
    result = outputs(site.rank)
    if not isinstance(own, Reduce):
        [delegate] = (rank for rank, share in shares.items() if site.rank in share.numbers)
        yield Reduce((Peer(delegate, partial=True),), result)
    elif own.into == result:
        yield own
    else:
        owners = own.into.numbers
        yield replace(own, into=scratch(*owners))
        yield from (Send(scratch(owner), (owner,)) for owner in owners if owner != site.rank)
        yield Reduce((scratch(site.rank),), result)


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
