"""Where a job's ranks and their agent tell each other what has happened."""

import os
import socket
from collections.abc import Callable

from ringway.control import framing, messages, unix
from ringway.control.connection import Connection
from ringway.control.listener import Listener
from ringway.control.loop import Loop
from ringway.launch.agent.workers import Worker, WorkerTable
from ringway.launch.messages import NodeWaiting, Notification

Request = (
    messages.FailureCause
    | messages.GaveUp
    | messages.Subscribe
    | messages.JoinState
    | messages.GetJoinState
    | messages.RendezvousAddress
    | messages.GetRendezvousAddress
    | messages.Ready
    | messages.Joined
    | messages.Dropped
    | messages.LostContact
    | messages.GroupHealed
)
RankConnection = Connection[Request]


class RankServer:
    """Enters what the ranks say in the roster. Only `Dropped` calls for a decision."""

    def __init__(
        self,
        loop: Loop,
        job: str,
        roster: WorkerTable,
        on_dropped: Callable[[Worker, str], None],
        node: int = 0,
        tell: Callable[[Notification], None] = lambda notification: None,
    ) -> None:
        """If the job spans nodes, all the other rank servers must `hear` what this one tells."""
        self._node = node
        self._tell = tell
        self._told: set[Notification] = set()
        self._loop = loop
        self._roster = roster
        self._on_dropped = on_dropped
        self._ended: list[messages.RankEnded] = []
        self._losses: list[messages.Evict | messages.Died] = []
        self._waiting: dict[int, tuple[messages.ProcessId, ...]] = {}  # by node
        self._directions: messages.RendezvousAddress | None = None
        self._kit: tuple[messages.JoinState, list[int]] | None = None
        self._visitors: list[RankConnection] = []
        self._subscribers: dict[RankConnection, Worker] = {}
        self._want_kit: set[RankConnection] = set()
        self._want_directions: set[RankConnection] = set()
        self._listener = Listener(loop, unix.listen(unix.agent_address(job, node)), self._welcome)

    def post_ending(self, notice: messages.RankEnded) -> None:
        """Tell all who are connected, and all who connect later."""
        self._spread(notice)

    def post_loss(self, notice: messages.Evict) -> None:
        """Tell all subscribers, and all who subscribe later."""
        self._spread(notice)

    def post_death(self, worker: Worker) -> None:
        """Vouch to all subscribers, also later ones, that none of that rank's engines is left."""
        self.catch_up()
        how = worker.ending().how
        self._spread(messages.Died(worker.rank, worker.number, how, True, tuple(worker.estranged)))

    def post_waiting(self) -> None:
        """If that has changed."""
        if (process_ids := self._roster.waiting) != self._waiting.get(self._node, ()):
            self._spread(NodeWaiting(self._node, process_ids))

    def hear(self, notification: Notification) -> None:
        """Act on what has happened, on this node or another."""
        workers = self._roster.workers
        match notification:
            case messages.RendezvousAddress():
                self._directions = notification
                self._answer()
            case messages.RankEnded():
                self._ended.append(notification)
                for visitor in self._visitors:
                    visitor.send(notification)
            case messages.Evict() | messages.Died():
                self._losses.append(notification)
                self._publish(notification)
            case NodeWaiting(node, process_ids):
                self._waiting[node] = process_ids
                self._publish(self._all_waiting())
            case messages.GroupHealed(rank, newcomers):
                self._roster.blame.pop(rank, None)
                for who in workers.keys() & newcomers:
                    workers[who].admitted = True
            case messages.Dropped(rank, number, reason) if worker := workers.get((rank, number)):
                self._on_dropped(worker, reason)
                self.post_waiting()

    def catch_up(self) -> None:
        """Hear the messages that are still in the sockets."""
        for visitor in list(self._visitors):
            visitor.receive_pending()
        self._listener.accept_pending()

    def close(self) -> None:
        for visitor in list(self._visitors):
            self._dismiss(visitor)
        self._listener.close()
        for descriptor in self._kit[1] if self._kit else ():
            os.close(descriptor)

    def _spread(self, notification: Notification) -> None:
        if notification not in self._told:  # every survivor reports whom it has dropped
            self._tell(notification)
        if isinstance(notification, messages.Dropped):
            self._told.add(notification)
        self.hear(notification)

    def _all_waiting(self) -> messages.Waiting:
        return messages.Waiting(
            tuple(process_id for some in self._waiting.values() for process_id in some)
        )

    def _publish(self, notice: framing.Message) -> None:
        for subscriber in self._subscribers:
            subscriber.send(notice)

    def _welcome(self, connection: socket.socket) -> None:
        self._roster.called_init = True
        # A rank tells each thing on a connection of its own, and the order matters.
        for earlier in [one for one in self._visitors if one not in self._subscribers]:
            earlier.receive_pending()
        visitor: RankConnection = Connection(
            self._loop,
            framing.Channel(connection, Request),
            lambda request: self._serve(visitor, request),
            lambda: self._dismiss(visitor),
        )
        self._visitors.append(visitor)
        for notice in self._ended:
            visitor.send(notice)
        visitor.receive_pending()

    def _dismiss(self, visitor: RankConnection) -> None:
        visitor.close()
        self._visitors.remove(visitor)
        self._subscribers.pop(visitor, None)
        self._want_kit.discard(visitor)
        self._want_directions.discard(visitor)
        for descriptor in visitor.channel.descriptors:
            os.close(descriptor)

    def _serve(self, visitor: RankConnection, request: Request) -> None:
        workers = self._roster.workers
        match request:
            case messages.FailureCause(rank, culprits, replacements):
                numbers = dict(replacements)
                self._roster.blame[rank] = culprits
                if worker := workers.get((rank, numbers.get(rank, 0))):
                    worker.blames |= {(other, numbers.get(other, 0)) for other in culprits}
            case messages.GaveUp(rank, number) if worker := workers.get((rank, number)):
                worker.gave_up = True
            case messages.Subscribe(rank, number) if worker := workers.get((rank, number)):
                worker.subscribed = True
                worker.engines.add(unix.credentials(visitor.channel.socket)[0])
                self._subscribers[visitor] = worker
                for notice in (*self._losses, self._all_waiting()):
                    visitor.send(notice)
            case messages.LostContact(rank, number) if worker := self._subscribers.get(visitor):
                worker.estranged.add((rank, number))
            case messages.JoinState() if self._kit is None:
                self._kit, visitor.channel.descriptors = (request, visitor.channel.descriptors), []
            case messages.GetJoinState():
                self._want_kit.add(visitor)
            case messages.GetRendezvousAddress():
                self._want_directions.add(visitor)
            case messages.Ready(process_id) if worker := workers.get(
                (process_id.rank, process_id.incarnation)
            ):
                worker.process_id = process_id
            case messages.Joined(process_id) if worker := workers.get(
                (process_id.rank, process_id.incarnation)
            ):
                worker.joined = True
            case messages.GroupHealed(_, ()):
                self.hear(request)
            case messages.RendezvousAddress() | messages.GroupHealed() | messages.Dropped():
                self._spread(request)
        self.post_waiting()
        self._answer()

    def _answer(self) -> None:
        while self._directions is not None and self._want_directions:
            self._want_directions.pop().send(self._directions)
        while self._kit is not None and self._want_kit:
            self._want_kit.pop().send(*self._kit)
