"""The scheduling policy: which jobs start, and on which nodes. It has no clock and no I/O.

`Queue` is the interface, and docs/scheduling.md gives the rule. Messages for users call a node a
"worker".
"""

from ringway.scheduler.policy.queue import AGEING, Queue
from ringway.scheduler.policy.request import Place, Request, Start

__all__ = ["AGEING", "Place", "Queue", "Request", "Start"]
