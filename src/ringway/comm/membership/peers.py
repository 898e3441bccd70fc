"""Who is who in a job, and what the launcher has said of them. No I/O.

The engine knows a process by its peer number. That is its rank, unless it replaces one.
"""

from collections.abc import Iterable

from ringway.control.messages import Died, ProcessId, Who


class PeerTable:
    def __init__(self, size: int) -> None:
        self.waiting: tuple[ProcessId, ...] = ()  # replacements that are ready
        self.lost: set[int] = set()  # the peers whose failure or exit the program has been told of
        self._size = size
        self._newcomers: dict[int, ProcessId] = {}  # by peer
        self._words: dict[Who, str] = {}  # each completes "rank 3 ...", as in the next
        self._endings: dict[Who, str] = {}
        self._deaths: list[Died] = []  # that are yet to be taken

    def process_id(self, peer: int) -> ProcessId:
        return self._newcomers.get(peer) or ProcessId(peer, 0, peer)

    def rank_of(self, peer: int) -> int:
        """The rank that it has, or has inherited, in the first world."""
        return self._newcomers[peer].rank if peer in self._newcomers else peer

    def launchers_word_on(self, peer: int) -> str:
        """A rank that cannot leave by itself is killed, and so has no last words of its own."""
        process_id = self.process_id(peer)
        return self._words.get((process_id.rank, process_id.incarnation), "")

    def ending_of(self, peer: int) -> str:
        """How the launcher has seen it end, if it has."""
        process_id = self.process_id(peer)
        return self._endings.get((process_id.rank, process_id.incarnation), "")

    def enter(self, process_id: ProcessId) -> None:
        if process_id.incarnation:
            self._newcomers[process_id.peer] = process_id
            self.note_waiting(self.waiting)

    def note_waiting(self, process_ids: Iterable[ProcessId]) -> None:
        self.waiting = tuple(
            process_id for process_id in process_ids if process_id.peer not in self._newcomers
        )

    def note_eviction(self, who: Who, word: str) -> None:
        self._words[who] = word

    def note_death(self, death: Died) -> None:
        self._endings.setdefault((death.rank, death.incarnation), death.how)
        self._deaths.append(death)

    def take_deaths(self) -> list[tuple[int, Died]]:
        """Each with its peer. That of a replacement stays here until it has been entered."""
        if not self._deaths:
            return []
        peers = {(rank, 0): rank for rank in range(self._size)}
        peers |= {
            (process_id.rank, process_id.incarnation): peer
            for peer, process_id in self._newcomers.items()
        }
        found = [(peers.get((death.rank, death.incarnation)), death) for death in self._deaths]
        self._deaths = [death for peer, death in found if peer is None]
        return [(peer, death) for peer, death in found if peer is not None]
