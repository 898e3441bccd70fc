"""A rank's line to the agent that started it. With no agent, nothing here does anything."""

import contextlib
import os
from collections.abc import Iterable

from ringway import errors
from ringway.comm.exit_hooks import ExitHook
from ringway.control import framing, messages, unix
from ringway.settings import GPUS_VARIABLE, INCARNATION_VARIABLE, NODE_VARIABLE, SPARES_VARIABLE

Notice = messages.RankEnded | messages.Waiting | messages.Evict | messages.Died | messages.JoinState


def agent_address(job: str) -> bytes:
    return unix.agent_address(job, int(os.environ.get(NODE_VARIABLE, 0)))


class AgentClient:
    def __init__(self, job: str, rank: int, *, replaceable: bool) -> None:
        """`job` is empty if no agent started this process as that rank.

        A process may be in several jobs, and replacements join only the `replaceable` one.
        """
        self._address = agent_address(job) if job else None
        self._rank = rank
        survives = bool(job) and SPARES_VARIABLE in os.environ
        self.spares = int(os.environ[SPARES_VARIABLE]) if survives and replaceable else 0
        self.incarnation = int(os.environ.get(INCARNATION_VARIABLE, 0)) if survives else 0
        self._has_news = survives or GPUS_VARIABLE in os.environ
        self._channel: framing.Channel[Notice] | None = None
        self._dropped: set[messages.ProcessId] = set()
        self._farewell: ExitHook | None = None

    @property
    def listening(self) -> bool:
        return self._channel is not None

    def listen(self) -> None:
        """Stay connected, if the agent may have something to say."""
        if self._has_news and self._address and (connection := unix.connect(self._address)):
            self._channel = framing.Channel(connection, Notice)
            with contextlib.suppress(ConnectionError):  # reading will show it
                self._channel.send(messages.Subscribe(self._rank, self.incarnation))

    def fileno(self) -> int:
        assert self._channel is not None
        return self._channel.fileno()

    def notices(self) -> list[Notice]:
        """Call it when the line is readable."""
        assert self._channel is not None
        try:
            return self._channel.receive_ready()
        except (EOFError, OSError):
            self.close()
            return []

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None

    def store_join_state(self, terms: bytes, memory: int) -> None:
        self.send(messages.JoinState(terms), [memory] if memory >= 0 else [])

    def fetch_join_state(self) -> tuple[bytes, int]:
        """What a replacement needs to join: the job's terms, and its memory or -1."""
        connection = unix.connect(self._address) if self._address else None
        with contextlib.suppress(EOFError, ConnectionError):
            if connection is not None:
                with framing.Channel[Notice](connection, Notice) as channel:
                    channel.send(messages.GetJoinState())
                    while not isinstance(kit := channel.receive(), messages.JoinState):
                        pass
                    return kit.terms, channel.descriptors[0] if channel.descriptors else -1
        raise errors.Error(f"the replacement of rank {self._rank} has found no job to join")

    def blame(self, process_ids: Iterable[messages.ProcessId]) -> None:
        """Say that, should this rank now fail, it is not the first cause."""
        if incarnations := {
            process_id.rank: process_id.incarnation
            for process_id in process_ids
            if process_id.rank != self._rank
        }:
            self.send(
                messages.FailureCause(
                    self._rank,
                    tuple(incarnations),
                    (*incarnations.items(), (self._rank, self.incarnation)),
                )
            )
            if self._address and self._farewell is None:
                self._farewell = ExitHook(self._report_exit)

    def _report_exit(self, error: BaseException | None) -> None:
        if error is not None:
            self.send(messages.GaveUp(self._rank, self.incarnation))

    def report_dropped(self, process_id: messages.ProcessId, reason: str) -> None:
        if self.listening and process_id not in self._dropped:
            self._dropped.add(process_id)
            self.send(messages.Dropped(process_id.rank, process_id.incarnation, reason))

    def report_lost_touch(self, process_id: messages.ProcessId) -> None:
        """On the subscription, which the agent reads to its end before it vouches for a death."""
        if self._channel is not None:
            with contextlib.suppress(ConnectionError):  # then there is no agent to vouch
                self._channel.send(messages.LostTouch(process_id.rank, process_id.incarnation))

    def report_healed(self, newcomers: Iterable[messages.ProcessId]) -> None:
        if self.listening:
            self.send(
                messages.GroupHealed(
                    self._rank, tuple((new.rank, new.incarnation) for new in newcomers)
                )
            )

    def send(self, message: framing.Message, descriptors: Iterable[int] = ()) -> None:
        """On a connection of its own, so that any thread may."""
        with contextlib.suppress(OSError):
            if self._address and (connection := unix.connect(self._address)):
                with framing.Channel[None](connection, None) as channel:
                    channel.send(message, list(descriptors))
