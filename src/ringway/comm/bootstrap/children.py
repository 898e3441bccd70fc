"""Keeps a rank's children, which inherit its variables, from taking its place."""

import atexit
import contextlib
import os
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from ringway import errors
from ringway.comm.bootstrap import ancestry
from ringway.control import claims, unix
from ringway.control.launchers import CONVENTIONS
from ringway.settings import INCARNATION_VARIABLE, JOINED_VARIABLE

_GENERATIONS = 4  # of ancestors that are compared with the other ranks


def has_chosen_rank(variable: str) -> bool:
    """Whether this is a worker that has set its own rank, as under torch.multiprocessing.spawn."""
    return ancestry.worker_parent() is not None and claims.was_assigned(variable)


def is_child(place: Mapping[str, str]) -> bool:
    """Whether these variables, of which the rank is the first, were meant for an ancestor."""
    if ancestry.is_importing_main():
        return True
    claim = _claim_on(place)
    if claim and claim.joined:
        return True
    if ancestry.worker_parent() is not None:
        return _has_parents_rank(place)
    return bool(claim) or (
        claims.importer == os.getpid() and ancestry.is_fork() and _started_with(os.getppid(), place)
    )


def stay_out(place: Mapping[str, str]) -> None:
    """Call it in a child that becomes a world of one, since its ancestor may be a mere wrapper."""
    claim = _claim_on(place) or _claim_on(dict(islice(place.items(), 1)))
    if claim and claim.joined:
        return
    # The parent of a nested worker may have chosen a rank, and then the claimant need never join.
    if claim and not ancestry.is_nested_worker():
        if not _leave_rank_to(claim) and ancestry.worker_parent():
            return  # a pool or a fork server has the variables from before the claimant's `init`
        why = (
            f"its ancestor, {ancestry.describe(int(claim.pid))}, has claimed the rank by importing "
            f"ringway. For this process to be the rank, remove {JOINED_VARIABLE} from the "
            "variables before starting it"
        )
    else:
        parent = ancestry.describe(ancestry.worker_parent() or os.getppid())
        why = (
            f"it was {'forked from' if ancestry.is_fork() else 'started by'} {parent} before that "
            "called init(), and the rank is taken to be that process's"
        )
    warnings.warn(
        f"ringway: this process is a world of one: {why}. If it is meant to run alone, start it "
        "after init(), or call init(size=1) in it.",
        RuntimeWarning,
        stacklevel=5,
    )


def _claim_on(place: Mapping[str, str]) -> claims.Claim | None:
    claim = claims.ancestors_claim
    return claim if claim and claim.covers(place) else None


def _has_parents_rank(place: Mapping[str, str]) -> bool:
    """For a worker, which is a rank only if it has set that rank, or no ancestor has claimed it."""
    name, value = next(iter(place.items()))
    if ancestry.is_data_loader():
        return True
    if name in claims.ASSIGNABLE and (not value or has_chosen_rank(name)):
        return False
    return bool(_claim_on({name: value})) or ancestry.is_nested_worker()


def _started_with(pid: int, place: Mapping[str, str]) -> bool:
    variables = ancestry.inherited_variables(pid)
    return all(variables.get(name, "") == value for name, value in place.items())


def _leave_rank_to(claim: claims.Claim) -> bool:
    this = ancestry.describe(os.getpid())
    if not ancestry.command(claim.pid):
        raise errors.Error(
            f"cannot tell whether {this} is a rank or a rank's child: its ancestor, process "
            f"{claim.pid}, claimed the rank by importing ringway, and is gone. Unset "
            f"{JOINED_VARIABLE} to join the job, or set RINGWAY_SIZE=1 to run alone."
        )
    return claim.defer(this)


def rivalry(rank: int, other: int | None) -> errors.MismatchError:
    """The error for this process and that one, which may have gone by now, having one rank."""
    lines = "".join(f"\n  {ancestry.describe(pid)}" for pid in (other, os.getpid()) if pid)
    return errors.MismatchError(f"two processes claim to be rank {rank} of this job{lines}")


@contextlib.contextmanager
def taking_place(place: str, rank: int) -> Iterator[None]:
    """Around joining. A process that comes for the same place later learns who has it.

    `place` names the rank and its job, or is empty if the job has no name of its own.
    """
    address = unix.local_address(f"{place} {os.environ.get(INCARNATION_VARIABLE)}", "rank")
    if place and (other := ancestry.listening_at(address)) and ancestry.command(other):
        raise rivalry(rank, other)
    yield
    if place:
        with contextlib.suppress(OSError):  # the job runs as well without it
            listener = unix.listen(address)
            os.register_at_fork(after_in_child=listener.close)
            atexit.register(listener.close)


class Program(NamedTuple):
    """What a rank runs. The ranks compare these, to find a child that no claim has kept out."""

    command: int  # a checksum
    nesting: int  # how many of its ancestors run the same command


class Lineage:
    """The commands of this process and of its nearest ancestors."""

    def __init__(self) -> None:
        pids = islice(ancestry.ancestors(), _GENERATIONS)
        self._commands = {pid: _checksum(pid) for pid in pids}
        own = _checksum(os.getpid())
        self.program = Program(own, list(self._commands.values()).count(own))

    def check(self, rank: int, programs: Sequence[Program], members: Collection[int]) -> None:
        """Raise if an ancestor, which is none of the job's `members`, runs what a rank runs."""
        if all(os.environ.get(one.rank) != str(rank) for one in CONVENTIONS):
            return  # the program has chosen this rank, so no ancestor has it too
        others = {pid: command for pid, command in self._commands.items() if pid not in members}
        for peer, (command, nesting) in enumerate(programs):
            alike = [pid for pid in others if command and others[pid] == command]
            if len(alike) > nesting:
                raise errors.MismatchError(
                    f"two processes could be rank {rank} of this job\n"
                    f"  {ancestry.describe(os.getpid())} has come to join\n"
                    f"  its ancestor, {ancestry.describe(alike[0])}, runs what rank {peer} runs\n"
                    "Import ringway before starting children, and they stay out of the job."
                )


def _checksum(pid: int) -> int:
    """Of a process's command, or 0 if that cannot be read."""
    return zlib.crc32(ancestry.command(pid))
