"""How ranks meet that were started by several agents, one on each node.

Rank 0 opens a port and tells its agent the way there. The agents pass that on, and the ranks of
the other nodes ask their own for it. The secret is the job's name, which only agents hand out.
"""

import contextlib
import os
import socket

import msgspec

from ringway.comm.agent_client import AgentClient
from ringway.comm.bootstrap import records
from ringway.comm.bootstrap.endpoints import Connector, UnixEndpoint
from ringway.control import messages
from ringway.control.auth import Secret
from ringway.settings import Settings


class AgentEndpoint:
    pause = UnixEndpoint.pause

    def __init__(self, job: str, settings: Settings) -> None:
        self.secret = Secret(os.fsencode(job))
        self.place = ""
        self._job = job
        self._settings = settings
        self._near = UnixEndpoint(job)
        self._far: Connector | None = None

    def listen(self) -> list[socket.socket]:
        from ringway.comm.net import routes

        with contextlib.ExitStack() as on_failure:
            listeners = [on_failure.enter_context(one) for one in self._near.listen()]
            ports, directions = routes.open_rendezvous(self._settings)
            on_failure.pop_all()
        agent = AgentClient(self._job, 0, replaceable=False)
        agent.send(messages.RendezvousAddress(msgspec.msgpack.encode(directions)))
        return listeners + ports

    def follow(self, word: messages.RendezvousAddress) -> None:
        from ringway.comm.net import routes

        directions = records.decode(word.body, routes.Advertisement, "rank 0")
        self._far = routes.AdvertisedEndpoint(directions, self.secret, self._settings)
        self.place = self._far.place

    def dial(self) -> list[socket.socket]:
        return self._near.dial() or (self._far.dial() if self._far else [])
