"""Where ranks learn which of them have ended, and say whom they blame for a failure."""

from contextlib import suppress

from ringway import wire
from ringway.launch.keeper.loop import Loop, Outbox


class Noticeboard:
    def __init__(self, loop: Loop, job: str) -> None:
        self._loop = loop
        self._notices: list[wire.RankEnded] = []
        self._blame: dict[int, tuple[int, ...]] = {}
        self._visitors: dict[wire.Channel[wire.Blame], Outbox] = {}
        self._listener = wire.listen(wire.local_address(job, "keeper"))
        self._listener.setblocking(False)
        loop.on_readable(self._listener.fileno(), self._admit)

    def post(self, notice: wire.RankEnded) -> None:
        """Tell all who are connected, and all who connect later."""
        self._notices.append(notice)
        for outbox in self._visitors.values():
            outbox.send(notice)

    def blame(self) -> dict[int, tuple[int, ...]]:
        """Whom each rank last blamed, counting messages that are still in the sockets."""
        for visitor in list(self._visitors):
            self._hear(visitor)
        self._admit()
        return self._blame

    def _admit(self) -> None:
        # Until nobody is waiting, or descriptors run out; then the rest wait for the next turn.
        with suppress(OSError):
            while True:
                if (connection := wire.accept(self._listener)) is not None:
                    connection.setblocking(False)
                    self._welcome(wire.Channel(connection, wire.Blame))

    def _welcome(self, visitor: wire.Channel[wire.Blame]) -> None:
        outbox = self._visitors[visitor] = Outbox(self._loop, visitor.socket)
        for notice in self._notices:
            outbox.send(notice)
        self._loop.on_readable(visitor.fileno(), lambda: self._hear(visitor))
        self._hear(visitor)

    def _hear(self, visitor: wire.Channel[wire.Blame]) -> None:
        try:
            while True:
                for blame in visitor.receive_ready():
                    self._blame[blame.rank] = blame.culprits
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            self._loop.on_readable(visitor.fileno(), None)
            self._visitors.pop(visitor).close()
