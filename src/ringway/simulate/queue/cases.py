"""Reads a workload from a case in JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ringway.files import blaming
from ringway.scheduler.policy import Place, Request, Start
from ringway.scheduler.policy.amounts import GPUS, Capacity, Demand, fixed
from ringway.scheduler.policy.gpus import pack
from ringway.simulate.queue.workload import LONGEST, MAX_TASKS, MAX_WORKERS, Job, Workload
from ringway.units import parse_size

Amounts = dict[str, float | str]
Seconds = Annotated[float, Meta(ge=0, le=LONGEST)]
Count = Annotated[int, Meta(ge=1, le=MAX_TASKS)]


class _Running(Struct, forbid_unknown_fields=True):
    worker: Annotated[int, Meta(ge=0)]
    request: Amounts
    duration: Seconds = 1.0


class _Job(Struct, forbid_unknown_fields=True):
    variants: Annotated[list[Amounts], Meta(max_length=100)] = []
    count: Annotated[int, Meta(ge=0)] = 1
    priority: int = 0
    nodes: Count = 1
    ranks: Count = 1
    group: str | None = None
    submit: Seconds = 0.0
    duration: Seconds = 1.0
    name: str | None = None


class _Case(Struct, forbid_unknown_fields=True):
    workers: Annotated[list[Amounts], Meta(max_length=MAX_WORKERS)]
    jobs: list[_Job]
    running: list[_Running] = []
    name: Any = None
    about: Any = None
    expect: Any = None


def parse_case(text: str, path: str, name: str | None) -> Workload:
    with blaming(path):
        document = _pick(json.loads(text, object_pairs_hook=_once_each), name)
        try:
            case = msgspec.convert(document, _Case, strict=False)
        except msgspec.ValidationError as error:
            what, _, where = str(error).replace("`", "").partition(" - at $.")
            raise ValueError(f"{where}: " * bool(where) + what[:1].lower() + what[1:]) from None
        return _workload(case)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return found


def _pick(document: Any, name: str | None) -> Any:
    several = isinstance(document, dict) and isinstance(document.get("cases"), list)
    if name is None:
        if several:
            raise ValueError("this is a list of cases; choose one with --case NAME")
        return document
    for case in document["cases"] if several else [document]:
        if isinstance(case, dict) and case.get("name") == name:
            return case
    raise ValueError(f"no case is named {name!r}")


def _workload(case: _Case) -> Workload:
    workers = []
    for index, worker in enumerate(case.workers):
        group = str(worker.pop("group", ""))
        workers.append((_amounts(worker, f"workers[{index}]"), group))
        if workers[-1][0].get(GPUS, 0) % 1:
            raise ValueError(f"workers[{index}]: a worker has a whole number of GPUs")
    if sum(job.count for job in case.jobs) > MAX_TASKS:
        raise ValueError(f"the counts add up to more than the limit of {MAX_TASKS:,}")
    jobs = [_job(job, index) for index, job in enumerate(case.jobs)]
    return Workload(workers, jobs, tuple(_running(case, [capacity for capacity, _ in workers])))


def _job(job: _Job, index: int) -> Job:
    where = f"jobs[{index}].variants"
    variants = tuple(_amounts(each, f"{where}[{n}]") for n, each in enumerate(job.variants))
    if job.nodes > 1:
        variants = ({},)
    elif not variants or not all(any(variant.values()) for variant in variants):
        raise ValueError(f'{where}: each must ask for something, as in [{{"cpus": 1}}]')
    request = Request(variants, job.ranks, job.nodes, job.group)
    return Job(request, job.count, job.priority, job.submit, job.duration, job.name or str(index))


def _running(case: _Case, capacities: list[dict[str, float]]) -> Iterator[tuple[Start, Job]]:
    """Yield the jobs that already run, each with its placement. Raise if one does not fit."""
    free = [Capacity.of(Demand.of(fixed(capacity))) for capacity in capacities]
    requests = []
    for index, job in enumerate(case.running):
        requests.append(_amounts(job.request, where := f"running[{index}]"))
        demand = Demand.of(fixed(requests[-1]))
        if job.worker >= len(free):
            raise ValueError(f"{where}: there is no worker {job.worker}; they count from 0")
        if not demand.amounts:
            raise ValueError(f"{where}: the request is empty")
        if not free[job.worker].fit(demand, 1):
            raise ValueError(f"{where}: this is more than worker {job.worker} has left")
        free[job.worker] = free[job.worker].minus(demand, 1)
    # `pack` lists the GPUs of a worker's fractional requests from the largest request down.
    gpus = [iter(pack(capacity_left.gpu_sets[0]) or ()) for capacity_left in free]
    for index in sorted(range(len(requests)), key=lambda index: -requests[index].get(GPUS, 0)):
        job, request = case.running[index], requests[index]
        shares = (next(gpus[job.worker]),) if request.get(GPUS, 0) % 1 else ()
        start = Start(-1 - index, 0, (Place(str(job.worker), 1, shares),))
        yield start, Job(Request((request,)), 1, 0, 0.0, job.duration, f"running {index}")


def _amounts(given: Amounts, where: str) -> dict[str, float]:
    try:
        amounts = {name: _number(name, amount) for name, amount in given.items()}
        Demand.of(fixed(amounts))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return amounts


def _number(name: str, amount: float | str) -> float:
    if name == "memory" and isinstance(amount, str):
        return parse_size(amount)
    try:
        return float(amount)
    except ValueError:
        raise ValueError(f"{name} must be a number, not {str(amount)[:40]!r}") from None
