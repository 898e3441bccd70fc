"""Where a job's ranks and their keeper tell each other what has happened."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

from ringway.control import framing, messages, unix
from ringway.control.connection import Line
from ringway.control.loop import Loop
from ringway.launch.agent.workers import Life, Roster
from ringway.launch.shares import Bulletin, NodeWaiting

Request = (
    messages.Blame
    | messages.GaveUp
    | messages.Subscribe
    | messages.Kit
    | messages.WantKit
    | messages.Directions
    | messages.WantDirections
    | messages.Ready
    | messages.Joined
    | messages.Dropped
    | messages.LostTouch
    | messages.Regrouped
)
Visitor = Line[Request]


class Noticeboard:
    """Enters what the ranks say in the roster. Only `Dropped` calls for a decision."""

    def __init__(
        self,
        loop: Loop,
        job: str,
        roster: Roster,
        on_dropped: Callable[[Life, str], None],
        node: int = 0,
        tell: Callable[[Bulletin], None] = lambda bulletin: None,
    ) -> None:
        """If the job spans nodes, all the other noticeboards must `hear` what this one tells."""
        self._node = node
        self._tell = tell
        self._told: set[Bulletin] = set()
        self._loop = loop
        self._roster = roster
        self._on_dropped = on_dropped
        self._ended: list[messages.RankEnded] = []
        self._losses: list[messages.Unfit | messages.Died] = []
        self._waiting: dict[int, tuple[messages.Badge, ...]] = {}  # by node
        self._directions: messages.Directions | None = None
        self._kit: tuple[messages.Kit, list[int]] | None = None
        self._visitors: list[Visitor] = []
        self._subscribers: dict[Visitor, Life] = {}
        self._want_kit: set[Visitor] = set()
        self._want_directions: set[Visitor] = set()
        self._listener = unix.listen(unix.keeper_address(job, node))
        self._listener.setblocking(False)
        loop.on_readable(self._listener.fileno(), self._admit)

    def post_ending(self, notice: messages.RankEnded) -> None:
        """Tell all who are connected, and all who connect later."""
        self._spread(notice)

    def post_loss(self, notice: messages.Unfit) -> None:
        """Tell all subscribers, and all who subscribe later."""
        self._spread(notice)

    def post_death(self, life: Life) -> None:
        """Vouch to all subscribers, also later ones, that none of that rank's engines is left."""
        self.catch_up()
        how = life.ending().how
        self._spread(messages.Died(life.rank, life.number, how, True, tuple(life.estranged)))

    def post_waiting(self) -> None:
        """If that has changed."""
        if (badges := self._roster.waiting) != self._waiting.get(self._node, ()):
            self._spread(NodeWaiting(self._node, badges))

    def hear(self, bulletin: Bulletin) -> None:
        """Act on what has happened, on this node or another."""
        lives = self._roster.lives
        match bulletin:
            case messages.Directions():
                self._directions = bulletin
                self._answer()
            case messages.RankEnded():
                self._ended.append(bulletin)
                for visitor in self._visitors:
                    visitor.send(bulletin)
            case messages.Unfit() | messages.Died():
                self._losses.append(bulletin)
                self._publish(bulletin)
            case NodeWaiting(node, badges):
                self._waiting[node] = badges
                self._publish(self._all_waiting())
            case messages.Regrouped(rank, newcomers):
                self._roster.blame.pop(rank, None)
                for who in lives.keys() & newcomers:
                    lives[who].admitted = True
            case messages.Dropped(rank, number, reason) if life := lives.get((rank, number)):
                self._on_dropped(life, reason)
                self.post_waiting()

    def catch_up(self) -> None:
        """Hear the messages that are still in the sockets."""
        for visitor in list(self._visitors):
            visitor.catch_up()
        self._admit()

    def close(self) -> None:
        for visitor in list(self._visitors):
            self._dismiss(visitor)
        self._loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for descriptor in self._kit[1] if self._kit else ():
            os.close(descriptor)

    def _spread(self, bulletin: Bulletin) -> None:
        if bulletin not in self._told:  # every survivor reports whom it has dropped
            self._tell(bulletin)
        if isinstance(bulletin, messages.Dropped):
            self._told.add(bulletin)
        self.hear(bulletin)

    def _all_waiting(self) -> messages.Waiting:
        return messages.Waiting(tuple(badge for some in self._waiting.values() for badge in some))

    def _publish(self, notice: framing.Message) -> None:
        for subscriber in self._subscribers:
            subscriber.send(notice)

    def _admit(self) -> None:
        # Until nobody is waiting, or descriptors run out; then the rest wait for the next turn.
        with suppress(OSError):
            while True:
                if (connection := unix.accept(self._listener)) is not None:
                    self._welcome(connection)

    def _welcome(self, connection: socket.socket) -> None:
        self._roster.called_init = True
        # A rank tells each thing on a connection of its own, and the order matters.
        for earlier in [one for one in self._visitors if one not in self._subscribers]:
            earlier.catch_up()
        visitor: Visitor = Line(
            self._loop,
            framing.Channel(connection, Request),
            lambda request: self._serve(visitor, request),
            lambda: self._dismiss(visitor),
        )
        self._visitors.append(visitor)
        for notice in self._ended:
            visitor.send(notice)
        visitor.catch_up()

    def _dismiss(self, visitor: Visitor) -> None:
        visitor.close()
        self._visitors.remove(visitor)
        self._subscribers.pop(visitor, None)
        self._want_kit.discard(visitor)
        self._want_directions.discard(visitor)
        for descriptor in visitor.channel.descriptors:
            os.close(descriptor)

    def _serve(self, visitor: Visitor, request: Request) -> None:
        lives = self._roster.lives
        match request:
            case messages.Blame(rank, culprits, replacements):
                numbers = dict(replacements)
                self._roster.blame[rank] = culprits
                if life := lives.get((rank, numbers.get(rank, 0))):
                    life.blames |= {(other, numbers.get(other, 0)) for other in culprits}
            case messages.GaveUp(rank, number) if life := lives.get((rank, number)):
                life.gave_up = True
            case messages.Subscribe(rank, number) if life := lives.get((rank, number)):
                life.subscribed = True
                life.engines.add(unix.credentials(visitor.channel.socket)[0])
                self._subscribers[visitor] = life
                for notice in (*self._losses, self._all_waiting()):
                    visitor.send(notice)
            case messages.LostTouch(rank, number) if life := self._subscribers.get(visitor):
                life.estranged.add((rank, number))
            case messages.Kit() if self._kit is None:
                self._kit, visitor.channel.descriptors = (request, visitor.channel.descriptors), []
            case messages.WantKit():
                self._want_kit.add(visitor)
            case messages.WantDirections():
                self._want_directions.add(visitor)
            case messages.Ready(badge) if life := lives.get((badge.rank, badge.life)):
                life.badge = badge
            case messages.Joined(badge) if life := lives.get((badge.rank, badge.life)):
                life.joined = True
            case messages.Regrouped(_, ()):
                self.hear(request)
            case messages.Directions() | messages.Regrouped() | messages.Dropped():
                self._spread(request)
        self.post_waiting()
        self._answer()

    def _answer(self) -> None:
        while self._directions is not None and self._want_directions:
            self._want_directions.pop().send(self._directions)
        while self._kit is not None and self._want_kit:
            self._want_kit.pop().send(*self._kit)
