"""A client's wait for the ends of jobs, which outlasts any number of servers."""

import math
import time
import warnings
from collections.abc import Sequence

from ringway.control import framing
from ringway.scheduler.client import connection
from ringway.scheduler.protocol import Answer, Ref, Stalled, Wait
from ringway.scheduler.records import QueueError
from ringway.scheduler.state_dir import StateDir, explained

# In seconds:
_LOOK = 0.1  # between looks for the next server
_RESTART = 2.0  # for which a stopped server may be missing without a word
_SHORT_LIFE = 2.0  # of a server
_LONGEST_SLEEP = 1e6

_MOST_SHORT_LIVES = 200  # in a row


class Waiter:
    """It replaces a server that has died. After one that was stopped, it waits for the next.

    While no job can start, it says why in a `RuntimeWarning`, once for each reason.
    """

    def __init__(self, home: StateDir, refs: Sequence[Ref]) -> None:
        self._home = home
        self._request = Wait(list(refs))
        self._channel: framing.Channel[Answer | Stalled] | None = None
        self._served = False
        self._since = time.monotonic()  # the last server was lost
        self._short_lives = 0
        self._told: set[str] = set()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether the jobs have ended by then."""
        deadline = time.monotonic() + seconds
        while True:
            news = self._hear(min(max(deadline - time.monotonic(), 0.001), _LONGEST_SLEEP))
            if isinstance(news, Answer):
                connection.accepted(news)
                return True
            if news is not None and news.reason not in self._told:
                self._told.add(news.reason)
                text = f"the wait goes on, but no job can start: {news.reason}"
                warnings.warn(text, RuntimeWarning, stacklevel=4)
            if time.monotonic() >= deadline:
                return False

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _hear(self, patience: float) -> Answer | Stalled | None:
        with explained(connection.UNREACHABLE):
            try:
                if self._channel is None:
                    sock = self._home.connect()
                    if sock is None and self._served and not self._home.socket.exists():
                        return self._await_next_server(patience)
                    sock = sock or connection.connect_anew(self._home)
                    self._channel = framing.Channel(sock, Answer | Stalled)
                    self._served = True
                    self._channel.send(self._request)
                self._channel.socket.settimeout(patience)
                return self._channel.receive()
            except TimeoutError:
                pass
            except connection.HANG_UPS:
                self._lose_server()
        return None

    def _await_next_server(self, patience: float) -> Stalled | None:
        time.sleep(min(patience, _LOOK))
        if time.monotonic() - self._since < _RESTART:
            return None
        return Stalled("the server was stopped; `ringway server start` starts another")

    def _lose_server(self) -> None:
        self.close()
        before, self._since = self._since, time.monotonic()
        self._short_lives = self._short_lives + 1 if self._since - before < _SHORT_LIFE else 0
        if self._short_lives > _MOST_SHORT_LIVES:
            raise QueueError(f"the server dies again and again; see {self._home.log}")
