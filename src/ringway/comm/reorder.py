"""`Group.reorder`: each host is read once, rank 0 decides, and the group is split accordingly."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringway import errors
from ringway.comm.collectives import Purpose
from ringway.comm.state import GroupState
from ringway.health.ordering import Strategy, by_merit, ring_order
from ringway.health.status import State, Status
from ringway.health.survey import Survey, survey
from ringway.settings import Settings

_STRATEGIES = list(Strategy)
_INVALID = -1


class Member(NamedTuple):
    host: int
    sees: Survey
    gpus: tuple[int, ...]  # its CUDA indices

    @property
    def places(self) -> list[int]:
        """Of its cards in the survey."""
        return [place for place, card in enumerate(self.sees.gpus) if card.index in self.gpus]


def choose_order(group: GroupState, wish: str) -> list[int]:
    """Return the ranks in their new order. This is a collective call."""
    calls = group.collectives.with_purpose(Purpose.REORDER)
    number = _STRATEGIES.index(Strategy(wish)) if _is_strategy(wish) else _INVALID
    view = zlib.crc32(ascii(os.environ.get("CUDA_VISIBLE_DEVICES")).encode())
    own = np.array([number, view], np.int64)
    numbers, views = calls.allgather(own, None, None).run().T.tolist()
    # Only now, so that all ranks raise, and the group stays in step.
    strategy = Strategy(wish)
    if len(set(numbers)) > 1:
        raise _mismatch(numbers, group.name)

    with calls.revoke_on_error():
        # Ranks that see the same cards share one reading, or its noise would shuffle them.
        hosts = [group.job.host_of[peer] for peer in group.peers]
        first: dict[tuple[int, int], int] = {}
        readers = [
            first.setdefault(key, rank) for rank, key in enumerate(zip(hosts, views, strict=True))
        ]
        sees = _look(group.job.settings) if group.rank in readers else None
        reports = group.objects.gather((sees, group.job.gpus), 0)
        order = None
        if reports is not None:
            members = [
                Member(host, reports[reader][0], gpus)
                for host, reader, (_, gpus) in zip(hosts, readers, reports, strict=True)
            ]
            order = decide(members, strategy)
        return list(group.objects.broadcast(order, 0))


def _look(settings: Settings) -> Survey:
    environ = dict(os.environ)
    sees = survey(environ, settings)
    names = environ.pop("CUDA_VISIBLE_DEVICES", "").split(",")
    if len(sees.gpus) >= len(names) or not all(name.startswith("GPU-") for name in names):
        return sees
    # A card has vanished, which ends the list for new processes, but not for the running ranks.
    sees = survey(environ, settings)
    cards = [
        replace(card, index=next((i for i, n in enumerate(names) if card.id.startswith(n)), None))
        for card in sees.gpus
    ]
    return sees._replace(gpus=cards)


def decide(members: Sequence[Member], strategy: Strategy) -> list[int]:
    """The ranks in their new order."""
    devices = [_device_of(member, strategy) for member in members]
    if strategy is Strategy.AVAILABILITY:
        return list(ring_order(devices, strategy).order)

    # A ring that enters each host once has the fewest hops over the network.
    hosts: dict[int, list[int]] = {}
    for rank in by_merit(devices, strategy):
        hosts.setdefault(members[rank].host, []).append(rank)
    order = []
    for ranks in hosts.values():
        links = _links([members[rank] for rank in ranks])
        ring = list(ring_order([devices[rank] for rank in ranks], strategy, bandwidths=links).order)
        if strategy.follows_links and len(hosts) > 1 and links is not None:
            # The network takes the slowest hop's place.
            cut = int(links[np.roll(ring, 1), ring].argmin())
            ring = ring[cut:] + ring[:cut]
        order += [ranks[place] for place in ring]
    return order


def _device_of(member: Member, strategy: Strategy) -> Status:
    """The worst of the rank's cards, or without any its host."""
    host = member.sees.host
    devices = [member.sees.gpus[place] for place in member.places] or [host]
    if len(member.places) < len(member.gpus) and not host.readings.driver_problem:
        devices = [Status(id="a card that has vanished", state=State.FAILED)]
    if host.sick:
        devices = [_no_better_than(host.state, device) for device in devices]
    if strategy is Strategy.AVAILABILITY:
        # Full memory keeps new work away. Here it is most likely this very job's.
        sick = [device for device in devices if device.sick]
        return sick[0] if sick else replace(devices[0], state=State.HEALTHY)
    return devices[by_merit(devices, strategy)[-1]]


def _no_better_than(state: State, device: Status) -> Status:
    worst = max(state, device.state, key=lambda state: state.severity)
    return replace(device, state=worst, only_full=False)


def _links(members: Sequence[Member]) -> NDArray[np.float64] | None:
    """Between the ranks of one host: the best link between their cards, or 0 if none is known."""
    speeds = {
        (member.sees.gpus[place].id, other.id): speed
        for member in members
        for place in member.places
        for other, speed in zip(member.sees.gpus, member.sees.bandwidths[place], strict=True)
    }
    if not speeds:
        return None
    cards = [[member.sees.gpus[place].id for place in member.places] for member in members]

    def best(ours: list[str], theirs: list[str]) -> float:
        return max((speeds.get((one, other), 0) for one in ours for other in theirs), default=0)

    return np.array([[best(ours, theirs) for theirs in cards] for ours in cards], np.float64)


def _is_strategy(wish: object) -> bool:
    return isinstance(wish, str) and wish in _STRATEGIES


def _mismatch(numbers: list[int], name: str) -> errors.MismatchError:
    lines = [f"ranks disagree on the strategy by which to reorder {name}"]
    for number in dict.fromkeys(numbers):
        ranks = errors.name_ranks(rank for rank, own in enumerate(numbers) if own == number)
        gave = "an unknown strategy" if number == _INVALID else f'"{_STRATEGIES[number]}"'
        lines.append(f"  {ranks} gave {gave}")
    return errors.MismatchError("\n".join([*lines, "Every rank must give the same one."]))
