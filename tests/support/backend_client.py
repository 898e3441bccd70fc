"""A backend's client that tests control through its standard input, and a program for its nodes."""

import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

TIMEOUT = 90  # seconds; only a failing test waits that long


def install(site):
    """Put the program in a folder that is on the nodes' PYTHONPATH."""
    site.mkdir(exist_ok=True)
    if not (link := site / Path(__file__).name).exists():
        link.symlink_to(__file__)


class ClientProcess:
    """Runs a `BackendClient` in a process. `wanted` are the fields of a `Gang`, or none for all."""

    def __init__(self, lab, name, env, enter=(), node_timeout=30, **wanted):
        command = [*enter, sys.executable, "-P", __file__, json.dumps([name, wanted, node_timeout])]
        self.process = lab.popen(command, env, stdin=subprocess.PIPE, bufsize=0)

    def next(self):
        """Return the next event, as a dict with its "kind"."""
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "no event came"
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def expect(self, kind):
        while (event := self.next())["kind"] == "Notice" and kind != "Notice":
            pass
        assert event["kind"] == kind, event
        return event

    def ask(self, node, expression):
        """Have the program on that node evaluate the expression, and return the value."""
        self.process.stdin.write(json.dumps([node["id"], expression]).encode() + b"\n")
        return self.expect("Answer")["value"]

    def close(self):
        """Close the client, and return what it has written to its standard error."""
        errors = self.process.communicate(timeout=TIMEOUT)[1]
        assert self.process.returncode == 0, errors
        return errors.decode()


def main():
    """The program of the nodes, which evaluates each line that it gets."""
    with socket.socket(fileno=0) as stream, stream.makefile() as lines:
        for line in lines:
            stream.sendall(json.dumps(eval(line)).encode() + b"\n")


def _emit(kind, **facts):
    print(json.dumps({"kind": kind, **facts}), flush=True)


def _run_client(name, wanted, node_timeout):
    from ringway.launch.backends import client, messages

    wanted = messages.Gang(**wanted) if wanted else messages.EveryNode()
    streams = {}
    with client.BackendClient(name, "backend_client", wanted, node_timeout=node_timeout) as backend:
        while True:
            if backend in select.select([backend, 0], [], [])[0]:
                for event in backend.receive():
                    if isinstance(event, client.NodesReady):
                        streams |= {node.id: node.socket for node in event.nodes}
                        _emit("NodesReady", nodes=[vars(n) | {"socket": None} for n in event.nodes])
                    else:
                        fields = {name: getattr(event, name) for name in event.__struct_fields__}
                        _emit(type(event).__name__, **fields)
            elif line := os.read(0, 1 << 16):
                node, expression = json.loads(line)
                streams[node].sendall(expression.encode() + b"\n")
                with streams[node].makefile() as answers:
                    _emit("Answer", value=json.loads(answers.readline() or "null"))
            else:
                return


if __name__ == "__main__":
    from ringway.launch.backends.messages import BackendError

    try:
        _run_client(*json.loads(sys.argv[1]))
    except BackendError as error:
        _emit("Error", text=str(error))
