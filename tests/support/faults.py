"""Starts ranks for the tests of faults. There is no launcher, so that nothing else ends them.

A rank's script can call `note` and `attempt`, which record what happened to the rank, and when.
"""

import json
import sys
import textwrap
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from tests.support.forkserver import Fork
from tests.support.launcher import TIMEOUT, Lab, wait_until

# Seconds added to every promised delay, for a busy machine. `pytest -s` prints the real delays.
MARGIN = 3.0

PRELUDE = """\
import json, os, signal, sys, threading, time, warnings
import numpy as np
import ringway
from ringway import init

rank = int(os.environ.get("RINGWAY_RANK", 0))
BIG = 1 << 20  # elements: too many for any buffer between the ranks
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
# From 3.12, Python itself warns of a fork after init(), since a rank has a thread.
warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
_notes = open(f"notes{rank}", "a", buffering=1)

def note(name, value=None, **more):
    _notes.write(json.dumps([name, {"value": value, "at": time.monotonic(), **more}]) + "\\n")

def attempt(name, function, *args, **keywords):
    note(f"before {name}")
    began = time.monotonic()
    try:
        value = function(*args, **keywords)
    except BaseException as error:
        ranks = getattr(error, "ranks", None)
        note(name, began=began, error=type(error).__name__, text=str(error), ranks=ranks)
    else:
        plain = json.loads(json.dumps(value, default=repr))
        note(name, plain, began=began, error=None, text="", ranks=None)

def touch(name):
    open(name, "w").close()

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def file_barrier(name):
    "Wait for all ranks through files. A barrier that one rank has passed may still fail on others."
    touch(f"{name}{rank}")
    for peer in range(int(os.environ["RINGWAY_SIZE"])):
        wait_for_file(f"{name}{peer}")

def die():
    note("end")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def assert_prompt(what, seconds, promised):
    print(f"\n{what}: {seconds:.3f} s of {promised} s")
    assert seconds < promised + MARGIN


class Rank:
    """One rank of a test: its process, its output, and the notes that its script has written."""

    def __init__(self, folder, number, process=None):
        self._notes = folder / f"notes{number}"
        self._output = folder / f"output{number}"
        self.process = process

    def notes(self):
        lines = self._notes.read_text().split("\n")[:-1] if self._notes.exists() else []
        return {name: SimpleNamespace(**fields) for name, fields in map(json.loads, lines)}

    def __getitem__(self, name):
        """Wait until the rank has written the note of that name, and return it."""
        wait_until(lambda: name in self.notes() or not self.process or self.ended())
        notes = self.notes()
        assert name in notes, self.process and self.output()
        return notes[name]

    def ended(self):
        return self.process.poll() is not None

    def output(self):
        return self._output.read_text()

    def wait(self):
        return self.process.wait(4 * TIMEOUT)  # for a whole script, which may have many cases

    def wait_until_stopped(self):
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)


class RankRunner(Lab):
    """Starts ranks by hand. With `forks`, set by the mark `forked_ranks`, they are forked."""

    def __init__(self, folder, forks=False):
        super().__init__(folder)
        self.forks, self._forked = forks, ExitStack()

    def script(self, *parts):
        (self.folder / "job.py").write_text(PRELUDE + "\n".join(map(textwrap.dedent, parts)))
        return "job.py"

    def ranks(self, n, *parts, before=(), **settings):
        """Start `n` ranks that run these parts of a script, each behind the command `before`."""
        self.script(*parts)
        settings |= {"job": uuid.uuid4().hex, "size": n}
        command = [*before, sys.executable, "job.py"] if before else None
        return [self.start_rank(number, settings, command=command) for number in range(n)]

    def start_rank(self, number, settings, host=None, env=(), command=None):
        """Start one rank of the last script, or of `command`. A setting of None stays unset."""
        given = {"rank": number} | settings
        variables = {f"RINGWAY_{n.upper()}": str(v) for n, v in given.items() if v is not None}
        variables |= {"OMP_NUM_THREADS": "1", **dict(env)}
        output = self.folder / f"output{number}"
        (self.folder / f"notes{number}").unlink(missing_ok=True)
        if self.forks and not command:
            fork = Fork("job.py", self.folder, self.env | variables, output, host)
            return Rank(self.folder, number, self._forked.enter_context(fork))
        command = [*(host.enter if host else ()), *(command or [sys.executable, "job.py"])]
        with output.open("w") as file:
            process = self.popen(command, variables, stdout=file, stderr=file)
        return Rank(self.folder, number, process)

    def finish(self, n, *parts, **options):
        """Like `ranks`, but wait for the ranks and assert that all exit with code 0."""
        ranks = self.ranks(n, *parts, **options)
        assert [rank.wait() for rank in ranks] == [0] * n, [rank.output() for rank in ranks]
        return ranks

    def launch(self, n, *parts, **options):
        """Run the script under `ringway run`."""
        return self.ringway("run", "-n", str(n), self.script(*parts), **options)

    def launched(self, number):
        """Return a rank of the job that `launch` has run, to read its notes."""
        return Rank(self.folder, number)

    def touch(self, name):
        (self.folder / name).touch()

    def close(self):
        self._forked.close()
        super().close()


def wants_forks(request):
    return request.node.get_closest_marker("forked_ranks") is not None


@pytest.fixture
def runner(tmp_path, request):
    with RankRunner(tmp_path, wants_forks(request)) as runner:
        yield runner


def summary(result):
    """Return the report of the failure that `ringway run` printed last."""
    assert "ringway: the job failed" in result.stderr, result.stderr
    return result.stderr[result.stderr.rindex("ringway: the job failed") :]
