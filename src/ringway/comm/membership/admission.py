"""When a replacement may join the group that it has been welcomed to. No clock, no I/O."""

from collections.abc import Mapping, Sequence

from ringway.comm.membership.messages import Healed, Loss, LossKind, NoQuorum, Note, Report


def admission(
    welcomes: Mapping[int, tuple[int, Healed]],
    early: Mapping[int, Sequence[tuple[int, Note]]],
    losses: Mapping[int, Loss],
) -> tuple[int, Healed] | NoQuorum | None:
    """The group to join, given each peer's latest welcome and each group's notes. None: not yet.

    It waits for every survivor. A chair that is cut off may welcome it to a group that the rest
    never adopt, and with newcomers that group could have a majority of its own. That one of them
    has ended it believes only from a member: it may have gone on with others before it did.
    """
    refusal = None
    for sender, welcome in welcomes.items():
        if sender in losses:
            continue
        identity, healed = welcome
        reported = [
            (peer, loss.fate)
            for author, note in early.get(identity, ())
            if isinstance(note, Report) and welcomes.get(author) == welcome
            for peer, loss in note.losses.items()
        ]
        ended = {peer for peer, fate in reported if fate is not LossKind.SILENT}
        old = [peer for peer in healed.peers if peer not in healed.joined and peer not in ended]
        missing = [peer for peer in old if welcomes.get(peer) != welcome]
        if not missing:
            return welcome
        known = reported + [(peer, loss.fate) for peer, loss in losses.items()]
        if silent := tuple(peer for peer in missing if (peer, LossKind.SILENT) in known):
            refusal = NoQuorum(tuple(peer for peer in old if peer not in missing), silent)
    return refusal
