"""The program that an engine starts on a node. It runs the agent, and outlives it."""

import fcntl
import os
import signal
import socket
import sys
import termios
import time
from contextlib import suppress

from ringway import linux
from ringway.control import framing, process
from ringway.control.auth import Secret, as_client, authenticate
from ringway.control.loop import Loop
from ringway.errors import Error
from ringway.launch import environment, processes
from ringway.launch.agent.children import Children
from ringway.launch.backends.messages import (
    BEATS_PER_SILENCE,
    Exited,
    Heartbeat,
    Hello,
    ShimConfig,
    Stream,
)
from ringway.launch.masks import STOP_SIGNALS, USER_SIGNALS, blocked
from ringway.launch.messages import describe_exit

_DIAL_PATIENCE = 20.0  # seconds
_GRACE = 3.0  # seconds for the program to end its jobs, once its stream has ended


class NodeShim:
    def __init__(
        self, ticket: ShimConfig, lifeline: framing.Channel[Heartbeat], stream: socket.socket
    ) -> None:
        self._silence = ticket.silence
        self._grace = ticket.grace
        self._grace_ends = 0.0  # once a signal has asked for the end
        self._lifeline = lifeline
        self._stream = stream
        self._heard = self._beaten = time.monotonic()
        self._wanted = True
        self._status = 0
        self._last_words = b""
        self._loop = Loop()
        self._loop.on_signals([signal.SIGCHLD, *STOP_SIGNALS, *USER_SIGNALS], self._on_signal)
        self._loop.on_readable(lifeline.fileno(), self._hear)
        self._errors, theirs = os.pipe()
        self._loop.on_readable(self._errors, self._read_errors)
        env = environment.without_task(os.environ)
        command = process.program(ticket.program)
        with blocked(USER_SIGNALS):
            self._program = process.start_on(stream, command, env=env, stderr=theirs)
        os.close(theirs)
        self._children = Children()
        self._children.watch(self._program, self._on_exit)

    def serve(self) -> None:
        interval = self._silence / BEATS_PER_SILENCE
        while self._wanted and time.monotonic() - self._heard < self._silence:
            if not self._children.any and not _in_flight(self._stream):
                self._tell(Exited(self._how()))  # which has the backend driver cut the stream
                return
            until_beat = self._beaten + interval - time.monotonic()
            self._loop.run_once(until_beat if self._children.any else 0.01)
            now = time.monotonic()
            if now - self._beaten > self._silence / 2:  # we were stopped, and could not listen
                self._heard = now
            if now >= self._beaten + interval:
                self._beaten = now
                self._tell(Heartbeat())

    def end_program(self) -> None:
        self._loop.on_readable(self._lifeline.fileno(), None)
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)
        deadline = max(time.monotonic(), self._grace_ends) + _GRACE
        while self._children.any and time.monotonic() < deadline:
            self._loop.run_once(deadline - time.monotonic())
        if self._children.any:
            processes.kill(processes.descendants)

    def _hear(self) -> None:
        try:
            self._lifeline.receive_ready()
            self._heard = time.monotonic()
        except (EOFError, OSError):
            self._wanted = False

    def _tell(self, message: Heartbeat | Exited) -> None:
        with suppress(OSError):
            self._lifeline.send(message)

    def _read_errors(self) -> None:
        if data := os.read(self._errors, 1 << 16):
            self._last_words = (self._last_words + data)[-1000:]
        else:
            self._loop.on_readable(self._errors, None)

    def _on_signal(self, number: int) -> None:
        if number in STOP_SIGNALS:
            self._grace_ends = self._grace_ends or time.monotonic() + self._grace
        if number != signal.SIGCHLD:
            heads = {self._program.pid} if self._program.returncode is None else set()
            processes.send(heads or processes.descendants(), number)
            return
        self._children.reap()
        if not self._children.any:
            with suppress(OSError):
                self._stream.shutdown(socket.SHUT_WR)

    def _on_exit(self, status: int) -> None:
        """The program may have forked, and then goes on. But if it fails, all ends."""
        self._status = status
        if status != 0:
            processes.kill(processes.descendants)

    def _how(self) -> str:
        how = f"lost its agent process, which {describe_exit(self._status)}"
        if self._status <= 0:
            return how
        os.set_blocking(self._errors, False)
        with suppress(BlockingIOError):
            self._read_errors()
        lines = self._last_words.decode(errors="replace").strip().splitlines()
        return f"{how} ({lines[-1]})" if lines else how


def _in_flight(stream: socket.socket) -> bool:
    """Whether some of what was written can still arrive, and has not."""
    try:
        stream.getpeername()
    except OSError:  # it was reset
        return False
    return any(fcntl.ioctl(stream, termios.TIOCOUTQ, bytes(4)))


def _dial(address: str, ticket: ShimConfig) -> socket.socket:
    connection = socket.create_connection((address, ticket.port), _DIAL_PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    authenticate(connection, as_client(connection, Secret(ticket.secret), address))
    return connection


def _hello(seat: int, lifeline: socket.socket) -> Hello:
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    cpus = os.environ.get("SLURM_CPUS_ON_NODE", "")
    chosen = {name: os.environ[name] for name in environment.GPU_VARIABLES if name in os.environ}
    address = lifeline.getsockname()[0]
    return Hello(seat, name, address, sys.executable, int(cpus) if cpus else None, chosen)


def main() -> None:
    linux.adopt_orphans()
    ticket = framing.read(sys.stdin.buffer, ShimConfig)
    address, seat = ticket.address, ticket.seat
    if not address:
        address = os.environ["SLURM_LAUNCH_NODE_IPADDR"]
        seat += int(os.environ["SLURM_PROCID"])
    try:
        lifeline: framing.Channel[Heartbeat] = framing.Channel(_dial(address, ticket), Heartbeat)
        lifeline.send(_hello(seat, lifeline.socket))
        stream = _dial(address, ticket)
        framing.Channel(stream, Heartbeat).send(Stream(seat))
        lifeline.receive()  # the backend driver reads no more from the stream
    except (OSError, EOFError, Error) as error:
        why = getattr(error, "strerror", None) or "no answer"
        sys.exit(f"it cannot connect back to {address}, port {ticket.port}: {why}")
    stream.settimeout(None)
    shim = NodeShim(ticket, lifeline, stream)
    try:
        shim.serve()
    finally:
        shim.end_program()
    os._exit(0)
