"""What the members of a group tell each other. They name each other by peer number."""

from enum import IntEnum

from ringway.control.framing import Message
from ringway.control.messages import ProcessId


class LossKind(IntEnum):
    """Of a lost member. Where accounts differ, the higher one holds."""

    SILENT = 0  # out of reach or refusing connections, and perhaps going on with others
    LEFT = 1  # exited or closed the group, in good order
    DEAD = 2  # crashed or fenced, by the word of its own host: it will never vote again


class Loss(Message, frozen=True):
    fate: LossKind
    reason: str  # completes "rank 3 ..."


# A member's ballot in one round


class Vote(Message, frozen=True):
    """It is in `agree`."""

    tally: int


class Heal(Message, frozen=True):
    """It is in `heal`, and knows of these replacements."""

    process_id: ProcessId
    waiting: tuple[ProcessId, ...] = ()


class Late(Message, frozen=True):
    """It was in neither when another member's timeout ran out."""


Ballot = Vote | Heal | Late


# The decision of one round


class Agreed(Message, frozen=True):
    tally: int  # the sum of all votes


class Failed(Message, frozen=True):
    peers: tuple[int, ...]  # that did not vote
    reason: str


class Overdue(Message, frozen=True):
    peers: tuple[int, ...]  # that were late


class Healed(Message, frozen=True):
    process_ids: tuple[ProcessId, ...]  # by rank
    joined: tuple[int, ...]  # the peers among them that are new

    @property
    def peers(self) -> tuple[int, ...]:
        return tuple(process_id.peer for process_id in self.process_ids)


class NoQuorum(Message, frozen=True):
    side: tuple[int, ...]
    silent: tuple[int, ...]


Decision = Agreed | Failed | Overdue | Healed | NoQuorum


# Notes


class Urgency(IntEnum):
    NONE = 0
    ANSWER = 1  # if you have a ballot
    HURRY = 2  # or else count as late


class Report(Message, frozen=True):
    round: int
    ballot: Ballot
    losses: dict[int, Loss]
    urge: Urgency = Urgency.NONE


class Decided(Message, frozen=True):
    round: int
    decision: Decision


class Closed(Message, frozen=True):
    """The sender has closed the group."""


class Welcome(Message, frozen=True):
    """To a replacement: the sender has opened this group."""

    healed: Healed


Note = Report | Decided | Closed


class Envelope(Message, frozen=True):
    group: int
    note: Note | Welcome
