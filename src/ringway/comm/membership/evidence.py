"""What a rank may conclude from the news of its peers. No clock, no I/O.

Only a peer itself, or its own host, proves that it has ended: a rank that shares its memory, or its
agent. Silence, a refused connection, and a cluster engine that gives a node up may all mean a
split, with the peer at work on the other side.
"""

from ringway._engine import PeerState
from ringway.comm.membership.messages import Loss, LossKind
from ringway.control.messages import Died, Who


class Evidence:
    def __init__(self, me: Who) -> None:
        self.losses: dict[int, Loss] = {}  # by peer
        self._me = me
        self._deaths: dict[int, Loss] = {}  # proven by agents, perhaps before the engine's news

    def note_departure(self, peer: int, presence: PeerState, certain: bool, reason: str) -> None:
        """The engine has delivered all that it will of that peer's notes."""
        self._raise(peer, Loss(fate_of(presence, certain), reason))

    def note_death(self, peer: int, death: Died) -> None:
        """The launcher's word counts only once the engine has given up on the peer too."""
        if proves(death, self._me):
            self._deaths[peer] = Loss(LossKind.DEAD, death.how)
            if peer in self.losses:
                self._raise(peer, self.losses[peer])

    def _raise(self, peer: int, loss: Loss) -> None:
        if loss.fate is LossKind.SILENT:
            loss = self._deaths.get(peer, loss)
        if peer not in self.losses or self.losses[peer].fate < loss.fate:
            self.losses[peer] = loss


def fate_of(presence: PeerState, certain: bool) -> LossKind:
    if not certain:
        return LossKind.SILENT
    return LossKind.LEFT if presence is PeerState.LEFT else LossKind.DEAD


def proves(death: Died, me: Who) -> bool:
    """Whether this rank may count that process out of a quorum.

    Not if the process had lost touch with this one. It may have helped the other side to a majority
    before it died, and to count it out would give this side one too.
    """
    return death.witnessed and me not in death.estranged
