"""The process that deals with an engine for an owner. Its standard input is a socket to that one.

An engine's calls may block for minutes, so it has a thread of its own. The main thread keeps up the
heartbeats, and watches the owner.
"""

import errno
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ringway.control import process
from ringway.control.auth import Authenticator, Secret
from ringway.control.framing import Channel, Message, encode
from ringway.control.listener import Listener, listen_tcp
from ringway.control.loop import Loop
from ringway.errors import summarize
from ringway.launch.backends.messages import BackendError, Failed, Notice, Request, ShimConfig
from ringway.launch.backends.nodes import NodeRecord, NodeTable

_SHIMS_PATIENCE = 5.0  # seconds for them to end their programs
_ENGINE_PATIENCE = 15.0  # seconds for it to give back what it holds

# This runs on the node before anything of ringway does, so it suits any Python and any version.
_SHIM = """\
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
path, wanted = sys.argv[1:]
sys.path.append(path)
try:
    from ringway.version import __version__ as found
    if found == wanted:
        from ringway.launch.backends.node_shim import main
except ImportError as error:
    sys.exit("%s cannot import ringway: %s" % (sys.executable, error))
if found != wanted:
    sys.exit("it has ringway %s, and this machine has %s" % (found, wanted))
main()
"""


def shim_arguments() -> list[str]:
    """What follows the name of a node's Python."""
    from ringway.version import __version__

    return ["-P", "-c", _SHIM, process.HOME, __version__]


class BackendDriver:
    """Its public methods are for the engine's thread, but for `run`."""

    def __init__(self, owner: Channel[Request], request: Request) -> None:
        self.wish = request.wish
        self.closing = threading.Event()  # the engine must now give all back, and return
        self.holding = False  # whether it may have anything to give back
        self._owner = owner
        self._request = request
        self._secret = Secret(os.urandom(32))
        self._port = 0
        self._numbers = itertools.count()
        self._over = False
        self._loop = Loop()
        self._seats = NodeTable(self._loop, request, self._tell)
        self._authenticator = Authenticator(self._loop, self._seats.admit)
        self._listener: Listener | None = None
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._loop.on_readable(self._bell, self._answer)

    def listen(self, ports: Iterable[int] = (0,)) -> None:
        """Call it before the first request to the engine."""
        listener = _listen_on_free_port(ports)
        self._port, self.holding = listener.getsockname()[1], True
        self._post(partial(self._accept_on, listener))

    def seats(self, shares: Sequence[int], cpus: Sequence[int] = ()) -> list[NodeRecord]:
        """Expect a node shim for each number of ranks."""
        pairs = itertools.zip_longest(shares, cpus)
        seats = [NodeRecord(next(self._numbers), ranks, count) for ranks, count in pairs]
        self._post(partial(self._seats.add, seats))
        return seats

    def ticket(self, seat: NodeRecord, address: str = "") -> bytes:
        """The node shim's standard input."""
        terms = self._request.program, self._request.silence, self._request.grace
        return encode(ShimConfig(self._secret.value, address, self._port, seat.id, *terms))

    def ended(self, seat: NodeRecord, name: str, reason: str) -> None:
        """If the node shim has landed, `reason` completes "node2 ..."; if not, it is a sentence."""
        self._post(partial(self._seats.end, seat, name, reason))

    def say(self, text: str) -> None:
        self._post(partial(self._tell, Notice(text)))

    def fail(self, reason: str) -> None:
        self._post(partial(self._tell, Failed(reason)))

    def run(self, engine: Callable[["BackendDriver"], None], owner_pid: int) -> None:
        self._loop.on_readable(self._owner.fileno(), self._finish)
        self._loop.on_exit(owner_pid, self._finish)
        thread = threading.Thread(target=self._drive, args=[engine], daemon=True)
        thread.start()
        while not self._over:
            self._loop.run_once(self._seats.keep_watch())
            if self._seats.complete:
                self._stop_accepting()

        self._loop.on_readable(self._owner.fileno(), None)
        self._stop_accepting()
        self._seats.dismiss()
        deadline = time.monotonic() + _SHIMS_PATIENCE
        while self._seats.connected and time.monotonic() < deadline:
            self._loop.run_once(deadline - time.monotonic())
        self.closing.set()
        if self.holding:
            thread.join(_ENGINE_PATIENCE)

    def _accept_on(self, sock: socket.socket) -> None:
        self._listener = self._authenticator.listen(sock, self._secret)

    def _stop_accepting(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def _drive(self, engine: Callable[["BackendDriver"], None]) -> None:
        try:
            engine(self)
        except BackendError as error:
            self.fail(str(error))
        except Exception as error:
            self.fail(f"the engine has failed: {summarize(error)}")

    def _post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        os.eventfd_write(self._bell, 1)

    def _answer(self) -> None:
        os.eventfd_read(self._bell)
        while not self._calls.empty():
            self._calls.get()()

    def _tell(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        if self._over:
            return
        with suppress(OSError):  # the owner has gone, as the loop will find
            self._owner.send(message, descriptors)
            if isinstance(message, Failed):
                self._finish()
                self._owner.socket.shutdown(socket.SHUT_WR)

    def _finish(self) -> None:
        self._over = True


def _listen_on_free_port(ports: Iterable[int]) -> socket.socket:
    for port in ports:
        try:
            return listen_tcp(port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise BackendError(f"cannot listen for the nodes: {error.strerror}") from None
    raise BackendError("cannot listen for the nodes: no port is free")


def serve(engine: Callable[[BackendDriver], None], *, as_orphan: bool = False) -> None:
    """The `main` of an engine's module calls this. As an orphan, it still ends with its owner."""
    owner_pid = os.getppid()
    if as_orphan and os.fork():
        os._exit(0)
    owner: Channel[Request] = Channel(socket.socket(fileno=os.dup(0)), Request)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 2)  # engines log from C++, and whoever reads the owner's must see it end
    with suppress(EOFError):
        BackendDriver(owner, owner.receive()).run(engine, owner_pid)
    os._exit(0)
