"""The program of the machine's GPU monitor: it finds the GPUs, and watches their health.

Its standard input is a socket to the agent, which sends the `NodeResources` as it knows it, and gets a
new one at each change. Where there is no card, the GPU monitor says so and exits.
"""

import os
import signal
import socket
import time
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ringway import linux, settings
from ringway.control.framing import Channel
from ringway.health.monitor import Monitor
from ringway.health.status import State, Status
from ringway.launch.queue_agent.messages import Gpu, NodeResources

if TYPE_CHECKING:
    from ringway.health.survey import Survey


def with_gpus(
    known: NodeResources, found: "Survey", gpus: list[Status], host: Status
) -> NodeResources:
    """Only the wiring is taken from `found`. A card keeps its place, even once it has gone."""
    from ringway.launch.gpus import require_uuid

    places = {status.id: place for place, status in enumerate(found.gpus)}
    cards = {
        card.uuid: replace(
            card, state=State.FAILED.value, usable=False, reasons=("has disappeared",)
        )
        for card in known.gpus
    }
    for status in map(require_uuid, gpus):
        cards[status.id] = Gpu(
            status.id,
            status.name or "",
            found.cpus[places[status.id]] if status.id in places else (),
            status.state.value,
            status.usable,
            status.reasons,
        )
    bandwidths = [
        [
            float(found.bandwidths[places[one], places[other]])
            if one in places and other in places
            else 0.0
            for other in cards
        ]
        for one in cards
    ]
    problem = host.readings.driver_problem or ""
    return replace(known, gpus=list(cards.values()), bandwidths=bandwidths, problem=problem)


def watch(agent: Channel[NodeResources], known: NodeResources, chosen: settings.Settings) -> None:
    monitor = Monitor(os.environ, chosen)
    *gpus, host = monitor.check()
    if not gpus and not known.gpus:
        monitor.stop()
        agent.send(replace(known, problem=host.readings.driver_problem or ""))
        return

    from ringway.health.survey import survey  # with NumPy, which only GPUs need

    found, told = survey(os.environ, chosen), None
    while True:
        if {card.id for card in gpus if card.usable} - {card.id for card in found.gpus}:
            found = survey(os.environ, chosen)
        known = with_gpus(known, found, gpus, host)
        if known != told:
            agent.send(told := known)
        time.sleep(chosen.health_interval)
        *gpus, host = monitor.check()


def main() -> None:
    linux.on_parent_death(signal.SIGKILL)
    agent: Channel[NodeResources] = Channel(socket.socket(fileno=0), NodeResources)
    with suppress(EOFError, ConnectionError):
        known = agent.receive()
        try:
            with warnings.catch_warnings(action="ignore"):  # there is nobody to read them
                chosen = settings.load({})
        except ValueError as error:
            agent.send(replace(known, problem=str(error)))
        else:
            watch(agent, known, chosen)
