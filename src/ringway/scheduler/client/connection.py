"""A client's way to the server: it starts one if need be, and asks again if that one dies."""

import os
import select
import socket
from contextlib import ExitStack, suppress

from ringway import linux
from ringway.control import framing
from ringway.scheduler.protocol import Answer, Cancel, Done, Failed, Prune, Request, Serve, Stop
from ringway.scheduler.records import QueueError, RefusedError
from ringway.scheduler.state_dir import StateDir, explained

HANG_UPS = (EOFError, BrokenPipeError, ConnectionResetError)
UNREACHABLE = "cannot reach the queue's server"

_PATIENCE = 120.0  # seconds for a server to start, or to answer
_TRIES = 20


def ask(home: StateDir, request: Request, engine: str | None = None, *, delay: float = 0) -> Done:
    """`engine` is for a server that must be started. The request may take `delay` seconds."""
    done = _ask(home, request, start=True, engine=engine, delay=delay)
    assert done is not None
    return done


def ask_if_running(home: StateDir, request: Request, *, delay: float = 0) -> Done | None:
    return _ask(home, request, start=False, delay=delay)


def _ask(
    home: StateDir, request: Request, start: bool, engine: str | None = None, delay: float = 0
) -> Done | None:
    try:
        frame = framing.encode(request)
    except ValueError as error:
        raise RefusedError(f"the request is too large: {error}") from None
    # Jobs can be cancelled and forgotten even once their cluster has gone.
    needs_nodes = not isinstance(request, Cancel | Prune | Stop)
    patience = _PATIENCE + delay
    with explained(UNREACHABLE):
        for _ in range(_TRIES):
            with ExitStack() as stack, suppress(*HANG_UPS):
                sock = home.connect() or (
                    _start(home, stack, engine, needs_nodes) if start else None
                )
                if sock is None:
                    return None
                stack.enter_context(sock).settimeout(patience)
                try:
                    sock.sendall(frame, socket.MSG_NOSIGNAL)
                    return accepted(framing.Channel[Answer](sock, Answer).receive())
                except TimeoutError:
                    raise QueueError(f"the server gave no answer in {patience:g} s") from None
    raise QueueError(f"the server died {_TRIES} times before it could answer; see {home.log}")


def connect_anew(home: StateDir) -> socket.socket:
    """To a server that is started for it. Raises OSError, or one of HANG_UPS."""
    with ExitStack() as starting:
        return _start(home, starting)


def await_exit(pid: int) -> None:
    """A server lets go of everything before it answers `Stop`, so this is for those who look."""
    with suppress(OSError):
        descriptor = linux.pidfd_open(pid)
        watch = select.poll()
        watch.register(descriptor)
        watch.poll(2000)
        os.close(descriptor)


def accepted(answer: Answer) -> Done:
    if isinstance(answer, Failed):
        raise (RefusedError if answer.refused else QueueError)(answer.reason)
    return answer


def _start(
    home: StateDir, stack: ExitStack, engine: str | None = None, needs_nodes: bool = True
) -> socket.socket:
    """A connection to a new server, which starts no job until `stack` ends. EOFError if it dies."""
    from ringway.control.process import boot

    home.prepare()
    with home.turn_to_start():
        if (sock := home.connect()) is not None:
            return sock
        process, line = boot("ringway.scheduler.server.daemon")
        channel = stack.enter_context(framing.Channel[Answer](line, Answer))
        try:
            line.settimeout(_PATIENCE)
            channel.send(Serve(os.fsencode(home.folder), engine, needs_nodes))
            accepted(channel.receive())
        except TimeoutError:
            raise QueueError(
                f"the server did not start in {_PATIENCE:g} s; see {home.log}"
            ) from None
        finally:
            process.kill()  # it only forks the server, and by now has exited
            process.wait()
    if (sock := home.connect()) is None:
        raise EOFError
    return sock
