"""An owner of a backend that tests steer through its standard input, and a program to carry."""

import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

PATIENCE = 90  # seconds; only a failing test waits that long


def install(site):
    """Put the program in a folder that is on the nodes' PYTHONPATH."""
    site.mkdir(exist_ok=True)
    if not (link := site / Path(__file__).name).exists():
        link.symlink_to(__file__)


class Owner:
    """`wish` has the fields of a Gang; with none, it is for every node."""

    def __init__(self, lab, engine, env, enter=(), silence=30, **wish):
        command = [*enter, sys.executable, "-P", __file__, json.dumps([engine, wish, silence])]
        self.process = lab.popen(command, env, stdin=subprocess.PIPE, bufsize=0)

    def next(self):
        """The next event, as a dict with its "kind"."""
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "no event came"
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def expect(self, kind):
        while (event := self.next())["kind"] == "Notice" and kind != "Notice":
            pass
        assert event["kind"] == kind, event
        return event

    def ask(self, node, expression):
        """Have the program on that node evaluate it."""
        self.order(node, expression)
        return self.expect("Answer")["value"]

    def order(self, node, expression):
        self.process.stdin.write(json.dumps([node["id"], expression]).encode() + b"\n")

    def close(self):
        """Returns what the owner has written to its standard error."""
        errors = self.process.communicate(timeout=PATIENCE)[1]
        assert self.process.returncode == 0, errors
        return errors.decode()


def main():
    """The carried program."""
    with socket.socket(fileno=0) as owner, owner.makefile() as orders:
        for order in orders:
            owner.sendall(json.dumps(eval(order)).encode() + b"\n")


def _tell(kind, **facts):
    print(json.dumps({"kind": kind, **facts}), flush=True)


def _own(engine, wish, silence):
    from ringway.launch.backends import client

    wish = client.Gang(**wish) if wish else client.EveryNode()
    streams = {}
    with client.BackendClient(engine, "backend_owner", wish, node_timeout=silence) as backend:
        while True:
            if backend in select.select([backend, 0], [], [])[0]:
                for event in backend.receive():
                    if isinstance(event, client.NodesReady):
                        streams |= {node.id: node.socket for node in event.nodes}
                        _tell("NodesReady", nodes=[vars(n) | {"socket": None} for n in event.nodes])
                    else:
                        fields = {name: getattr(event, name) for name in event.__struct_fields__}
                        _tell(type(event).__name__, **fields)
            elif order := os.read(0, 1 << 16):
                node, expression = json.loads(order)
                streams[node].sendall(expression.encode() + b"\n")
                with streams[node].makefile() as answers:
                    _tell("Answer", value=json.loads(answers.readline() or "null"))
            else:
                return


if __name__ == "__main__":
    from ringway.launch.backends.client import BackendError

    try:
        _own(*json.loads(sys.argv[1]))
    except BackendError as error:
        _tell("Error", text=str(error))
