"""The program of the machine's sentry: it finds the GPUs, and watches their health.

Its standard input is a socket to the keeper, which sends the `Machine` as it knows it, and gets a
new one at each change. Where there is no card, the sentry says so and exits.
"""

import os
import signal
import socket
import time
import warnings
from contextlib import suppress

from msgspec.structs import replace

from ringway import settings
from ringway.health.monitor import Monitor
from ringway.health.status import State, Status
from ringway.health.survey import Survey, survey
from ringway.launch.gpus import if_named
from ringway.launch.keeper import kernel
from ringway.launch.queue.messages import Card, Machine
from ringway.wire import Channel


def with_gpus(known: Machine, found: Survey, statuses: list[Status]) -> Machine:
    """`statuses` are a later check than `found`. A card keeps its place, even once it has gone."""
    *gpus, host = statuses
    places = {status.id: place for place, status in enumerate(found.gpus)}
    cards = {
        card.uuid: replace(
            card, state=State.FAILED.value, usable=False, reasons=("has disappeared",)
        )
        for card in known.gpus
    }
    for status in map(if_named, gpus):
        cards[status.id] = Card(
            status.id,
            status.name or "",
            found.near[places[status.id]] if status.id in places else (),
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


def watch(keeper: Channel[Machine], known: Machine, chosen: settings.Settings) -> None:
    found = survey(os.environ, chosen)
    if not found.gpus and not known.gpus:
        keeper.send(with_gpus(known, found, [found.host]))
        return
    monitor = Monitor(os.environ, chosen)
    told = None
    while True:
        statuses = monitor.check()
        if any(status.usable and status.id not in _ids(found) for status in statuses[:-1]):
            found = survey(os.environ, chosen)
        known = with_gpus(known, found, statuses)
        if known != told:
            keeper.send(told := known)
        time.sleep(chosen.health_interval)


def _ids(found: Survey) -> set[str]:
    return {status.id for status in found.gpus}


def main() -> None:
    kernel.on_parent_death(signal.SIGKILL)
    keeper: Channel[Machine] = Channel(socket.socket(fileno=0), Machine)
    with suppress(EOFError, ConnectionError):
        known = keeper.receive()
        try:
            with warnings.catch_warnings(action="ignore"):  # there is nobody to read them
                chosen = settings.load({})
        except ValueError as error:
            keeper.send(replace(known, problem=str(error)))
        else:
            watch(keeper, known, chosen)
