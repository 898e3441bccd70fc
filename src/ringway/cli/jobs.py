"""`ringway jobs`: lists the queue's jobs."""

import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Annotated, NamedTuple

import typer

from ringway.cli.output import Styled, make_table, on_terminal, print_table, refuse
from ringway.cli.queueing import Ids, connected, print_jobs_json, show_amounts, show_counts, split
from ringway.scheduler import Client, Job, State
from ringway.text import printable

_ROWS = 50
_INTERVAL = 1.0  # seconds between two refreshes of --watch
_LONGEST_NAME = 40  # characters
_LONGEST_COMMAND = 200  # characters, when not on a terminal

_COLUMNS = ("id", "name", "state", "priority", "needs", "time", "command")
_RIGHT = ("id", "priority", "time")
_STYLES = {
    State.RUNNING: "cyan",
    State.SUCCEEDED: "green",
    State.FAILED: "bold red",
    State.TIMED_OUT: "bold red",
    State.CANCELLED: "yellow",
}


class Listing(NamedTuple):
    jobs: list[Job]
    is_cut: bool


def jobs(
    ids: Ids = None,
    state: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE,...", help=f"Only those {', '.join(State)}."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only those named like 'sweep-*'.")
    ] = None,
    tasks: Annotated[bool, typer.Option("--tasks", help="List each task of an array.")] = False,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"At most N. A table has {_ROWS}, and JSON has all."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="However many.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it fresh until Ctrl-C.")] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, a line each second.")
    ] = False,
) -> None:
    """List the queue's jobs. Where there are too many: those that run, and then the newest.

    \b
    Examples:
      ringway jobs --watch
      ringway jobs --state waiting,running --name 'sweep-*'
      ringway jobs 18 --tasks --state failed --json
    """
    if limit is not None and everything:
        refuse("give --limit or --all, not both")
    if limit is not None and limit < 1:
        refuse(f"--limit must be at least 1, not {limit}")
    live = watch and not json and on_terminal() and os.environ.get("TERM") != "dumb"
    if limit is None and not everything and not json:
        limit = max(shutil.get_terminal_size().lines - 4, 1) if live else _ROWS

    with connected() as client:
        states = [State(word.lower()) for word in split(state)]
        fetch = partial(_listing, client, split(ids), states, name, tasks, limit)
        listings = _refreshed(fetch) if watch else [fetch()]
        if live:
            _show_live(client, listings)
        for listing in listings:
            if json:
                print_jobs_json(listing.jobs, one_line=watch)
                continue
            if listing.jobs:
                print_table(_COLUMNS, _rows(listing.jobs), right=_RIGHT, wrap=False)
            print(_footer(client, listing), end="\n\n" if watch else "\n", flush=True)


def _listing(
    client: Client,
    ids: list[str],
    states: list[State],
    name: str | None,
    tasks: bool,
    limit: int | None,
) -> Listing:
    """Fetch the matching jobs. If there are over `limit`, keep the running ones and the newest."""
    find = partial(client.jobs, *ids, name=name, tasks=tasks)
    found = find(states=states, limit=limit and limit + 1)
    if limit and len(found) > limit:
        wanted = not states or State.RUNNING in states
        running = find(states=[State.RUNNING], limit=limit) if wanted else []
        first = {job.label: job for job in running + found[::-1]}
        kept = sorted(list(first.values())[:limit], key=lambda job: (job.id, job.task or 0))
        return Listing(kept, is_cut=True)
    return Listing(found, is_cut=False)


def _footer(client: Client, listing: Listing) -> str:
    counts = show_counts(client.counts())
    notes = [] if listing.jobs else ["no such jobs" if counts else "no jobs"]
    notes += ["--all lists more"] if listing.is_cut else []
    return "; ".join(notes + ([f"all tasks: {counts}"] if counts else []))


def _refreshed(fetch: Callable[[], Listing]) -> Iterator[Listing]:
    while True:
        yield fetch()
        time.sleep(_INTERVAL)


def _show_live(client: Client, listings: Iterable[Listing]) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for listing in listings:
            table = make_table(_COLUMNS, _rows(listing.jobs), right=_RIGHT)
            for column in table.columns:
                column.no_wrap, column.overflow = True, "ellipsis"
            footer = Text(_footer(client, listing), no_wrap=True)
            live.update(Group(table, footer), refresh=True)


def _rows(found: list[Job]) -> list[tuple[object, ...]]:
    """Return the table's rows. On a terminal the command is cut, so that each job has one line."""
    now = time.time()
    rows = [
        (
            job.label,
            _shorten(job.name, _LONGEST_NAME),
            _state(job),
            str(job.priority),
            _needs(job),
            "-" if job.started is None else _clock((job.ended or now) - job.started),
        )
        for job in found
    ]
    room = _LONGEST_COMMAND
    if on_terminal():
        taken = sum(max(map(len, texts)) + 2 for texts in zip(_COLUMNS[:-1], *rows, strict=True))
        room = max(shutil.get_terminal_size().columns - taken, len(_COLUMNS[-1]))
    return [
        (
            id,
            name,
            Styled(state, _STYLES.get(job.state, "")),
            *rest,
            _shorten(shlex.join(job.command), room),
        )
        for job, (id, name, state, *rest) in zip(found, rows, strict=True)
    ]


def _state(job: Job) -> str:
    if job.tasks is not None:
        total, own = sum(job.tasks.values()), job.tasks.get(job.state, 0)
        if job.state is not State.RUNNING:
            return f"{job.state} ({own}/{total})"
        ended = total - own - job.tasks.get(State.WAITING, 0)
        failed = job.tasks.get(State.FAILED, 0) + job.tasks.get(State.TIMED_OUT, 0)
        return f"running ({ended}/{total} ended{f', {failed} failed' if failed else ''})"
    if job.state is State.FAILED and job.exit_code:
        return f"failed (code {job.exit_code})"
    return job.state.value


def _needs(job: Job) -> str:
    """Format the variant that the job got, or all that it may get."""
    variants = job.variants if job.variant is None else [job.variants[job.variant]]
    needs = " or ".join(map(show_amounts, variants))
    needs = f"{job.ranks} x {needs}" if job.ranks > 1 else needs
    return f"nodes={job.nodes} {needs}" if job.nodes else needs


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _shorten(text: str, room: int) -> str:
    text = printable(text[: room + 1])
    return text if len(text) <= room else text[: room - 3] + "..."
