"""Packs shares of a GPU onto GPUs, so that no share spans two."""

from functools import lru_cache
from typing import NamedTuple

UNIT = 10_000  # steps in one CPU, one GPU, or one byte
_BACKTRACK_STEPS = 2000  # after this many, the shares count as not fitting

Shares = tuple[tuple[int, int], ...]  # size and count, the largest first


class Gpus(NamedTuple):
    """The free part of a node's GPUs."""

    spare: int  # the number of unused GPUs
    remains: tuple[int, ...] = ()  # what is free on each of the others
    pending: Shares = ()  # shares with no GPU yet, since a later one may be better packed first

    def minus(self, whole: int, share: int, shares: int) -> "Gpus":
        pending = self.pending
        if shares:
            counts = dict(pending)
            counts[share] = counts.get(share, 0) + shares
            pending = tuple(sorted(counts.items(), reverse=True))
        return Gpus(self.spare - whole, self.remains, pending)

    def fit(self, whole: int, share: int, shares: int, most: int) -> int:
        """Return how many times `whole` GPUs, or else the shares, fit, up to `most`."""
        if whole:
            most = min(most, self.spare // whole)
        else:
            slots = self.spare * (UNIT // share) + sum(free // share for free in self.remains)
            most = min(most, slots // shares)
        least = 0 if self.pending else most
        while least < most:
            count = (least + most + 1) // 2
            if pack(self.minus(whole * count, share, shares * count)) is None:
                most = count - 1
            else:
                least = count
        return most


@lru_cache(maxsize=1024)
def pack(gpus: Gpus) -> tuple[int, ...] | None:
    """Choose a GPU for each pending share, or return None if they do not fit.

    GPUs are numbered from `remains` on into `spare`. Each share goes to the fullest GPU that takes
    it, which keeps whole GPUs free.
    """
    sizes = [size for size, count in gpus.pending for _ in range(count)]
    free = [*gpus.remains, *[UNIT] * min(gpus.spare, len(sizes))]
    chosen: list[int] = []
    untried: list[list[tuple[int, int]]] = []
    for _ in range(len(sizes) + _BACKTRACK_STEPS):
        if len(chosen) == len(sizes):
            return tuple(chosen)
        size = sizes[len(chosen)]
        if len(untried) == len(chosen):
            distinct = {left: gpu for gpu, left in enumerate(free) if left >= size}
            untried.append(sorted(distinct.items(), reverse=True))
        if untried[-1]:
            chosen.append(untried[-1].pop()[1])
            free[chosen[-1]] -= size
        elif chosen:
            untried.pop()
            gpu = chosen.pop()
            free[gpu] += sizes[len(chosen)]
        else:
            break
    return None
