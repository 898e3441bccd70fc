"""Measures one case in short rounds that alternate the libraries."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from benchmarks.jobs import Job
from benchmarks.results import Row
from benchmarks.worker.protocol import Turn

T = TypeVar("T")

MOST_CALLS = 2000  # bounds what a turn spends outside the timing


def alternate(players: Sequence[T], rounds: int) -> Iterator[tuple[int, T]]:
    """Each round's turns. A different library begins each, so that none has the best place."""
    for number in range(rounds):
        for place in range(len(players)):
            yield number, players[(number + place) % len(players)]


def measure(label: str, case: Turn, jobs: list[Job], rounds: int, turn_seconds: float) -> Row:
    turns = {job: fill_turn(job, case, turn_seconds) for job in jobs}
    row = Row(label, {job.name: [] for job in jobs}, nbytes=case.nbytes)
    for number, job in alternate(jobs, rounds):
        reply = job.take(replace(turns[job], check=number == rounds - 1))
        row.values[job.name].append(reply.value)
        if reply.flag_seconds is not None:
            row.flag_seconds.setdefault(job.name, []).append(reply.flag_seconds)
    return row


def fill_turn(job: Job, case: Turn, turn_seconds: float) -> Turn:
    """As many calls as take this library `turn_seconds`. Finding that out also warms it up."""
    turn = replace(case, calls=1, check=True)
    for _ in range(2):
        calls = round(turn_seconds / job.take(turn).value)
        turn = replace(case, calls=min(max(calls, 1), MOST_CALLS))
    return turn
