"""Why a request can never fit, and why a job waits, in a sentence."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ringway.scheduler.policy.amounts import GPUS, MANY, Capacity, Demand, number, spell, spell_need
from ringway.scheduler.policy.gpus import UNIT
from ringway.scheduler.policy.greedy import shortfall
from ringway.scheduler.policy.rule import fit
from ringway.scheduler.policy.shapes import Form, Mode, NodeType, Shape
from ringway.scheduler.policy.workers import Worker

_NAMED = 4  # jobs or workers in one list


def never(form: Form, census: Counter[NodeType]) -> str:
    """For a form that no worker is capable of."""
    shape = form.shape
    kinds = [kind for kind in census if form.group in (None, kind.group)]
    if not kinds:
        return "there is no worker" + ("" if form.group is None else f" in group {form.group!r}")
    alone = sum(census[kind] for kind in kinds) == 1
    if shape.mode is Mode.WHOLE or (shape.mode is Mode.SPANNING and not alone):
        most = 0
        for need in shape.variants:
            totals: Counter[str] = Counter()
            for kind in kinds:
                each = Capacity.of(kind.capacity).fit(need, 1 if shape.mode is Mode.WHOLE else MANY)
                totals[kind.group] += census[kind] * each
            most = max(most, *totals.values())
        where = " in one group" if len({kind.group for kind in kinds}) > 1 else ""
        return f"needs {_gang(shape)}; there is room for only {most}{where}"
    causes = (_too_large(need.times(form.ranks), kinds, alone) for need in form.needs)
    return "needs " + "; or ".join(causes)


def _too_large(need: Demand, kinds: list[NodeType], alone: bool) -> str:
    for name, amount in need.amounts:
        if amount > (most := max(dict(kind.capacity.amounts).get(name, 0) for kind in kinds)):
            if not most:
                return f"{spell(name, amount)}, and no worker has any"
            which = "the worker" if alone else "the largest worker"
            return f"{spell(name, amount)}, and {which} has {number(name, most)}"
    cause = "no share may span two cards" if alone else "no worker has room for all of that"
    return f"{spell_need(need)}, and {cause}"


@dataclass(frozen=True)
class Situation:
    shape: Shape
    workers: list[Worker]  # the capable ones
    own: list[Worker]  # held for this very job
    held: Mapping[Worker, int]  # for other jobs
    blockers: list[tuple[Shape, int]]  # with their first job that is not served, most urgent first
    gap: Callable[[Worker, Shape], Capacity]
    behind: tuple[int, int] | None  # the first job of its shape, and how many jobs are ahead
    named: bool  # whether there are several workers to tell apart


def why(case: Situation) -> str:
    text = _why_single(case) if case.shape.mode is Mode.SINGLE else _why_gang(case)
    if case.own:
        names = _list("worker", (worker.name for worker in case.own))
        text += f"; {names} {'is' if len(case.own) == 1 else 'are'} held for it"
    if case.behind:
        first, count = case.behind
        more = f" and {count - 1:,} more" if count > 1 else ""
        text += f"; it is behind job {first}{more} with the same request"
    return text


def _open(case: Situation, worker: Worker, variant: int) -> tuple[int, int | None]:
    """The pieces that may start on the worker, and the job for whose sake it is not more."""
    shape, room = case.shape, worker.free
    count, culprit = fit(worker, room, shape, variant, shape.width), None
    if count and worker in case.held:
        return 0, case.held[worker]
    for blocker, job in case.blockers:
        if count and worker.kind in blocker.capable:
            room = room.within(case.gap(worker, blocker))
            if (left := fit(worker, room, shape, variant, count)) < count:
                count, culprit = left, job
    return count, culprit


def _why_single(case: Situation) -> str:
    shape, variants = case.shape, range(len(case.shape.variants))
    if any(_open(case, worker, variant)[0] for worker in case.workers for variant in variants):
        return f"there is room for {'one like it' if case.behind else 'it in the next round'}"
    nearest = min(
        case.own or case.workers,
        key=lambda w: (not any(map(w.free.fit, shape.variants)), shortfall(w, shape)),
    )
    empty = Capacity.of(nearest.kind.capacity)
    causes = (_lack(case, nearest, need) for need in shape.variants if empty.fit(need))
    return "needs " + "; or ".join(causes)


def _lack(case: Situation, worker: Worker, need: Demand) -> str:
    where = f"on worker {worker.name}, " if case.named else ""
    free, part = worker.free, {name: _only(need, name) for name, _ in need.amounts}
    if owners := [job for job, form, _ in worker.running if form.nodes > 1]:
        return f"{spell_need(need)}; worker {worker.name} is taken whole by job {owners[0]}"
    short = next((name for name in part if not free.fit(part[name])), None)
    if short is None and worker in case.held:
        return f"{spell_need(need)}; worker {worker.name} is held for job {case.held[worker]}"
    name, facts, held = short, [], 0
    for blocker, job in case.blockers:
        if worker.kind in blocker.capable:
            room = free.within(case.gap(worker, blocker))
            if closed := [n for n in ([short] if short else part) if not room.fit(part[n])]:
                name = GPUS if GPUS in closed else closed[0]
                left = room.amounts[name] if room.amounts[name] < part[name].amounts[0][1] else 0
                if held := free.amounts[name] - left:
                    facts.append(f"{_is(name, held)} held for job {job}")
                    break
    if name is None:
        return f"{spell_need(need)}; that is held for more urgent jobs"
    if short is not None:
        users = [job for job, form, v in worker.running if name in dict(form.needs[v].amounts)]
        used = dict(worker.kind.capacity.amounts)[name] - free.amounts[name]
        facts.insert(0, f"{_is(name, used)} in use by {_list('job', users)}")
    if left := free.amounts[name] - held:
        split = name == GPUS and left >= part[name].amounts[0][1]
        facts.append(f"{_is(name, left)} free" + ", but split over cards" * split)
    return f"{spell_need(part[name])}; {where}{', and '.join(facts)}"


def _why_gang(case: Situation) -> str:
    shape = case.shape
    totals: Counter[tuple[int, str]] = Counter()
    culprits = []
    for variant in range(len(shape.variants)):
        for worker in case.workers:
            count, culprit = _open(case, worker, variant)
            totals[variant, worker.kind.group] += count
            culprits += [] if culprit is None else [culprit]
    if (most := max(totals.values())) >= shape.width:
        return f"there is room for {'one like it' if case.behind else 'it in the next round'}"
    facts = [f"there is room for {most or 'none'}"]
    if users := [job for worker in case.workers for job, _, _ in worker.running]:
        facts.append(f"the rest is in use by {_list('job', users)}")
    if culprits:
        facts.append(f"{'or' if users else 'the rest is'} held for {_list('job', culprits)}")
    return f"needs {_gang(shape)}; {', '.join(facts)}"


def _gang(shape: Shape) -> str:
    each = ", or ".join(filter(None, map(spell_need, shape.variants)))
    pieces = "whole workers" if shape.mode is Mode.WHOLE else "ranks"
    return f"{shape.width:,} {pieces}" + (f" with {each} each" if each else "")


def _only(need: Demand, name: str) -> Demand:
    amounts = ((name, dict(need.amounts)[name]),)
    return need._replace(amounts=amounts) if name == GPUS else Demand(amounts)


def _is(name: str, amount: int) -> str:
    return f"{number(name, amount)} {'is' if amount <= UNIT or name == 'memory' else 'are'}"


def _list(noun: str, things: Iterable[object]) -> str:
    names = [str(thing) for thing in dict.fromkeys(things)]
    if len(names) > _NAMED:
        names[_NAMED - 1 :] = [f"{len(names) - _NAMED + 1:,} more"]
    if len(names) == 1:
        return f"{noun} {names[0]}"
    return f"{noun}s {', '.join(names[:-1])} and {names[-1]}"
