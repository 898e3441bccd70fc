"""How the tasks of a Slurm step find rank 0, with no store and no port of their own."""

import contextlib
import os
import re
import socket
import subprocess
import threading
import time

import psutil

from ringway import errors
from ringway.comm.bootstrap import endpoints, ports, slurm
from ringway.comm.bootstrap.endpoints import UnixEndpoint
from ringway.control import auth, framing, messages
from ringway.control.auth import Secret

_ANSWER = 1.0  # seconds that a call waits for an answer
_LOOK = 0.5  # seconds between two looks at the other tasks of this node


class SlurmEndpoint:
    """Ranks on rank 0's node use its Unix socket, so a step on one node needs no port or key."""

    def __init__(self, step: slurm.Step, token: str | None) -> None:
        self._near = UnixEndpoint(f"srun {step.name}")
        self._ports = ports.Labelled(f"srun {step.name}", step.ports())
        self._host = ""
        self._looked = time.monotonic()
        self.secret, self.place, self.pause = self._near.secret, "", self._near.pause
        if len(step.nodes) > 1:
            own = auth.find_secret(token)
            self.secret = Secret(own.derive(b"step", os.fsencode(step.name)), own.file)
            self.place, self.pause = _node_of_rank_0(step), 0.25

    def listen(self) -> list[socket.socket]:
        with contextlib.ExitStack() as on_failure:
            listeners = [on_failure.enter_context(one) for one in self._near.listen()]
            if self.place:
                listeners.append(self._ports.listen(self.place))
            on_failure.pop_all()
        self._watch_neighbours(listeners[0])
        return listeners

    def dial(self) -> list[socket.socket]:
        if time.monotonic() > self._looked + _LOOK:
            self._looked = time.monotonic()
            if 0 in _ended_neighbours():
                text = "rank 0 ended before the job had started"
                raise errors.RankFailedError(text, [0], "ended")
        if connections := self._call():
            self._watch_neighbours(connections[0])
        return connections

    def _call(self) -> list[socket.socket]:
        if (connections := self._near.dial()) or not self.place:
            return connections
        self._host = self._host or _address_of(self.place)
        return [self._ports.dial(self._host)]

    def _watch_neighbours(self, rendezvous: socket.socket) -> None:
        """srun lets tasks outlive a failed one. So while that socket is open, act as an agent."""

        def watch() -> None:
            time.sleep(_LOOK)
            while rendezvous.fileno() >= 0:
                if ended := _ended_neighbours():
                    with contextlib.suppress(OSError, errors.Error):  # the rendezvous is over
                        self._report(min(ended))
                time.sleep(_LOOK)

        threading.Thread(target=watch, name="ringway-srun", daemon=True).start()

    def _report(self, rank: int) -> None:
        for connection in self._call():
            with connection:
                connection.settimeout(_ANSWER)
                if connection.family != socket.AF_UNIX:
                    auth.authenticate(
                        connection, auth.as_client(connection, self.secret, self.place)
                    )
                framing.Channel(connection, messages.RankEnded).send(
                    messages.RankEnded(rank, "ended")
                )
                while connection.recv(4096):  # closing first could reset the connection
                    pass


def _node_of_rank_0(step: slurm.Step) -> str:
    if not os.environ.get("SLURM_DISTRIBUTION", "").startswith("arbitrary"):
        return step.nodes[0]
    if found := re.search(r"\((\S+)\), \d+ task\(s\): 0\s", _ask("sattach", "--layout", step.id)):
        return found[1]
    raise errors.Error(
        f"step {step.id} has an arbitrary distribution, and `sattach --layout` does not say where "
        "its rank 0 is. Set address to a host:port of rank 0."
    )


def _address_of(node: str) -> str:
    """Slurm's name for a node need not be one that resolves."""
    with contextlib.suppress(ConnectionError):
        endpoints.resolve(node)
        return node
    found = re.search(r"\bNodeAddr=(\S+)", _ask("scontrol", "show", "node", node))
    return found[1] if found else node


def _ask(*command: str) -> str:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=20
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def is_bystander() -> bool:
    """Whether this process has a task's variables, but no peers that were started with it."""
    daemon = _step_daemon()
    with contextlib.suppress(psutil.Error):
        if daemon and ".batch]" in " ".join(daemon.cmdline()):
            return True  # a task has called sbatch, which passes on all variables
    # In `srun --pty bash`, what is typed gets a process group of its own.
    has_terminal = "SLURM_PTY_PORT" in os.environ and os.environ["SLURM_PROCID"] == "0"
    return has_terminal and str(os.getpgrp()) != os.environ.get("SLURM_TASK_PID")


def _step_daemon() -> psutil.Process | None:
    """The parent of this node's tasks, unless a container hides it."""
    with contextlib.suppress(psutil.Error):
        return next((one for one in psutil.Process().parents() if one.name() == "slurmstepd"), None)
    return None


def _ended_neighbours() -> set[int]:
    """The tasks of this node that are gone for certain. All are forked before any of them runs."""
    if "SLURM_HET_SIZE" in os.environ or not (daemon := _step_daemon()):
        return set()  # the parts of a heterogeneous step number their tasks in two ways
    with contextlib.suppress(psutil.Error, KeyError, ValueError):
        expected = {int(rank) for rank in os.environ["SLURM_GTIDS"].split(",")}
        if len(tasks := daemon.children()) < len(expected):
            alive = {int(task.environ()["SLURM_PROCID"]) for task in tasks}
            if int(os.environ["SLURM_PROCID"]) in alive:
                return expected - alive
    return set()
