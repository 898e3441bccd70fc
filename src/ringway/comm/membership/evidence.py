"""Decides which lost peers are proven to have ended. It has no clock and does no I/O.

Proof comes only from the peer itself, or from its own host: a rank that shares memory with it, or
its agent. Silence, a refused connection, and a node that Slurm or Ray gives up may all be a network
split, with the peer still running on the other side.
"""

from ringway._engine import PeerState
from ringway.comm.membership.messages import Loss, LossKind
from ringway.control.messages import Died, ProcessKey


class Evidence:
    """The peers that this rank has lost, from the reports of the engine and of the agents."""

    def __init__(self, me: ProcessKey) -> None:
        self.losses: dict[int, Loss] = {}  # by peer
        self._me = me
        self._deaths: dict[int, Loss] = {}  # proven by agents, perhaps before the engine notices

    def record_departure(self, peer: int, state: PeerState, certain: bool, reason: str) -> None:
        """Record that the engine has lost the peer, and will deliver no more of its messages."""
        self._update(peer, Loss(loss_kind(state, certain), reason))

    def record_death(self, peer: int, death: Died) -> None:
        """Record an agent's report. It takes effect once the engine has lost the peer too."""
        if is_proof(death, self._me):
            self._deaths[peer] = Loss(LossKind.DEAD, death.how)
            if peer in self.losses:
                self._update(peer, self.losses[peer])

    def _update(self, peer: int, loss: Loss) -> None:
        if loss.kind is LossKind.SILENT:
            loss = self._deaths.get(peer, loss)
        if peer not in self.losses or self.losses[peer].kind < loss.kind:
            self.losses[peer] = loss


def loss_kind(state: PeerState, certain: bool) -> LossKind:
    """Classify a loss. It is `certain` if the engine has it from the peer or the peer's host."""
    if not certain:
        return LossKind.SILENT
    return LossKind.LEFT if state is PeerState.LEFT else LossKind.DEAD


def is_proof(death: Died, me: ProcessKey) -> bool:
    """Whether this rank may leave the dead process out when it counts a quorum.

    It may not if the process had lost contact with this rank. The process may have given the other
    side a majority before it died, and leaving it out would give this side one too.
    """
    return death.witnessed and me not in death.lost_contact
