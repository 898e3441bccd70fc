"""The server's end of a queue's keeper."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from ringway.control import framing, unix
from ringway.control.process import boot
from ringway.errors import Error
from ringway.launch.queue_agent.address import SOCKET, short_address
from ringway.launch.queue_agent.messages import LINGER, News, Settle, Unsettled


class KeeperError(Error):
    """No keeper can run in that folder."""


class Link:
    """A socket to a keeper, which never blocks. Call `receive` when it is readable."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(False)
        self._channel: framing.Channel[News | Unsettled] = framing.Channel(sock, News | Unsettled)

    def receive(self) -> list[News]:
        """What has arrived, perhaps nothing. EOFError if the keeper has gone; or KeeperError."""
        try:
            messages = self._channel.receive_ready()
        except BlockingIOError:
            return []
        except framing.ProtocolError as error:
            raise KeeperError(f"the keeper may be of another version: {error}") from None
        except OSError:  # TCP has given up
            raise EOFError from None
        news = []
        for message in messages:
            if isinstance(message, Unsettled):
                raise KeeperError(message.reason)
            news.append(message)
        return news

    def close(self) -> None:
        self._channel.close()


class KeeperLink(Link):
    """Attaches to the keeper of `folder`, and starts one if none runs.

    After EOFError, close the link and make a new one: its keeper reports what the old one has left.
    That may also happen before `Attached`, if a keeper was just coming or going.
    """

    def __init__(self, folder: Path, *, linger: float = LINGER) -> None:
        """`folder` is for the keeper alone, and is created if need be. Raises KeeperError."""
        self._booting: subprocess.Popen[bytes] | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (sock := _connect(folder)) is None:
                self._booting, sock = boot("ringway.launch.queue_agent.local")
                sock.sendall(framing.encode(Settle(os.fsencode(folder.absolute()), linger)))
        except OSError as error:
            raise KeeperError(Unsettled.by(error, os.fsencode(folder)).reason) from error
        super().__init__(sock)

    def receive(self) -> list[News]:
        news = super().receive()
        if news:
            self._reap()
        return news

    def close(self) -> None:
        """The keeper and its jobs go on."""
        super().close()
        self._reap()

    def _reap(self) -> None:
        """The process that we started only forks the keeper, and exits."""
        if self._booting is not None:
            self._booting.wait()
            self._booting = None


def _connect(folder: Path) -> socket.socket | None:
    with short_address(folder / SOCKET) as address, suppress(FileNotFoundError):
        return unix.connect(address)
    return None
