"""Fixed-point amounts: what is needed, and the room that there is for it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ringway.scheduler.policy.gpus import UNIT, Gpus

GPUS = "gpus"
MANY = 10**9  # more of one thing than ever start at once
_LARGEST = 1e18


def fixed(amounts: Mapping[str, float]) -> dict[str, int]:
    """In steps of 1 / UNIT, rounded down so that six sixths fit in one. Zeros are left out."""
    found = {}
    for name, amount in sorted(amounts.items()):
        if not 0 <= amount <= _LARGEST:
            raise ValueError(f"{name} must be a number from 0 to {_LARGEST:g}, not {amount}")
        if 0 < amount < 1 / UNIT:
            raise ValueError(f"{name} must be 0, or at least {1 / UNIT:g}, not {amount:g}")
        if amount:
            found[name] = int(amount) * UNIT + math.floor(amount % 1 * UNIT + 1e-4)
    return found


class Demand(NamedTuple):
    """Its GPUs are either whole `cards`, or so many `shares` of the size `share`."""

    amounts: tuple[tuple[str, int], ...]
    cards: int = 0
    share: int = 0
    shares: int = 0

    @staticmethod
    def of(amounts: Mapping[str, int]) -> "Demand":
        cards, share = divmod(amounts.get(GPUS, 0), UNIT)
        if cards and share:
            raise ValueError(
                f"gpus must be a whole number or a share of one card, not {amounts[GPUS] / UNIT:g}"
            )
        return Demand(tuple(amounts.items()), cards, share, int(share > 0))

    def times(self, count: int) -> "Demand":
        amounts = tuple((name, amount * count) for name, amount in self.amounts)
        return Demand(amounts, self.cards * count, self.share, self.shares * count)


class Capacity(NamedTuple):
    """What is left of a worker or a gap. GPUs must also fit on each of the sets of `cards`."""

    amounts: dict[str, int]
    cards: tuple[Gpus, ...]

    @staticmethod
    def of(capacity: Demand) -> "Capacity":
        return Capacity(dict(capacity.amounts), (Gpus(capacity.cards),))

    def fit(self, need: Demand, most: int = MANY) -> int:
        """How many times `need` fits, up to `most`."""
        for name, amount in need.amounts:
            if (count := self.amounts.get(name, 0) // amount) < most:
                if count <= 0:
                    return 0
                most = count
        if need.cards or need.shares:
            for cards in self.cards:
                most = cards.fit(need.cards, need.share, need.shares, most)
        return most

    def minus(self, need: Demand, count: int) -> "Capacity":
        amounts, cards = self.amounts.copy(), self.cards
        for name, amount in need.amounts:
            amounts[name] -= amount * count
        if need.cards or need.shares:
            cards = tuple(
                c.minus(need.cards * count, need.share, need.shares * count) for c in cards
            )
        return Capacity(amounts, cards)

    def within(self, other: "Capacity") -> "Capacity":
        """The room for what must fit in both."""
        amounts = {name: min(x, other.amounts.get(name, 0)) for name, x in self.amounts.items()}
        return Capacity(amounts, self.cards + tuple(c for c in other.cards if c not in self.cards))


NO_ROOM = Capacity({}, (Gpus(0),))


def number(name: str, amount: int) -> str:
    """An amount without its noun: "4", "0.5", "1.5 GiB"."""
    if name != "memory":
        return f"{amount / UNIT:,.4f}".rstrip("0").removesuffix(".")
    power = min(max((amount // UNIT).bit_length() - 1, 0) // 10, 4)
    return f"{amount / UNIT / 1024**power:.5g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def spell(name: str, amount: int) -> str:
    """An amount with its noun: "4 GPUs", "2 GiB of memory"."""
    noun = {"cpus": "CPU", GPUS: "GPU"}.get(name)
    return f"{number(name, amount)} " + (noun + "s" * (amount != UNIT) if noun else f"of {name}")


def spell_need(need: Demand) -> str:
    return " and ".join(
        f"{need.shares} shares of {number(name, need.share)} of a GPU"
        if name == GPUS and need.shares > 1
        else spell(name, amount)
        for name, amount in need.amounts
    )
