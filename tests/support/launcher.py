"""Starts real launchers for tests, and finds the processes that they leave behind."""

import io
import os
import pty
import select
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
import warnings
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from unittest import mock

import psutil

TIMEOUT = 30  # seconds; only a failing test waits that long
RINGWAY = [sys.executable, "-m", "ringway"]
TAG = "LAUNCH_TEST_TAG"

PRELUDE = """\
import os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def touch(name):
    open(name, "w").close()
"""


def wait_until(condition):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < TIMEOUT, "waited in vain"
        time.sleep(min(0.01 + waited / 10, 0.2))  # a condition may start a process or read /proc
    return result


def read_until(descriptor, text, count=1, timeout=TIMEOUT):
    """Read until `text` has come `count` times, and return all that was read."""
    seen = b""
    while seen.count(text) < count:
        assert select.select([descriptor], [], [], timeout)[0], f"no {text!r} in {seen!r}"
        data = os.read(descriptor, 1 << 16)
        assert data, f"the output ended with no {text!r} in {seen!r}"
        seen += data
    return seen


def processes_with(name, value, word=""):
    """Return the living processes that have that variable, and `word` in their command."""
    entry, found = os.fsencode(f"{name}={value}"), []
    for pid in psutil.pids():  # tests poll this, and psutil would decode every environment
        with suppress(OSError, psutil.Error), io.FileIO(f"/proc/{pid}/environ") as file:
            if entry in file.read().split(b"\0"):
                process = psutil.Process(pid)
                found += [process] if word in " ".join(process.cmdline()) else []
    return found


class Lab:
    """A folder to run jobs in. Whatever is started here inherits a variable that tags it."""

    def __init__(self, folder, timeout=TIMEOUT):
        self.folder, self._timeout = folder, timeout
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("RINGWAY_")
            and not name.endswith("_NUM_THREADS")
            and name != "PYTHONUNBUFFERED"
        }
        self.env[TAG] = uuid.uuid4().hex
        if paths := self.env.get("PYTHONPATH"):
            self.env["PYTHONPATH"] = ":".join(map(os.path.realpath, paths.split(":")))
        self._started = []
        self._terminals = []

    def script(self, body):
        (self.folder / "job.py").write_text(PRELUDE + textwrap.dedent(body))
        return "job.py"

    def popen(self, command, env=(), **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            command, cwd=self.folder, env=self.env | dict(env), **(pipes | options)
        )
        self._started.append(process)
        return process

    def call(self, command, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.popen(command, **{"text": True} | options)
        out, err = process.communicate(input, timeout=self._timeout)
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def ringway(self, *arguments, **options):
        return self.call([*RINGWAY, *arguments], **options)

    def run(self, n, body, *flags, **options):
        return self.ringway("run", "-n", str(n), *flags, self.script(body), **options)

    def start(self, n, body, *flags, **options):
        command = [*RINGWAY, "run", "-n", str(n), *flags, self.script(body)]
        return self.popen(command, process_group=0, **options)

    def shell(self):
        """Return the user's end of a terminal on which an interactive bash runs."""
        terminal, other_end = pty.openpty()
        self._terminals.append(terminal)
        login = "import os, sys; os.login_tty(0); os.execvp('bash', sys.argv[1:])"
        bash = ["bash", "--norc", "--noediting", "+o", "history", "-i"]
        env = {"PS1": "prompt> ", "PYTHON": sys.executable}
        self.popen([sys.executable, "-c", login, *bash], env, stdin=other_end)
        os.close(other_end)
        read_until(terminal, b"prompt> ")
        return terminal

    def processes(self, word=""):
        """Return the living processes that were started here, and have `word` in their command."""
        return processes_with(TAG, self.env[TAG], word)

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        for process in self._started:
            with process:
                process.kill()
        for terminal in self._terminals:
            os.close(terminal)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


@contextmanager
def _children_writing_to(errors):
    """Capture descriptor 2, which the agent inherits. It knows nothing of `sys.stderr`."""
    usual = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual, 2)
            os.close(usual)
            file.seek(0)
            errors.write(file.read())


class LabInside(Lab):
    """A `Lab` whose `ringway` and `run` are calls in this process, which saves starting a launcher.

    A call with options for the launcher's process, other than `env`, still starts one.
    """

    def ringway(self, *arguments, env=(), **options):
        if options:
            return super().ringway(*arguments, env=env, **options)
        from ringway.cli import main

        with (
            mock.patch.dict(os.environ, self.env | dict(env), clear=True),
            chdir(self.folder),
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()) as err,
            _children_writing_to(err),
            warnings.catch_warnings(action="default"),  # `main` sets their hook
        ):
            try:
                main(arguments)
            except SystemExit as end:
                code = end.code
        return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())
