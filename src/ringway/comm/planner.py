"""Hands the engine its plans: for each collective and root, a table by size."""

from dataclasses import dataclass
from typing import NamedTuple

from ringway import plans
from ringway.plans import Choice, Collective, Placement
from ringway.plans.steps import Blocks, Buffer, Copy, Peer, Receive, Reduce, Send, Step

_LOCAL = -1


class EngineStep(NamedTuple):
    """The one form in which the engine runs all four steps. See native/engine/plan.hpp."""

    sources: list[tuple[int, int]]  # rank and buffer
    reduces: bool
    buffer: int
    blocks: tuple[int, ...]
    keep: bool
    forward: tuple[int, ...]


class EnginePlan(NamedTuple):
    up_to: int | None
    blocks: int
    rounds: list[list[EngineStep]]
    scratch: list[int]  # the blocks that it stores partial results of
    width: int
    lanes: int


@dataclass(frozen=True)
class Planner:
    rank: int
    placement: Placement
    algorithm: str
    reproducible: bool

    def __call__(self, kind: int, root: int) -> list[EnginePlan]:
        collective = Collective(kind)
        table = plans.choose(
            collective, self.placement, algorithm=self.algorithm, reproducible=self.reproducible
        )
        return [self._plan(collective, choice, root) for choice in table]

    def _plan(self, collective: Collective, choice: Choice, root: int) -> EnginePlan:
        plan = plans.build(collective, choice.algorithm, self.rank, self.placement.size, root)
        rounds = [[_lower(step) for step in steps] for steps in plan.rounds]
        steps = [step for steps in rounds for step in steps]
        scratch = {n for s in steps if s.keep and s.buffer == Buffer.SCRATCH for n in s.blocks}
        # The checker proves that every rank comes to the same width.
        frames = (
            len(s.blocks) for s in steps if s.forward or any(r != _LOCAL for r, _ in s.sources)
        )
        return EnginePlan(
            up_to=choice.up_to,
            blocks=plan.blocks,
            rounds=rounds,
            scratch=sorted(scratch),
            width=max(1, len(scratch), *frames),
            lanes=2,
        )


def _lower(step: Step) -> EngineStep:
    match step:
        case Send(blocks, to):
            return EngineStep([_source(blocks)], False, blocks.buffer, blocks.numbers, False, to)
        case Receive(peer, into):
            return EngineStep([(peer, into.buffer)], False, into.buffer, into.numbers, True, ())
        case Copy(source, into):
            return EngineStep([_source(source)], False, into.buffer, into.numbers, True, ())
        case Reduce(sources, into, forward, keep):
            lowered = [_source(source) for source in sources]
            return EngineStep(lowered, True, into.buffer, into.numbers, keep, forward)


def _source(source: Blocks | Peer) -> tuple[int, int]:
    if isinstance(source, Blocks):
        return _LOCAL, source.buffer
    return source.rank, Buffer.SCRATCH if source.partial else Buffer.INPUT
