"""What a coordinator and its agents say to each other, beyond what an owner and an agent do.

One stream carries it all, so each side reads whatever comes. Output and input wait with their
sender until the other side has said that there is room.
"""

from ringway.control.framing import Message
from ringway.launch.messages import (
    Command,
    JobWarning,
    NodeStatus,
    Notification,
    Output,
    RankExit,
    Report,
    Stop,
)

HEARTBEATS = 6  # how often an agent speaks within the silence that is allowed


class AgentReady(Message, frozen=True):
    """An agent's first word."""

    free_port: int | None


class OutputAck(Message, frozen=True):
    """So many more bytes of the agent's output are on their way to the owner."""

    length: int


class Input(Message, frozen=True):
    """For rank 0 to read. No data means that the input has ended."""

    data: bytes


class InputAck(Message, frozen=True):
    """The last `Input` is in rank 0's pipe."""


class RestartRequest(Message, frozen=True):
    """The agent wants one of the job's restarts for this rank."""

    rank: int


class RestartGrant(Message, frozen=True):
    """The answer to the oldest `RestartRequest`: the replacement's life, or None if no restart is left."""

    incarnation: int | None


class RestartRelease(Message, frozen=True):
    """That replacement will not start after all."""

    incarnation: int


# An agent's `Stop` says that it has had that signal, and its `RankExit` that a rank has just ended.
FromAgent = (
    AgentReady
    | Output
    | JobWarning
    | InputAck
    | NodeStatus
    | RankExit
    | RestartRequest
    | RestartRelease
    | Stop
    | Report
    | Notification
)
# Its `NodeStatus` is that of all the other nodes together.
FromCoordinator = Command | OutputAck | Input | NodeStatus | RestartGrant | Notification
