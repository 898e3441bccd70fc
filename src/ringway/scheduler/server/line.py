"""The server's connection to an agent."""

from collections.abc import Callable

from ringway.control.connection import SendBuffer
from ringway.control.loop import Loop
from ringway.launch.queue_agent.client import AgentError, QueueAgentClient
from ringway.launch.queue_agent.messages import Command, Event, InitRemote


class Line:
    """Orders wait in it until what they rest on is committed."""

    def __init__(self, loop: Loop) -> None:
        self.problem = ""  # why there is no agent
        self._loop = loop
        self._on_lost: Callable[[], None] = lambda: None
        self._ends: tuple[QueueAgentClient, SendBuffer] | None = None
        self._held: list[Command] = []

    @property
    def is_open(self) -> bool:
        return self._ends is not None

    def open(
        self,
        connect: Callable[[], QueueAgentClient],
        on_news: Callable[[Event], None],
        on_lost: Callable[[], None],
    ) -> None:
        if self._ends is None:
            try:
                link = connect()
            except AgentError as error:
                self.problem = str(error)
            else:
                self.problem, self._on_lost = "", on_lost
                self._ends = link, SendBuffer(self._loop, link.socket)
                self._loop.on_readable(link.socket.fileno(), lambda: self._hear(link, on_news))

    def close(self) -> None:
        if self._ends is not None:
            (link, outbox), self._ends = self._ends, None
            self._loop.on_readable(link.socket.fileno(), None)
            outbox.close()
            link.close()
            self._held.clear()
            self._on_lost()

    def hold(self, order: Command) -> None:
        """If the agent goes first the order is dropped, and the next `Attached` shows that."""
        if self.is_open:
            self._held.append(order)

    def release(self) -> None:
        if self._held:
            held, self._held = self._held, []
            self.send(*held)

    def send(self, *orders: Command | InitRemote) -> None:
        if self._ends is not None:
            _, outbox = self._ends
            for order in orders:
                outbox.send(order)
            outbox.flush()

    def _hear(self, link: QueueAgentClient, on_news: Callable[[Event], None]) -> None:
        try:
            news = link.receive()
        except (EOFError, AgentError) as error:
            self.problem = str(error)
            self.close()
        else:
            for item in news:
                on_news(item)
