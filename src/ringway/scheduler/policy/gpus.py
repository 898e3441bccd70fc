"""Laying shares of a GPU on cards, so that none spans two."""

from functools import lru_cache
from typing import NamedTuple

UNIT = 10_000  # steps in one CPU, one card, one byte
_SECOND_THOUGHTS = 2000  # steps of backtracking before shares are taken not to fit

Shares = tuple[tuple[int, int], ...]  # size and count, the largest first


class Gpus(NamedTuple):
    spare: int  # cards that nothing touches
    remains: tuple[int, ...] = ()  # what is free on each of the others
    promised: Shares = ()  # not yet laid, since later ones may be better laid first

    def minus(self, cards: int, share: int, shares: int) -> "Gpus":
        promised = self.promised
        if shares:
            counts = dict(promised)
            counts[share] = counts.get(share, 0) + shares
            promised = tuple(sorted(counts.items(), reverse=True))
        return Gpus(self.spare - cards, self.remains, promised)

    def fit(self, cards: int, share: int, shares: int, most: int) -> int:
        """How many times either the whole cards or the shares fit, up to `most`."""
        if cards:
            most = min(most, self.spare // cards)
        else:
            slots = self.spare * (UNIT // share) + sum(free // share for free in self.remains)
            most = min(most, slots // shares)
        least = 0 if self.promised else most
        while least < most:
            count = (least + most + 1) // 2
            if lay(self.minus(cards * count, share, shares * count)) is None:
                most = count - 1
            else:
                least = count
        return most


@lru_cache(maxsize=1024)
def lay(cards: Gpus) -> tuple[int, ...] | None:
    """A card for each promised share, or None. Cards are numbered from `remains` on into `spare`.

    Each share goes to the fullest card that takes it, which keeps whole cards whole.
    """
    sizes = [size for size, count in cards.promised for _ in range(count)]
    free = [*cards.remains, *[UNIT] * min(cards.spare, len(sizes))]
    chosen: list[int] = []
    untried: list[list[tuple[int, int]]] = []
    for _ in range(len(sizes) + _SECOND_THOUGHTS):
        if len(chosen) == len(sizes):
            return tuple(chosen)
        size = sizes[len(chosen)]
        if len(untried) == len(chosen):
            distinct = {left: card for card, left in enumerate(free) if left >= size}
            untried.append(sorted(distinct.items(), reverse=True))
        if untried[-1]:
            chosen.append(untried[-1].pop()[1])
            free[chosen[-1]] -= size
        elif chosen:
            untried.pop()
            card = chosen.pop()
            free[card] += sizes[len(chosen)]
        else:
            break
    return None
