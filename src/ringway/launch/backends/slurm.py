"""The backend driver for Slurm: node shims are the tasks of `srun`, one on each node."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from ringway import linux
from ringway.launch.backends import following, srun
from ringway.launch.backends.driver import BackendDriver, serve, shim_arguments
from ringway.launch.backends.messages import BackendError, Gang

# In seconds:
_LAST_WORDS = 0.3  # srun may tell of a task's end before it passes on what the task wrote
_ENDING_PATIENCE = 2.0  # for srun to exit, before it is asked more firmly
_CONTROLLER_PATIENCE = 20.0


class Step:
    """One srun."""

    def __init__(
        self, driver: BackendDriver, shares: Sequence[int], options: Sequence[str], where: str
    ) -> None:
        self._driver = driver
        self._where = where
        self._seats = driver.seats(shares)
        self._name = f"ringway-{os.urandom(4).hex()}"
        self._unread = b""
        self._said: dict[int, str] = {}
        self._ended: dict[int, tuple[float, srun.TaskEnded]] = {}
        self._complaint = "srun has exited"
        self._process = subprocess.Popen(
            ["srun", f"--job-name={self._name}", *options, sys.executable, *shim_arguments()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=srun.environment(os.environ),
            process_group=0,
            preexec_fn=_prepare_srun,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        with self._process.stdin as stdin, suppress(BrokenPipeError):
            stdin.write(driver.ticket(self._seats[0]))  # it reaches every task

    def is_over(self) -> bool:
        over = self._process.poll() is not None
        *lines, self._unread = (self._unread + (self._output.read() or b"")).split(b"\n")
        for line in lines:
            self._note(line.decode(errors="replace"))
        for task, (when, ending) in list(self._ended.items()):
            if over or time.monotonic() - when > _LAST_WORDS:
                del self._ended[task]
                self._driver.ended(self._seats[task], ending.node, self._why(ending))
        if over:
            why = self._complaint
            for seat in self._seats:
                if not seat.ended:
                    reason = f"was given up by Slurm: {why}" if seat.landed else why
                    self._driver.ended(seat, self._where, reason)
        return over

    def close(self) -> None:
        # If its tasks exit by themselves, Slurm records a job that has completed.
        patience = _ENDING_PATIENCE if all(seat.landed for seat in self._seats) else 0
        if not self._exits(patience):
            self._process.terminate()  # it withdraws its request, or kills its tasks
            if not self._exits(_ENDING_PATIENCE):  # it waits for a node that is lost
                self._process.kill()
                self._process.wait()
            if not os.environ.get("SLURM_JOB_ID"):
                _ask("scancel", "--quiet", f"--user={os.getuid()}", f"--name={self._name}")
        self._output.close()

    def _exits(self, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._process.returncode is not None

    def _note(self, line: str) -> None:
        for news in srun.read(line):
            match news:
                case srun.TaskSaid(task, text) if text.strip():
                    self._said[task] = text
                case srun.TaskEnded(task):
                    self._ended[task] = time.monotonic(), news
                case srun.NodeFailed(node):
                    for seat in self._seats:
                        if seat.hello and seat.hello.name == node:
                            self._driver.ended(seat, node, "has failed, as Slurm reports")
                    if not any(seat.landed for seat in self._seats):
                        self._driver.ended(self._seats[0], node, "Slurm reports that it failed")
                case srun.Queued(job):
                    answer = _ask("squeue", "--noheader", "--format=%r", f"--jobs={job}")
                    reason = answer.stdout.strip() if answer else ""
                    self._driver.say(srun.why_queued(job, reason, self._where))
                case srun.Waiting(text):
                    self._driver.say(text)
                case srun.SrunError(text):
                    self._complaint = text

    def _why(self, ending: srun.TaskEnded) -> str:
        if self._seats[ending.task].landed:
            return f"lost its processes (Slurm says: {ending.how})"
        said = self._said.get(ending.task, ending.how)
        return (
            f"it cannot run {sys.executable}:{said.rpartition(':')[2]}"
            if "execve" in said
            else said
        )


def _prepare_srun() -> None:
    linux.on_parent_death(signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _ask(*command: str) -> subprocess.CompletedProcess[str] | None:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_CONTROLLER_PATIENCE
        )
    return None


def _ports() -> list[int]:
    """Where the nodes can reach us. This is also the first to find out if Slurm is not there."""
    if not shutil.which("scontrol"):
        return [0]
    if (answer := _ask("scontrol", "show", "config")) is None:
        raise BackendError(f"Slurm's controller has not answered in {_CONTROLLER_PATIENCE:g} s")
    if answer.returncode != 0:
        why = (answer.stderr.strip() or "scontrol has failed").splitlines()[-1]
        raise BackendError(f"cannot reach Slurm: {why.removeprefix('scontrol: ')}")
    ports = srun.port_range(answer.stdout)
    return random.sample(ports, len(ports)) if ports else [0]


def _run(driver: BackendDriver) -> None:
    if not shutil.which("srun"):
        raise BackendError(
            "there is no `srun` on the PATH; the engine slurm needs Slurm's commands"
        )
    wish, nodes = driver.wish, srun.allocation(os.environ)
    if isinstance(wish, Gang):
        shares = srun.shares(wish, len(nodes))
        cpus, gpus = shares[0], shares[0] * wish.gpus_per_rank
        where = srun.describe(len(shares), 0 if nodes else cpus, gpus)
        options = srun.options(len(shares), cpus, gpus, os.environ)
        driver.listen(_ports())
        following.attend(driver, Step(driver, shares, options, where))
    elif not nodes:
        raise BackendError("this is no Slurm allocation; start the server from sbatch or salloc")
    else:
        # A step for each node, so that one can be started again while the others go on.
        options = srun.options(1, 0, 0, os.environ)
        driver.listen(_ports())
        following.follow(
            driver,
            lambda: nodes,
            lambda node: Step(driver, [0], [*options, f"--nodelist={node}"], node),
        )


def main() -> None:
    # Slurm may send SIGTERM to all descendants of a job's task, and srun would answer that by
    # killing its tasks at once. So in an allocation, srun must not be such a descendant.
    serve(_run, as_orphan=bool(os.environ.get("SLURM_JOB_ID")))
