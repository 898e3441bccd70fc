"""The GPU monitor's program: it gives a job its GPUs on this host, and watches their health.

The agent starts it, since the agent itself must stay small and never wait for a driver. Its
standard input is a socket to the agent, which kills it when the job ends.
"""

import os
import select
import signal
import socket
import time
import warnings
from contextlib import suppress
from dataclasses import replace

from ringway import linux, settings
from ringway.control.framing import Channel
from ringway.health.advice import describe
from ringway.health.monitor import Monitor
from ringway.health.ordering import Strategy
from ringway.health.status import Event, State, Status
from ringway.health.survey import survey_with
from ringway.launch import gpus
from ringway.launch.messages import (
    Allocated,
    AllocationFailed,
    GpuFailed,
    JobWarning,
    Reallocate,
    Reallocated,
    Start,
)

_RELEASE_PAUSE = 1.0  # seconds for the driver to free the memory of a process that has ended


class GpuMonitor:
    def __init__(self, agent: Channel[Start | Reallocate], start: Start) -> None:
        assert start.gpus is not None
        self._agent = agent
        self._wish = start.gpus
        self._strategy = Strategy(start.gpus.ring or Strategy.BALANCED)
        environ = {os.fsdecode(key): os.fsdecode(text) for key, text in start.environment.items()}
        with warnings.catch_warnings(action="ignore"):  # the owner has shown them
            self._settings = settings.load({}, environ)
        self._monitor = Monitor(environ, self._settings)
        found = survey_with(self._monitor, environ)
        self._found = found._replace(gpus=self._less_shunned(found.gpus))
        self._share = start.rank_range

    def serve(self) -> None:
        seating = gpus.assign_as_requested(
            self._found, self._share.count, self._wish.per_rank, self._strategy
        )
        self._seats = seating.allocations or []
        self._agent.send(Allocated(seating.allocations, seating.warnings))
        self._monitor.subscribe(self._report)
        interval = self._settings.health_interval
        due = time.monotonic() + interval
        while True:
            if select.select([self._agent], [], [], max(0, due - time.monotonic()))[0]:
                for request in self._agent.receive_ready():
                    assert isinstance(request, Reallocate)
                    self._agent.send(self._reseat(request))
            else:
                due = time.monotonic() + interval
                self._monitor.check()

    def _is_ours(self, card: Status) -> bool:
        return any(card.id in seat.gpus for seat in self._seats)

    def _report(self, event: Event) -> None:
        status = event.status
        if status.kind == "host":
            if status.sick and event.kind != "recovery":
                self._agent.send(JobWarning(describe(status)))
        elif self._is_ours(status):
            if event.kind == "failure":
                self._agent.send(GpuFailed(status.id, event.reason))
            elif event.kind == "warning":
                self._agent.send(JobWarning(str(event)))

    def _reseat(self, request: Reallocate) -> Reallocated:
        rank, local = request.rank, request.rank - self._share.first
        own = self._seats[local]
        *cards, _ = self._monitor.check()
        if any(card.only_full and card.id in own.gpus for card in cards):
            time.sleep(_RELEASE_PAUSE)
            *cards, _ = self._monitor.check()
        others = [seat for seat in self._seats if seat is not own]
        taken = {*request.in_use, *(card for seat in others for card in seat.gpus)}
        try:
            seat = gpus.reassign(own, self._less_shunned(cards), taken, self._strategy)
        except gpus.TooFewGpus as error:
            return Reallocated(rank, None, str(error))
        self._seats[local] = seat
        return Reallocated(rank, seat)

    def _less_shunned(self, cards: list[Status]) -> list[Status]:
        """A new monitor does not know of every earlier failure: an Xid is reported once."""
        return [
            replace(card, state=State.FAILED, reasons=(f"{reason}, before the restart",))
            if card.usable and (reason := self._wish.excluded.get(card.id))
            else card
            for card in cards
        ]


def main() -> None:
    linux.on_parent_death(signal.SIGKILL)
    agent: Channel[Start | Reallocate] = Channel(socket.socket(fileno=0), Start | Reallocate)
    with suppress(EOFError, ConnectionError):
        start = agent.receive()
        assert isinstance(start, Start)
        try:
            GpuMonitor(agent, start).serve()
        except gpus.TooFewGpus as error:
            agent.send(AllocationFailed(str(error)))
            agent.receive()  # until the agent ends us
