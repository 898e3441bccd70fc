"""Which GPUs of a host each of its ranks gets."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringway.health.advice import describe
from ringway.health.ordering import Strategy, ring_order
from ringway.health.status import State, Status
from ringway.health.survey import Survey
from ringway.launch.messages import Allocation


class TooFewGpus(Exception):
    """The message says why, for the user."""


class GpuAssignment(NamedTuple):
    seats: list[Allocation] | None  # by local rank; None leaves the GPUs to the ranks
    reason: str
    concerns: tuple[str, ...] = ()  # what the user should hear of, though the job can start


def seat_as_asked(
    found: Survey, ranks: int, per_rank: int | None, strategy: Strategy
) -> GpuAssignment:
    """With no number given, each rank gets one card, if this host has any."""
    if per_rank is None and not found.gpus and not found.host.readings.driver_problem:
        return GpuAssignment(None, "there is no GPU to order")
    return seat(found, ranks, per_rank or 1, strategy)


def seat(found: Survey, ranks: int, per_rank: int, strategy: Strategy) -> GpuAssignment:
    """Pick usable cards, and give each rank the next `per_rank` of their ring."""
    cards, needed = [if_named(card) for card in found.gpus], ranks * per_rank
    if sum(card.usable for card in cards) < needed:
        raise TooFewGpus(_shortage(found._replace(gpus=cards), ranks, per_rank))
    advice = ring_order(cards, strategy, bandwidths=found.bandwidths, count=needed)
    hands = np.reshape(advice.order, (ranks, per_rank))
    if strategy.follows_links:
        hands = _best_cut(hands, found.bandwidths)
    seats = [
        Allocation(
            tuple(cards[place].id for place in hand),
            tuple(sorted({cpu for place in hand for cpu in found.cpus[place]})),
        )
        for hand in hands.tolist()
    ]
    concerns = [f"{describe(card)}; the job leaves it out" for card in cards if card.sick]
    concerns += [describe(cards[place]) for place in advice.order if cards[place].state.severity]
    concerns += [describe(found.host)] if found.host.sick else []
    return GpuAssignment(seats, advice.reason, tuple(concerns))


def reseat(
    old: Allocation, cards: Sequence[Status], taken: Collection[str], strategy: Strategy
) -> Allocation:
    """A replacement's seat: the old one, with a spare for each card that is no longer usable."""
    free = [if_named(card) for card in cards if card.id not in taken or card.id in old.gpus]
    kept = {card.id for card in free if card.usable and card.id in old.gpus} - set(taken)
    others = [card for card in free if card.id not in old.gpus]
    missing = len(old.gpus) - len(kept)
    if not missing:
        return old
    if (usable := sum(card.usable for card in others)) < missing:
        lack = f"only {usable} of {missing} spare GPUs" if usable else "no spare GPU"
        raise TooFewGpus(
            "; ".join([f"there is {lack}", *(describe(card) for card in free if not card.usable)])
        )
    spares = (others[place].id for place in ring_order(others, strategy, count=missing).order)
    return Allocation(tuple(card if card in kept else next(spares) for card in old.gpus), old.near)


def if_named(card: Status) -> Status:
    """CUDA numbers the cards in its own way, so only a UUID can hand one to a rank."""
    if card.usable and card.id.startswith("GPU-unknown-"):
        return replace(card, state=State.CRITICAL, reasons=("it does not tell its UUID",))
    return card


def _best_cut(hands: NDArray[np.intp], bandwidths: NDArray[np.float64]) -> NDArray[np.intp]:
    """Turn the ring so that its slow links fall between ranks, not within one."""
    turns = (np.roll(hands, -shift) for shift in range(hands.shape[1]))
    return max(turns, key=lambda turn: sorted(bandwidths[turn[:, :-1], turn[:, 1:]].flat))


def _shortage(found: Survey, ranks: int, per_rank: int) -> str:
    need = f"the job needs {_gpus(ranks * per_rank)}"
    if ranks > 1:
        need += f" ({per_rank} for each of {ranks} ranks)"
    limit = "" if found.visible is None else f" with CUDA_VISIBLE_DEVICES={found.visible!r}"
    if not found.gpus:
        why = (
            found.host.readings.driver_problem or "no NVIDIA driver is loaded, or it shows no card"
        )
        return f"{need}, but sees none{limit}" + ("" if found.visible == "" else f": {why}")
    usable = sum(card.usable for card in found.gpus)
    if usable == len(found.gpus):
        return f"{need}, but sees only {usable}{limit}"
    lines = "".join(f"\n  {describe(card)} ({card.id})" for card in found.gpus if not card.usable)
    return f"{need}, but can use {usable} of the {len(found.gpus)} that it sees:{lines}"


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
