"""Who is who in a job, and what the launcher has said of them. No I/O.

The engine knows a process by its peer number. That is its rank, unless it replaces one.
"""

from collections.abc import Container, Iterable

from ringway.wire import Badge, Who


class Directory:
    def __init__(self, size: int) -> None:
        self.waiting: tuple[Badge, ...] = ()  # replacements that are ready
        self._size = size
        self._newcomers: dict[int, Badge] = {}  # by peer
        self._words: dict[Who, str] = {}  # each completes "rank 3 ..."
        self._deaths: dict[Who, str] = {}  # that are yet to be taken

    def badge(self, peer: int) -> Badge:
        return self._newcomers.get(peer) or Badge(peer, 0, peer)

    def rank_of(self, peer: int) -> int:
        """The rank that it has, or has inherited, in the first world."""
        return self._newcomers[peer].rank if peer in self._newcomers else peer

    def launchers_word_on(self, peer: int) -> str:
        """A rank that cannot leave by itself is killed, and so has no last words of its own."""
        badge = self.badge(peer)
        return self._words.get((badge.rank, badge.life), "")

    def enter(self, badge: Badge) -> None:
        if badge.life:
            self._newcomers[badge.peer] = badge
            self.note_waiting(self.waiting)

    def note_waiting(self, badges: Iterable[Badge]) -> None:
        self.waiting = tuple(badge for badge in badges if badge.peer not in self._newcomers)

    def note_eviction(self, who: Who, word: str) -> None:
        self._words[who] = word

    def note_death(self, who: Who, how: str) -> None:
        self._deaths[who] = how

    def take_deaths(self, known: Container[int]) -> list[int]:
        """The peers whose end the launcher has seen, but for the `known` ones."""
        if not self._deaths:
            return []
        peers = {(rank, 0): rank for rank in range(self._size)}
        peers |= {(badge.rank, badge.life): peer for peer, badge in self._newcomers.items()}
        dead = []
        for who in self._deaths.keys() & peers.keys():  # the others may yet be entered
            how = self._deaths.pop(who)
            if peers[who] not in known:
                self._words.setdefault(who, how)
                dead.append(peers[who])
        return dead
