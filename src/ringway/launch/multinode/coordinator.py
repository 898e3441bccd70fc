"""Stands where a job's agent would, and has the agents of several nodes do the work."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ringway.control import framing, messages
from ringway.control.connection import Connection
from ringway.control.loop import Loop, Timers
from ringway.errors import name_ranks
from ringway.launch import processes
from ringway.launch.agent.output import OutputReader
from ringway.launch.agent.restarts import LocalBudget
from ringway.launch.backends.client import (
    BackendClient,
    BackendError,
    ClusterNode,
    Gang,
    NodeLost,
    NodesReady,
    Notice,
)
from ringway.launch.messages import (
    JobWarning,
    NodeStatus,
    NodeWaiting,
    Notify,
    Output,
    RankExit,
    Report,
    Resume,
    Start,
    Stop,
    Suspend,
    rank_ranges,
    signal_name,
)
from ringway.launch.multinode.briefing import brief
from ringway.launch.multinode.messages import (
    HEARTBEATS,
    AgentReady,
    FromAgent,
    InputAck,
    OutputAck,
    RestartGrant,
    RestartRelease,
    RestartRequest,
)
from ringway.launch.multinode.state import JobState
from ringway.launch.multinode.stdin import StdinSender

_AGENT = "ringway.launch.multinode.agent"
_MISSED_BEATS = HEARTBEATS + 2  # so that the backend, which knows more, speaks first
_KILL_PATIENCE = 2.0  # seconds for a report after SIGKILL; closing the backend sees to the rest


@dataclass(eq=False)
class _AgentLink:
    """A node's agent."""

    node: ClusterNode
    line: Connection[FromAgent] = field(init=False)
    awake: AgentReady | None = None
    told: NodeStatus = field(default_factory=NodeStatus.initial)  # of the other nodes
    untaken: int = 0  # bytes of its output
    missed: int = 0  # beats
    gone: NodeLost | None = None  # the backend's first word on it
    signalled: bool = False  # Slurm signals an agent twice: directly, and through its node shim
    settled: bool = False  # it has reported, or is lost


class Coordinator:
    """It is driven as a `Supervisor` is."""

    def __init__(
        self,
        loop: Loop,
        relay: OutputReader,
        start: Start,
        stdin: int | None,
        warn: Callable[[JobWarning], None],
    ) -> None:
        assert start.cluster is not None
        self.done = False
        self._loop = loop
        self._relay = relay
        self._start = start
        self._silence = start.cluster.node_timeout
        self._warn = warn
        self._timers = Timers(loop)
        self._restarts = LocalBudget(start.restarts)
        self._posts: list[_AgentLink] = []
        self._ledger = JobState([], [])
        self._intake = None
        if stdin is not None:
            self._intake = StdinSender(loop, stdin, lambda piece: self._posts[0].line.send(piece))
        self._started = False
        self._suspended = False
        self._stale = False  # some agent may not know how the others stand
        self._signal: int | None = None
        self._early_signals: set[int] = set()  # to pass on once the agents have the job
        self._refusal: str | None = None

        gpus = start.gpus.per_rank if start.gpus else None
        gang = Gang(start.size, start.cluster.nodes, gpus_per_rank=gpus or 0)
        self._backend: BackendClient | None = None
        try:
            self._backend = BackendClient(
                start.cluster.backend, _AGENT, gang, node_timeout=self._silence, grace=start.grace
            )
        except BackendError as error:
            self._refuse(str(error))
        else:
            loop.on_readable(self._backend.fileno(), self._hear_backend)

    def advance(self) -> None:
        if not self._started:
            if self._posts and all(post.awake for post in self._posts) and not self._suspended:
                self._begin()
            return
        for post in self._posts:
            if post.untaken and self._relay.has_room:
                post.line.send(OutputAck(post.untaken))
                post.untaken = 0
            if self._stale and (others := self._ledger.elsewhere(post.node.id)) != post.told:
                post.line.send(others)
                post.told = others
        self._stale = False
        self.done = all(post.settled for post in self._posts)

    def finish(self) -> Report:
        self._timers.close()
        self._stop_feeding()
        for post in self._posts:
            post.line.close()
        if self._backend is not None:
            self._loop.on_readable(self._backend.fileno(), None)
            self._backend.close()
        processes.kill(processes.descendants)
        return self._ledger.report(self._signal, self._refusal)

    def stop(self, number: int) -> None:
        self._signal = self._signal or number
        self._end_all(number)
        if number == signal.SIGKILL:
            self._timers.call_later(_KILL_PATIENCE, self._abandon)

    def notify(self, number: int) -> None:
        if self._started:
            self._tell_all(Notify(number))
        else:
            self._early_signals.add(number)

    def suspend(self) -> None:
        self._hold(True, Suspend())

    def resume(self) -> None:
        self._hold(False, Resume())

    def _hold(self, suspended: bool, order: Suspend | Resume) -> None:
        self._suspended = suspended
        self._tell_all(order)
        if self._intake is not None:
            self._intake.pause(suspended)

    # Starting

    def _hear_backend(self) -> None:
        assert self._backend is not None
        try:
            events = self._backend.receive()
        except BackendError as error:
            self._loop.on_readable(self._backend.fileno(), None)
            if not self._started:
                self._refuse(str(error))
            for post in self._posts:
                self._lose(post, f"is out of reach: {error}")
            return
        for event in events:
            match event:
                case NodesReady(nodes):
                    self._welcome(nodes)
                case Notice(text):
                    self._relay.print(f"ringway: {text}")
                case NodeLost() if self._posts:
                    post = self._posts[event.id]
                    post.gone = post.gone or event
                    self._mourn(post)

    def _welcome(self, nodes: Sequence[ClusterNode]) -> None:
        self._posts = [_AgentLink(node) for node in nodes]
        for post in self._posts:
            hear, mourn = partial(self._hear, post), partial(self._mourn, post)
            post.line = Connection(
                self._loop, framing.Channel(post.node.socket, FromAgent), hear, mourn
            )

    def _begin(self) -> None:
        if self.done:
            return
        self._started = True
        nodes = [post.node for post in self._posts]
        self._ledger = JobState(
            rank_ranges([node.ranks for node in nodes]), [node.name for node in nodes]
        )
        self._stale = True
        first = self._posts[0].awake
        starts = brief(self._start, nodes, first.free_port if first else None, bool(self._intake))
        for post, start in zip(self._posts, starts, strict=True):
            post.line.send(start)
        for number in self._early_signals:
            self.notify(number)
        if self._intake is not None:
            self._intake.want()
        self._count_beats()

    def _refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason
        self._end_all(signal.SIGTERM)

    # Running

    def _hear(self, post: _AgentLink, message: FromAgent) -> None:
        node = post.node.id
        post.missed = 0
        match message:
            case AgentReady():
                post.awake = message
            case Output():
                self._relay.send(message)
                post.untaken += len(message.data)
            case JobWarning():
                self._warn(message)
            case InputAck():
                if self._intake is not None:
                    self._intake.want()
            case NodeStatus():
                self._ledger.stand(node, message)
                self._stale = True
            case RankExit():
                self._ledger.end(node, message)
            case RestartRequest(rank):
                self._restarts.request(rank, partial(self._grant, post, rank))
            case RestartRelease(incarnation):
                self._restarts.release(incarnation)
                self._ledger.refund(node, incarnation)
            case Stop(number):
                self._on_signalled(post, number)
            case Report():
                self._close(post, message)
            case _:
                if isinstance(message, messages.GroupHealed):
                    self._ledger.admit(message.newcomers)
                self._tell_all(message, but=post)

    def _grant(self, post: _AgentLink, rank: int, incarnation: int | None) -> None:
        post.line.send(RestartGrant(incarnation))
        if incarnation is not None:
            self._ledger.grant(post.node.id, (rank, incarnation))

    def _tell_all(self, message: framing.Message, but: _AgentLink | None = None) -> None:
        for post in self._posts if self._started else ():
            if post is not but:
                post.line.send(message)

    # Ending

    def _on_signalled(self, post: _AgentLink, number: int) -> None:
        """As when its node shuts down, or the engine cancels the job on every node."""
        if not self._start.survive:
            self.stop(number)
        elif self._signal is None and not post.signalled:
            post.signalled = True
            self._relay.print(f"ringway: {signal_name(number)} ends the ranks on {post.node.name}.")

    def _end_all(self, number: int) -> None:
        self._tell_all(Stop(number))
        self.done |= not self._started

    def _close(self, post: _AgentLink, report: Report) -> None:
        self._settle(post)
        self._ledger.close(post.node.id, report)
        if report.start_error is not None:
            self._refuse(f"on {post.node.name}, {report.start_error}")

    def _settle(self, post: _AgentLink) -> None:
        post.settled = self._stale = True
        post.line.close()  # which makes its agent end, should it still be there
        self._tell_all(NodeWaiting(post.node.id, ()))
        if post.node.id == 0:
            self._stop_feeding()

    def _stop_feeding(self) -> None:
        if self._intake is not None:
            self._intake.want(False)

    def _count_beats(self) -> None:
        """Not by the clock, which runs on while the engine has the whole job suspended."""
        self._timers.call_later(self._silence / HEARTBEATS, self._count_beats)
        for post in self._posts:
            post.missed += 1
            if post.missed > _MISSED_BEATS:
                self._lose(post, "has an agent that does not answer")

    def _abandon(self) -> None:
        for post in self._posts:
            self._lose(post, "does not answer")

    def _mourn(self, post: _AgentLink) -> None:
        """Once the backend has given its word, and the stream all that the agent had said."""
        if post.gone is not None and not post.line.open:
            self._lose(post, post.gone.reason, ended=post.gone.ended)

    def _lose(self, post: _AgentLink, how: str, *, ended: bool = False) -> None:
        """`how` completes "node2 ...".

        If the node seems to have `ended`, the other ranks stop waiting for its ranks. They still
        need a quorum, since an engine or a broken connection may say so of a node that is running.
        """
        if post.settled:
            return
        if not self._started:
            self._refuse(f"{post.node.name} {how} before the job had started")
            return
        self._settle(post)
        forced, survive = bool(self._signal or self._refusal), self._start.survive
        lost = self._ledger.lose(post.node.id, how, forced=forced, survive=survive)
        for ending in lost:
            if not ending.incarnation:
                self._tell_all(messages.RankEnded(ending.rank, ending.how))
            if ended:
                self._tell_all(messages.Died(ending.rank, ending.incarnation, ending.how))
        if survive and lost and not forced:
            ranks = name_ranks(sorted({ending.rank for ending in lost}))
            others = self._ledger.elsewhere(post.node.id)
            words = f"the job goes on without {ranks}"
            if not others.members:
                words = "no other rank is running"
            elif others.called_init:
                words += " if the rest are a majority"
            self._relay.print(f"ringway: {post.node.name} {how}; {words}.")
