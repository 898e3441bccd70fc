"""Resource amounts in fixed point: what a job demands, and what capacity is left for it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ringway.scheduler.policy.gpus import UNIT, Gpus

GPUS = "gpus"
MANY = 10**9  # stands for no limit on a count
_LARGEST = 1e18


def fixed(amounts: Mapping[str, float]) -> dict[str, int]:
    """Convert amounts to steps of 1 / UNIT, and leave out zeros.

    Amounts are rounded down, so that six sixths fit in one.
    """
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
    """An amount of each resource. Its GPUs are `whole` GPUs, or `shares` parts of size `share`."""

    amounts: tuple[tuple[str, int], ...]
    whole: int = 0
    share: int = 0
    shares: int = 0

    @staticmethod
    def of(amounts: Mapping[str, int]) -> "Demand":
        whole, share = divmod(amounts.get(GPUS, 0), UNIT)
        if whole and share:
            raise ValueError(
                f"gpus must be a whole number or a share of one GPU, not {amounts[GPUS] / UNIT:g}"
            )
        return Demand(tuple(amounts.items()), whole, share, int(share > 0))

    def times(self, count: int) -> "Demand":
        amounts = tuple((name, amount * count) for name, amount in self.amounts)
        return Demand(amounts, self.whole * count, self.share, self.shares * count)


class Capacity(NamedTuple):
    """What is left of a node or of a gap. A demand's GPUs must fit on each of `gpu_sets`."""

    amounts: dict[str, int]
    gpu_sets: tuple[Gpus, ...]

    @staticmethod
    def of(capacity: Demand) -> "Capacity":
        return Capacity(dict(capacity.amounts), (Gpus(capacity.whole),))

    def fit(self, demand: Demand, most: int = MANY) -> int:
        """Return how many times `demand` fits, up to `most`."""
        for name, amount in demand.amounts:
            if (count := self.amounts.get(name, 0) // amount) < most:
                if count <= 0:
                    return 0
                most = count
        if demand.whole or demand.shares:
            for gpus in self.gpu_sets:
                most = gpus.fit(demand.whole, demand.share, demand.shares, most)
        return most

    def minus(self, demand: Demand, count: int) -> "Capacity":
        amounts, gpu_sets = self.amounts.copy(), self.gpu_sets
        for name, amount in demand.amounts:
            amounts[name] -= amount * count
        if demand.whole or demand.shares:
            gpu_sets = tuple(
                c.minus(demand.whole * count, demand.share, demand.shares * count) for c in gpu_sets
            )
        return Capacity(amounts, gpu_sets)

    def within(self, other: "Capacity") -> "Capacity":
        """Return the capacity for demands that must fit in both this and `other`."""
        amounts = {name: min(x, other.amounts.get(name, 0)) for name, x in self.amounts.items()}
        return Capacity(amounts, tuple(dict.fromkeys(self.gpu_sets + other.gpu_sets)))


NO_CAPACITY = Capacity({}, (Gpus(0),))


def number(name: str, amount: int) -> str:
    """Format an amount without its noun: "4", "0.5", "1.5 GiB"."""
    if name != "memory":
        return f"{amount / UNIT:,.4f}".rstrip("0").removesuffix(".")
    power = min(max((amount // UNIT).bit_length() - 1, 0) // 10, 4)
    return f"{amount / UNIT / 1024**power:.5g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def spell(name: str, amount: int) -> str:
    """Format an amount with its noun: "4 GPUs", "2 GiB of memory"."""
    noun = {"cpus": "CPU", GPUS: "GPU"}.get(name)
    return f"{number(name, amount)} " + (noun + "s" * (amount != UNIT) if noun else f"of {name}")


def spell_demand(demand: Demand) -> str:
    return " and ".join(
        f"{demand.shares} shares of {number(name, demand.share)} of a GPU"
        if name == GPUS and demand.shares > 1
        else spell(name, amount)
        for name, amount in demand.amounts
    )
