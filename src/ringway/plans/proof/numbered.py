"""The four kinds of step in one form, each with its place, so that errors can name it."""

from msgspec import Struct

from ringway.plans.steps import Blocks, Buffer, Copy, Peer, Plan, Receive, Reduce, Send, Step


class PlanError(Exception):
    """The plans do not carry out their collective."""


class Numbered(Struct, frozen=True):
    """Any step: it reads `sources`, may store `writes`, and sends to `to`."""

    rank: int
    round: int
    number: int  # in its round
    step: Step
    sources: tuple[Blocks | Peer, ...]
    result: Blocks  # what is stored or sent
    writes: Blocks | None
    to: tuple[int, ...]
    reads: list[Blocks]  # the sources that are local
    takes_from: list[int]  # the ranks of the others

    @property
    def place(self) -> str:
        kind = type(self.step).__name__
        return f"rank {self.rank}, round {self.round}, step {self.number} ({kind})"

    def error(self, problem: str) -> PlanError:
        return PlanError(f"{self.place}: {problem}")


Rounds = list[list[Numbered]]


def number_steps(rank: int, plan: Plan) -> Rounds:
    return [
        [_number(rank, round, number, step) for number, step in enumerate(steps)]
        for round, steps in enumerate(plan.rounds)
    ]


def _number(rank: int, round: int, number: int, step: Step) -> Numbered:
    sources, result, keep, to = _as_reduction(step)
    reads = [source for source in sources if isinstance(source, Blocks)]
    takes_from = [source.rank for source in sources if isinstance(source, Peer)]
    writes = result if keep else None
    return Numbered(rank, round, number, step, sources, result, writes, to, reads, takes_from)


def _as_reduction(step: Step) -> tuple[tuple[Blocks | Peer, ...], Blocks, bool, tuple[int, ...]]:
    match step:
        case Send():
            return (step.blocks,), step.blocks, False, step.to
        case Receive():
            return (Peer(step.peer, step.into.buffer == Buffer.SCRATCH),), step.into, True, ()
        case Reduce():
            return step.sources, step.into, step.keep, step.forward
        case Copy():
            return (step.source,), step.into, True, ()
