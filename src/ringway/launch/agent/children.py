"""The agent's children. Only this module reaps them."""

import os
import subprocess
from collections.abc import Callable

from ringway.launch import process_tags, processes


class Children:
    def __init__(self) -> None:
        self.any = True  # as of the last `reap`; a subreaper with none has no descendants
        self._watched: dict[int, tuple[subprocess.Popen[bytes], Callable[[int], None]]] = {}
        self._apart: set[int] = set()

    def watch(self, process: subprocess.Popen[bytes], on_exit: Callable[[int], None]) -> None:
        """`on_exit` gets the exit code, or minus the signal that killed it."""
        self._watched[process.pid] = (process, on_exit)
        self.any = True

    def set_apart(self, pids: set[int]) -> None:
        """These, and what they start, work for the agent and belong to no job."""
        self._apart |= pids

    def of_job(self) -> set[int]:
        """The living processes of the job, if this agent has only one."""
        agent = os.getpid()
        return processes.trees(
            lambda head: (
                head.parent == agent
                and head.pid not in self._apart
                and process_tags.of(head.pid) != process_tags.SERVICE
            )
        )

    def is_apart(self, pid: int) -> bool:
        return pid in self._apart

    def reap(self) -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                self._apart.discard(pid)
                if pid in self._watched:
                    process, on_exit = self._watched.pop(pid)
                    process.returncode = os.waitstatus_to_exitcode(status)  # or Popen reaps again
                    on_exit(process.returncode)
        except ChildProcessError:
            self.any = False
