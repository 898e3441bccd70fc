"""Builds the plans that the engine runs: for each collective and root, a table by size."""

import math
from collections import Counter
from typing import NamedTuple

from ringway import plans
from ringway.plans import Choice, Collective, Placement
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
    kept_in_scratch,
    outputs,
)

_LOCAL = -1


class EngineStep(NamedTuple):
    """The one form in which the engine runs all four kinds of step (native/engine/plan.hpp)."""

    sources: list[tuple[int, int]]  # rank and buffer
    reduces: bool
    buffer: int
    blocks: tuple[int, ...]
    keep: bool
    forward: tuple[int, ...]


class EnginePlan(NamedTuple):
    """A plan for calls of up to `up_to` bytes, in the fields that the engine reads by name."""

    up_to: int | None
    blocks: int
    rounds: list[list[EngineStep]]
    scratch: list[int]  # the blocks that it stores partial results of
    width: int
    fan_out: int
    is_exchange: bool


class Planner(NamedTuple):
    """The engine calls this the first time that a group uses a collective with a given root."""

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
        hosts = self.placement.hosts
        plan = plans.build_on_hosts(collective, choice.algorithm, self.rank, hosts, root)
        return EnginePlan(
            up_to=choice.up_to,
            blocks=plan.blocks,
            rounds=[[_lower(step) for step in steps] for steps in plan.rounds],
            scratch=sorted(kept_in_scratch(plan.rounds)),
            width=plan.width,
            fan_out=fan_out(choice.algorithm, hosts),
            is_exchange=_is_exchange(plan),
        )


def fan_out(algorithm: str, hosts: tuple[int, ...]) -> int:
    """A bound on the peers that any rank sends to, and on those that it receives from.

    The engine sizes frames by it, so it rests only on values that all ranks share. `hosts` has the
    number of each rank's host.
    """
    # In a flat plan, each rank counts as a host of its own.
    counts = Counter(hosts).values() if algorithm.startswith("hierarchical-") else [1] * len(hosts)
    sizes = sorted(counts)
    if len(sizes) == 1:
        return 1
    levels = (len(sizes) - 1).bit_length()
    match algorithm.removeprefix("hierarchical-").removeprefix("recursive-"):
        case "ring" | "pipeline":
            peers = 1
        case "double-tree":
            peers = 6  # a parent and two children in each tree
        case "binomial-tree" | "tree":
            peers = levels
        case "doubling" | "halving":
            peers = 2 * levels
        case _:
            return len(hosts) - 1
    peers = min(peers, len(sizes) - 1)
    turns = math.ceil(sizes[1] / sizes[0])  # the most groups that a rank of the smallest host leads
    return min(max(sizes[-1] - 1 + peers, sizes[0] - 1 + turns * peers), len(hosts) - 1)


def _is_exchange(plan: Plan) -> bool:
    """Whether the plan only swaps inputs with some ranks and sums them, as the fast path needs."""
    match plan.rounds:
        case [[Send(sent, to)], [Reduce(sources, into, forward=(), keep=True)]] if plan.blocks == 1:
            raw = {inputs(0), *map(Peer, to)}
            return sent == inputs(0) and into == outputs(0) and set(sources) == raw
    return False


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
