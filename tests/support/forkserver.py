"""Starts ranks in milliseconds, as forks of an interpreter that has already loaded NumPy.

A new interpreter costs more than most tests' calls do. A fork has its own variables, folder, output
and host, and runs a script and exits as `python` would. But it shares its siblings' hash seed and
memory layout, and /proc shows the fork server's command line and variables. So the tests of
start-up, inheritance and launchers use new interpreters, as do some tests of every other area.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import ringway
from ringway import linux
from ringway.comm import job
from ringway.launch.pickling import pack_result, pack_task, unpack_task
from tests import ROOT

FOR_SCRIPTS = ("json", "numpy.random", "psutil")
FOR_FUNCTIONS = (*FOR_SCRIPTS, "pytest", "ml_dtypes", "tests.oracles.numpy_collectives")


class Fork:
    """A script that runs in `folder`, with as much of `subprocess.Popen` as the tests need."""

    def __init__(self, script, folder, env, output, host=None, loaded=FOR_SCRIPTS):
        self._ask = _server(loaded)
        self.pid = self._ask("fork", script, folder, env, output, host.namespaces if host else ())
        self._descriptor = linux.pidfd_open(self.pid)
        self.returncode = None

    def poll(self, timeout=0):
        if self.returncode is None:
            ended = select.poll()
            ended.register(self._descriptor, select.POLLIN)
            if ended.poll(None if timeout is None else 1000 * timeout):
                self.returncode = self._ask("reap", self.pid)
                os.close(self._descriptor)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.wait()


def spawn(function, n, *args, preload=(), **settings):
    """Like `ringway.spawn`, but with forks and no launcher. A failure shows all ranks' output."""
    loaded = (*FOR_FUNCTIONS, *preload)
    env = _clean_variables() | {"RINGWAY_JOB": uuid.uuid4().hex, "RINGWAY_SIZE": str(n)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "task").write_bytes(pack_task((function, args, settings)))
        (folder / "job.py").write_text(f"from {__name__} import run_task; run_task()")
        ranks = []
        for rank in range(n):
            own, output = env | {"RINGWAY_RANK": str(rank)}, folder / f"output{rank}"
            ranks += [stack.enter_context(Fork("job.py", folder, own, output, loaded=loaded))]
        codes = [rank.wait() for rank in ranks]
        for rank in range(n):
            if output := (folder / f"output{rank}").read_text():
                print(f"== rank {rank}\n{output}", file=sys.stderr)
        assert codes == [0] * n, f"the ranks' exit codes are {codes}"
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(n)]


def run_task():
    function, args, settings = unpack_task(Path("task").read_bytes())
    world = ringway.init(**settings)
    Path(f"result{world.rank}").write_bytes(pack_result(function(world, *args)))
    job.leave()
    sys.stdout.flush()
    os._exit(0)  # Shutting the interpreter down would double the cost of a small job.


def _clean_variables():
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RINGWAY_")}
    return kept | {"OMP_NUM_THREADS": "1"}


@functools.cache
def _server(loaded):
    """Start a fork server that lasts until exit, and return a function that sends it requests."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    program = f"import sys; sys.path.append({str(ROOT)!r}); from {__name__} import serve\n"
    program += f"exec(serve({loaded}))"
    with theirs:
        options = {"stdin": theirs, "stdout": subprocess.DEVNULL, "env": _clean_variables()}
        process = subprocess.Popen([sys.executable, "-c", program], **options)
    atexit.register(lambda: (ours.close(), process.wait()))

    def ask(*request):
        ours.send(pickle.dumps(request))
        return pickle.loads(ours.recv(1024))

    return ask


def serve(loaded):
    """The fork server's program. It returns only in a fork, with the code that is to run there."""
    for module in loaded:
        importlib.import_module(module)
    gc.freeze()  # Else each fork's collector would write to, and so copy, all that is loaded.
    while request := os.read(0, 1 << 20):
        match pickle.loads(request):
            case "reap", pid:
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            case "fork", script, folder, env, output, namespaces:
                output.write_bytes(b"")  # Create it before the test can look for it.
                if not (answer := os.fork()):
                    return _set_up_fork(script, folder, env, output, namespaces)
        os.write(0, pickle.dumps(answer))
    os._exit(0)


def _set_up_fork(script, folder, env, output, namespaces):
    with Path(os.devnull).open() as nothing, output.open("w") as file:
        for descriptor, source in enumerate([nothing, file, file]):
            os.dup2(source.fileno(), descriptor)
    for descriptor in [os.open(path, os.O_RDONLY) for path in namespaces]:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter the host")
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:], sys.path[0] = [script], str(folder)
    return compile((folder / script).read_text(), folder / script, "exec")
