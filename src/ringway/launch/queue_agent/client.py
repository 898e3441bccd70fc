"""The server's end of a queue's agent."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from ringway.control import framing, unix
from ringway.control.process import boot
from ringway.errors import Error
from ringway.launch.queue_agent.daemon import SOCKET, short_address
from ringway.launch.queue_agent.messages import LINGER, Event, InitFailed, InitLocal


class AgentError(Error):
    """No agent can run in that folder."""


class QueueAgentClient:
    """A socket to an agent, which never blocks. Call `receive` when it is readable."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(False)
        self._channel: framing.Channel[Event | InitFailed] = framing.Channel(
            sock, Event | InitFailed
        )

    def receive(self) -> list[Event]:
        """What has arrived, perhaps nothing. EOFError if the agent has gone; or AgentError."""
        try:
            messages = self._channel.receive_ready()
        except BlockingIOError:
            return []
        except framing.ProtocolError as error:
            raise AgentError(f"the agent may be of another version: {error}") from None
        except OSError:  # TCP has given up
            raise EOFError from None
        news = []
        for message in messages:
            if isinstance(message, InitFailed):
                raise AgentError(message.reason)
            news.append(message)
        return news

    def close(self) -> None:
        self._channel.close()


class LocalAgentClient(QueueAgentClient):
    """Attaches to the agent of `folder`, and starts one if none runs.

    After EOFError, close the link and make a new one: its agent reports what the old one has left.
    That may also happen before `Attached`, if an agent was just coming or going.
    """

    def __init__(self, folder: Path, *, linger: float = LINGER) -> None:
        """`folder` is for the agent alone, and is created if need be. Raises AgentError."""
        self._booting: subprocess.Popen[bytes] | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (sock := _connect(folder)) is None:
                self._booting, sock = boot("ringway.launch.queue_agent.local")
                sock.sendall(framing.encode(InitLocal(os.fsencode(folder.absolute()), linger)))
        except OSError as error:
            raise AgentError(InitFailed.by(error, os.fsencode(folder)).reason) from error
        super().__init__(sock)

    def receive(self) -> list[Event]:
        news = super().receive()
        if news:
            self._reap()
        return news

    def close(self) -> None:
        """The agent and its jobs go on."""
        super().close()
        self._reap()

    def _reap(self) -> None:
        """The process that we started only forks the agent, and exits."""
        if self._booting is not None:
            self._booting.wait()
            self._booting = None


def _connect(folder: Path) -> socket.socket | None:
    with short_address(folder / SOCKET) as address, suppress(FileNotFoundError):
        return unix.connect(address)
    return None
