"""The four kinds of step in one form, each with its place, so that errors can name it."""

from typing import NamedTuple

from ringway.plans.steps import Blocks, Buffer, Copy, Peer, Plan, Receive, Reduce, Send, Step


class PlanError(Exception):
    """The plans do not carry out their collective."""


class Numbered(NamedTuple):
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


Rounds = list[list[Numbered]]


def number_steps(rank: int, plan: Plan) -> Rounds:
    return [
        [
            _describe(f"rank {rank}, round {r}, step {s} ({type(step).__name__})", rank, step)
            for s, step in enumerate(steps)
        ]
        for r, steps in enumerate(plan.rounds)
    ]


def _describe(place: str, rank: int, step: Step) -> Numbered:
    match step:
        case Send(blocks, to):
            return Numbered(place, rank, step, (blocks,), blocks, None, to)
        case Receive(peer, into):
            frame = Peer(peer, partial=into.buffer == Buffer.SCRATCH)
            return Numbered(place, rank, step, (frame,), into, into, ())
        case Reduce(sources, into, forward, keep):
            return Numbered(place, rank, step, sources, into, into if keep else None, forward)
        case Copy(source, into):
            return Numbered(place, rank, step, (source,), into, into, ())
