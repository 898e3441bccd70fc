"""Gives the ranks of an agent's only job their cores and cards, and ties them to its life."""

import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from ringway import linux
from ringway.launch.agent.output import OutputReader
from ringway.launch.agent.spawn import SpawnError, gpu_variables, rank_variables, spawn
from ringway.launch.binding import assign_cores
from ringway.launch.messages import Allocation, Start
from ringway.topology.cpus import cpu_quota, usable_cores

_DESCRIPTORS_PER_RANK = 3  # two pipes, and its connection to the rank server
_OWN_DESCRIPTORS = 16


class Starter:
    def __init__(self, start: Start, relay: OutputReader, stdin: int | None) -> None:
        self._start = start
        self._share = start.rank_range
        self._relay = relay
        self._stdin = stdin
        self._agent = os.getpid()
        self._file_limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))

    def seat(self, seats: Sequence[Allocation] | None) -> None:
        """Before the first `start`. None leaves the GPUs to the ranks."""
        self._seats = list(seats or ())
        near = [seat.local_cpus for seat in self._seats]
        quota, bind = cpu_quota(), self._start.bind
        reserved = self._start.node.cpus if self._start.node else None
        if reserved and reserved < len(os.sched_getaffinity(0)):
            # The engine has only counted CPUs, so its other jobs would bind to the same ones.
            quota, bind = min(reserved, quota or reserved), False
        self._binding = assign_cores(
            usable_cores(), self._share.count, quota=quota, bind=bind, local_cpus=near
        )

    def start(
        self, rank: int, incarnation: int, seat: Allocation | None
    ) -> tuple[subprocess.Popen[bytes], Allocation | None]:
        """A replacement may have a new `seat`, but keeps the rank's cores."""
        local = rank - self._share.first
        if seat is not None:
            self._seats[local] = seat
        return self._spawn(rank, local, incarnation), self._seats[local] if self._seats else None

    def _spawn(self, rank: int, local: int, incarnation: int) -> subprocess.Popen[bytes]:
        self._check_file_limit()
        posting = self._start.node
        return spawn(
            self._start.command,
            self._environment(rank, local, incarnation),
            rank,
            cpus=self._binding.cpus[local] if self._binding.cpus else (),
            stdin=self._stdin if rank == 0 and self._stdin is not None else subprocess.DEVNULL,
            open_stream=lambda stream: self._relay.open(rank, incarnation, stream),
            folder=posting.folder if posting else None,
            umask=posting.umask if posting else -1,
            prepare=self._prepare,
        )

    def _check_file_limit(self) -> None:
        needed = _DESCRIPTORS_PER_RANK * self._share.count + _OWN_DESCRIPTORS
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= limit < needed:
            raise SpawnError(
                f"{self._share.count} ranks need {needed} open files, and the limit is {limit}; "
                "raise it (ulimit -n)"
            )

    def _environment(self, rank: int, local: int, incarnation: int) -> dict[bytes, bytes]:
        start = self._start
        variables = rank_variables(
            start.environment, rank, start.size, self._binding.threads, self._share
        )
        if self._seats:
            variables |= gpu_variables([seat.gpus for seat in self._seats], local)
        if incarnation:
            variables[b"RINGWAY_RESTART_COUNT"] = b"%d" % incarnation
        return variables

    def _prepare(self) -> None:
        """Runs in the new process, before exec."""
        linux.on_parent_death(signal.SIGKILL)
        if os.getppid() != self._agent:  # it died before we asked
            os._exit(1)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)
