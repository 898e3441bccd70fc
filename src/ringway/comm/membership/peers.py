"""Who is who in a job, and what the launcher has said of them. No I/O.

The engine knows a process by its peer number. That is its rank, unless it replaces one.
"""

from collections.abc import Iterable

from ringway.control.messages import Badge, Died, Who


class Directory:
    def __init__(self, size: int) -> None:
        self.waiting: tuple[Badge, ...] = ()  # replacements that are ready
        self.lost: set[int] = set()  # the peers whose failure or exit the program has been told of
        self._size = size
        self._newcomers: dict[int, Badge] = {}  # by peer
        self._words: dict[Who, str] = {}  # each completes "rank 3 ...", as in the next
        self._endings: dict[Who, str] = {}
        self._deaths: list[Died] = []  # that are yet to be taken

    def badge(self, peer: int) -> Badge:
        return self._newcomers.get(peer) or Badge(peer, 0, peer)

    def rank_of(self, peer: int) -> int:
        """The rank that it has, or has inherited, in the first world."""
        return self._newcomers[peer].rank if peer in self._newcomers else peer

    def launchers_word_on(self, peer: int) -> str:
        """A rank that cannot leave by itself is killed, and so has no last words of its own."""
        badge = self.badge(peer)
        return self._words.get((badge.rank, badge.life), "")

    def ending_of(self, peer: int) -> str:
        """How the launcher has seen it end, if it has."""
        badge = self.badge(peer)
        return self._endings.get((badge.rank, badge.life), "")

    def enter(self, badge: Badge) -> None:
        if badge.life:
            self._newcomers[badge.peer] = badge
            self.note_waiting(self.waiting)

    def note_waiting(self, badges: Iterable[Badge]) -> None:
        self.waiting = tuple(badge for badge in badges if badge.peer not in self._newcomers)

    def note_eviction(self, who: Who, word: str) -> None:
        self._words[who] = word

    def note_death(self, death: Died) -> None:
        self._endings.setdefault((death.rank, death.life), death.how)
        self._deaths.append(death)

    def take_deaths(self) -> list[tuple[int, Died]]:
        """Each with its peer. That of a replacement stays here until it has been entered."""
        if not self._deaths:
            return []
        peers = {(rank, 0): rank for rank in range(self._size)}
        peers |= {(badge.rank, badge.life): peer for peer, badge in self._newcomers.items()}
        found = [(peers.get((death.rank, death.life)), death) for death in self._deaths]
        self._deaths = [death for peer, death in found if peer is None]
        return [(peer, death) for peer, death in found if peer is not None]
