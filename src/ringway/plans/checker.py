"""Proves plans right, by running the plans of all ranks together on symbols instead of numbers.

A block's symbol says whose inputs it holds, and in what order they were summed. One run speaks for
every timing: the steps of a round are first shown to be independent, each queue of frames has one
writer and one reader, and so a step that can run stays able to, and has the same effect whenever it
does. A run leaves no frame behind, so the proof also holds for many segments in a row.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ringway.plans.collective import REDUCING, Collective
from ringway.plans.steps import (
    FRAMES_IN_FLIGHT,
    Blocks,
    Buffer,
    Copy,
    Peer,
    Plan,
    Receive,
    Reduce,
    Send,
    Step,
)


class PlanError(Exception):
    """The plans do not carry out their collective."""


@dataclass(frozen=True)
class Proof:
    """What else was learned about plans that are right."""

    rank_order: bool  # every sum adds one input at a time, from rank 0 up


def check(collective: Collective, plans: Sequence[Plan], root: int = 0) -> Proof:
    """Prove that `plans`, one per rank, carry out the collective, or raise PlanError."""
    if collective == Collective.BARRIER:
        collective = Collective.ALLREDUCE
    task = _Task(collective, len(plans), plans[0].blocks, root)
    _check_block_counts(task, plans)
    rounds = [_number_steps(rank, plan) for rank, plan in enumerate(plans)]
    every_round = [steps for own in rounds for steps in own]
    for steps in every_round:
        for step in steps:
            _check_step(task, step)
        _check_peers_are_distinct(steps)
    _check_widths(plans, rounds)

    rank_order = True
    for aliased in task.aliasing:
        try:
            for steps in every_round:
                _check_blocks_are_distinct(steps, aliased)
            run = _Run(task, rounds, aliased)
            run.to_the_end()
            rank_order &= _check_results(task, run)
        except PlanError as error:
            if not aliased:
                raise
            raise PlanError(f"{error} (when INPUT and OUTPUT are the same memory)") from None
    return Proof(rank_order)


# What is asked.

_SLICED_FREELY = (
    Collective.ALLREDUCE,
    Collective.REDUCE,
    Collective.SCAN,
    Collective.EXSCAN,
    Collective.BROADCAST,
)


@dataclass(frozen=True)
class _Task:
    """One collective, as the table in `steps` describes it."""

    collective: Collective
    size: int
    blocks: int
    root: int

    @property
    def aliasing(self) -> tuple[bool, ...]:
        """The cases to prove: whether INPUT and OUTPUT are the same memory."""
        if self.collective == Collective.BROADCAST:
            return (True,)
        return (False, True) if self.collective in _SLICED_FREELY else (False,)

    def held(self, rank: int, buffer: Buffer) -> Sequence[int]:
        """The blocks that a rank's buffer holds."""
        match buffer, self.collective:
            case Buffer.INPUT, Collective.ALLGATHER | Collective.GATHER:
                return (rank,)
            case Buffer.OUTPUT, Collective.REDUCE_SCATTER | Collective.SCATTER:
                return (rank,)
            case Buffer.INPUT, Collective.SCATTER if rank != self.root:
                return ()
            case Buffer.OUTPUT, Collective.REDUCE | Collective.GATHER if rank != self.root:
                return ()
            case _:
                return range(self.blocks)

    def contributors(self, rank: int, block: int) -> Sequence[int]:
        """The ranks whose inputs make up a block of a rank's result."""
        match self.collective:
            case Collective.SCAN:
                return range(rank + 1)
            case Collective.EXSCAN:
                return range(rank)
            case Collective.BROADCAST | Collective.SCATTER:
                return (self.root,)
            case Collective.ALLGATHER | Collective.GATHER | Collective.ALLTOALL:
                return (block,)
            case _:
                return range(self.size)


# Steps, all seen in one way.


class _Step(NamedTuple):
    """Any step: it reads `sources`, may store `writes`, and sends to `to`."""

    place: str
    rank: int
    step: Step
    sources: tuple[Blocks | Peer, ...]
    result: Blocks  # what is stored or sent
    writes: Blocks | None
    to: tuple[int, ...]

    @property
    def reads(self) -> list[Blocks]:
        return [source for source in self.sources if isinstance(source, Blocks)]

    @property
    def takes_from(self) -> list[int]:
        return [source.rank for source in self.sources if isinstance(source, Peer)]

    def error(self, problem: str) -> PlanError:
        return PlanError(f"{self.place}: {problem}")


_Rounds = list[list[_Step]]


def _number_steps(rank: int, plan: Plan) -> _Rounds:
    return [
        [
            _describe(f"rank {rank}, round {r}, step {s} ({type(step).__name__})", rank, step)
            for s, step in enumerate(steps)
        ]
        for r, steps in enumerate(plan.rounds)
    ]


def _describe(place: str, rank: int, step: Step) -> _Step:
    match step:
        case Send(blocks, to):
            return _Step(place, rank, step, (blocks,), blocks, None, to)
        case Receive(peer, into):
            frame = Peer(peer, partial=into.buffer == Buffer.SCRATCH)
            return _Step(place, rank, step, (frame,), into, into, ())
        case Reduce(sources, into, forward, keep):
            return _Step(place, rank, step, sources, into, into if keep else None, forward)
        case Copy(source, into):
            return _Step(place, rank, step, (source,), into, into, ())


# What can be seen without running anything.


def _check_block_counts(task: _Task, plans: Sequence[Plan]) -> None:
    for rank, plan in enumerate(plans):
        if plan.blocks != task.blocks:
            raise PlanError(f"rank {rank} has {plan.blocks} blocks, but rank 0 has {task.blocks}")
    if task.blocks < 1:
        raise PlanError("the plans have no blocks")
    if task.collective not in _SLICED_FREELY and task.blocks != task.size:
        raise PlanError(f"the plans have {task.blocks} blocks, not one for each rank")


def _check_step(task: _Task, step: _Step) -> None:
    for peer in (*step.takes_from, *step.to):
        if peer == step.rank or not 0 <= peer < task.size:
            raise step.error(f"rank {peer} is not a peer")
    if not step.writes and not step.to:
        raise step.error("its result goes nowhere")
    if isinstance(step.step, Reduce) and task.collective not in REDUCING:
        raise step.error(f"{task.collective.name.lower()} has no operator to reduce with")
    if step.result.buffer == Buffer.INPUT and not isinstance(step.step, Send):
        raise step.error("INPUT is never written")
    if isinstance(step.step, Copy):
        buffers = step.step.source.buffer, step.step.into.buffer
        if buffers != (Buffer.INPUT, Buffer.OUTPUT):
            raise step.error("a copy goes from INPUT to OUTPUT")

    numbers = step.result.numbers
    if not numbers or len(set(numbers)) < len(numbers):
        raise step.error(f"blocks {list(numbers)} are not one or more different blocks")
    for source in step.reads:
        if source.numbers != numbers:
            raise step.error(f"blocks {list(source.numbers)} do not line up with {list(numbers)}")
    for blocks in filter(None, (*step.reads, step.writes)):
        held = task.held(step.rank, blocks.buffer)
        for number in numbers:
            if number not in held:
                raise step.error(f"this rank's {blocks.buffer.name} has no block {number}")


def _check_peers_are_distinct(steps: list[_Step]) -> None:
    used = set()
    for step in steps:
        for verb, peers in (("sends to", step.to), ("takes from", step.takes_from)):
            for peer in peers:
                if (verb, peer) in used:
                    raise step.error(f"the round {verb} rank {peer} twice")
                used.add((verb, peer))


def _check_blocks_are_distinct(steps: list[_Step], aliased: bool) -> None:
    def memory(blocks: Blocks) -> Iterator[tuple[Buffer, int]]:
        buffer = Buffer.OUTPUT if aliased and blocks.buffer == Buffer.INPUT else blocks.buffer
        return ((buffer, number) for number in blocks.numbers)

    steps = [step for step in steps if not (aliased and isinstance(step.step, Copy))]
    writers = {block: step for step in steps if step.writes for block in memory(step.writes)}
    for step in steps:
        for blocks in filter(None, (*step.reads, step.writes)):
            for buffer, number in memory(blocks):
                writer = writers.get((buffer, number), step)
                if writer is not step:
                    raise step.error(
                        f"touches {blocks.buffer.name} block {number}, "
                        f"which {writer.place} writes in the same round"
                    )


def _check_widths(plans: Sequence[Plan], rounds: list[_Rounds]) -> None:
    """Each rank sizes its segments by its own plan's width, and all must come to the same size."""
    for rank, (plan, own) in enumerate(zip(plans, rounds, strict=True)):
        if plan.width != plans[0].width:
            raise PlanError(
                f"segments differ: rank {rank} has width {plan.width}, but rank 0 {plans[0].width}"
            )
        steps = [step for steps in own for step in steps]
        frames = [len(step.result.numbers) for step in steps if step.to or step.takes_from]
        stored = [step.writes for step in steps if step.writes]
        scratch = {n for into in stored if into.buffer == Buffer.SCRATCH for n in into.numbers}
        if (needed := max(1, len(scratch), *frames)) > plan.width:
            raise PlanError(f"rank {rank} needs a width of {needed}, but states {plan.width}")


# The run.

# A sum from left to right, of ranks' inputs and of other sums: (0, 1, (2, 3)) is (0+1) + (2+3).
_Order = tuple["int | _Order", ...]


class _Symbol(NamedTuple):
    """What a block holds."""

    ranks: frozenset[int]
    order: _Order


class _Frame(NamedTuple):
    sender: _Step
    symbols: list[_Symbol]


class _Run:
    """All ranks' buffers, and the frames on their way between them."""

    def __init__(self, task: _Task, rounds: list[_Rounds], aliased: bool) -> None:
        self.task = task
        self.aliased = aliased
        self.rounds_left = [deque(own) for own in rounds]
        self.queues: defaultdict[tuple[int, int], deque[_Frame]] = defaultdict(deque)
        self.memory: dict[tuple[int, Buffer, int], _Symbol] = {}
        self.last_writer: dict[tuple[int, Buffer, int], _Step] = {}
        for rank in range(task.size):
            own = _Symbol(frozenset({rank}), (rank,))
            for block in task.held(rank, Buffer.INPUT):
                self.memory[rank, Buffer.INPUT, block] = own
                if aliased:
                    self.memory[rank, Buffer.OUTPUT, block] = own

    def to_the_end(self) -> None:
        while sum(map(self._advance, self.rounds_left)):
            pass
        if stuck := [step for rounds in self.rounds_left if rounds for step in rounds[0]]:
            waits = [f"{step.place} waits for {self._obstacle(step)}" for step in stuck]
            raise PlanError("deadlock: " + "; ".join(waits))
        for (_, receiver), queue in self.queues.items():
            if queue:
                raise queue[0].sender.error(f"rank {receiver} never takes this frame")

    def _advance(self, rounds: deque[list[_Step]]) -> int:
        """Take one rank as far as it can go, and count the steps that ran."""
        ran = 0
        while rounds:
            waiting = []
            for step in rounds.popleft():
                if self._obstacle(step):
                    waiting.append(step)
                else:
                    self._perform(step)
                    ran += 1
            if waiting:
                rounds.appendleft(waiting)
                break
        return ran

    def _obstacle(self, step: _Step) -> str | None:
        for peer in step.takes_from:
            if not self.queues[peer, step.rank]:
                return f"a frame from rank {peer}"
        for peer in step.to:
            if len(self.queues[step.rank, peer]) == FRAMES_IN_FLIGHT:
                return f"room to send to rank {peer}"
        return None

    def _perform(self, step: _Step) -> None:
        if self.aliased and isinstance(step.step, Copy):
            return
        sources = [
            self._take(step, source) if isinstance(source, Peer) else self._read(step, source)
            for source in step.sources
        ]
        if isinstance(step.step, Reduce):
            symbols = [
                _add(step, [source[index] for source in sources])
                for index in range(len(step.result.numbers))
            ]
        else:
            [symbols] = sources
        if step.writes:
            self._write(step, step.writes, symbols)
        for peer in step.to:
            self.queues[step.rank, peer].append(_Frame(step, symbols))

    def _read(self, step: _Step, blocks: Blocks) -> list[_Symbol]:
        for number in blocks.numbers:
            name = f"{blocks.buffer.name} block {number}"
            if (step.rank, blocks.buffer, number) not in self.memory:
                when = "after its result" if blocks.buffer == Buffer.INPUT else "before it"
                raise step.error(f"reads {name} {when} is written")
            if blocks.buffer == Buffer.OUTPUT and isinstance(step.step, Reduce):
                raise step.error(f"reduces {name}, which is final and already rounded")
        return [self.memory[step.rank, blocks.buffer, number] for number in blocks.numbers]

    def _write(self, step: _Step, blocks: Blocks, symbols: list[_Symbol]) -> None:
        for number, symbol in zip(blocks.numbers, symbols, strict=True):
            self.memory[step.rank, blocks.buffer, number] = symbol
            self.last_writer[step.rank, blocks.buffer, number] = step
            if self.aliased and blocks.buffer == Buffer.OUTPUT:
                self.memory.pop((step.rank, Buffer.INPUT, number), None)

    def _take(self, step: _Step, peer: Peer) -> list[_Symbol]:
        sender, symbols = self.queues[peer.rank, step.rank].popleft()
        sent, expected = sender.result, step.result.numbers
        if self.task.collective == Collective.ALLTOALL:
            lined_up = sent.numbers == (step.rank,) and expected == (peer.rank,)
        else:
            lined_up = sent.numbers == expected
        if not lined_up:
            raise step.error(
                f"takes blocks {list(expected)}, but {sender.place} sent {list(sent.numbers)}"
            )
        if peer.partial != (sent.buffer == Buffer.SCRATCH):
            raise step.error(
                f"expects {'a' if peer.partial else 'no'} partial result, "
                f"but {sender.place} sent {sent.buffer.name} data"
            )
        if sent.buffer == Buffer.OUTPUT and isinstance(step.step, Reduce):
            raise step.error(
                f"reduces what {sender.place} sent, which is final and already rounded"
            )
        return symbols


def _add(step: _Step, terms: list[_Symbol]) -> _Symbol:
    ranks: set[int] = set()
    order: list[int | _Order] = []
    for term in terms:
        if twice := ranks & term.ranks:
            raise step.error(f"counts the input of {_name_ranks(twice)} twice")
        ranks |= term.ranks
        # To go on from a sum, or to add a single input, needs no brackets.
        order += term.order if not order or len(term.order) <= 1 else [term.order]
    return _Symbol(frozenset(ranks), tuple(order))


# The results.


def _check_results(task: _Task, run: _Run) -> bool:
    """Check every block of every OUTPUT, and tell whether all were summed in rank order."""
    rank_order = True
    first_order: dict[int, _Order] = {}
    for rank in range(task.size):
        for block in task.held(rank, Buffer.OUTPUT):
            key = rank, Buffer.OUTPUT, block
            if key not in run.memory:
                raise PlanError(f"rank {rank}: OUTPUT block {block} is never written")
            ranks, order = run.memory[key]
            place = run.last_writer[key].place if key in run.last_writer else f"rank {rank}"
            result = f"{place}: OUTPUT block {block}"

            wanted = tuple(task.contributors(rank, block))
            if missing := set(wanted) - ranks:
                raise PlanError(f"{result} lacks the input of {_name_ranks(missing)}")
            if extra := ranks.difference(wanted):
                raise PlanError(f"{result} should not hold the input of {_name_ranks(extra)}")
            if task.collective == Collective.ALLREDUCE:
                first = first_order.setdefault(block, order)
                if order != first:
                    raise PlanError(f"{result} is summed as {order}, but on rank 0 as {first}")
            rank_order &= order == wanted
    return rank_order


def _name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in sorted(ranks)]
    return f"{'ranks' if len(names) > 1 else 'rank'} {', '.join(names)}"
