"""How ranks meet that were started by several keepers, one on each node.

Rank 0 opens a port and tells its keeper the way there. The keepers pass that on, and the ranks of
the other nodes ask their own for it. The secret is the job's name, which only keepers hand out.
"""

import contextlib
import os
import socket

import msgspec

from ringway.comm.agent_client import Launcher
from ringway.comm.bootstrap import records
from ringway.comm.bootstrap.endpoints import Approach, OnThisHost
from ringway.comm.bootstrap.secret import Secret
from ringway.control import messages
from ringway.settings import Settings


class ThroughKeepers:
    pause = OnThisHost.pause

    def __init__(self, job: str, settings: Settings) -> None:
        self.secret = Secret(os.fsencode(job))
        self.place = ""
        self._job = job
        self._settings = settings
        self._near = OnThisHost(job)
        self._far: Approach | None = None

    def listen(self) -> list[socket.socket]:
        from ringway.comm.net import routes

        with contextlib.ExitStack() as on_failure:
            listeners = [on_failure.enter_context(one) for one in self._near.listen()]
            ports, directions = routes.open_meeting(self._settings)
            on_failure.pop_all()
        keeper = Launcher(self._job, 0, replaceable=False)
        keeper.tell(messages.Directions(msgspec.msgpack.encode(directions)))
        return listeners + ports

    def follow(self, word: messages.Directions) -> None:
        from ringway.comm.net import routes

        directions = records.decode(word.body, routes.Directions, "rank 0")
        self._far = routes.ByDirections(directions, self.secret, self._settings)
        self.place = self._far.place

    def dial(self) -> list[socket.socket]:
        return self._near.dial() or (self._far.dial() if self._far else [])
