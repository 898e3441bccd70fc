"""Which process owns the rank that a family of processes has in its variables.

A launcher's variables pass through wrappers, such as a shell, to the rank, and on to its children.
The first process on that way to import ringway is the rank. It says so in one more variable, which
its children inherit. `import ringway` runs this file, so it loads as little as it can.
"""

import os
import sys
from collections.abc import Mapping

from ringway.control.launchers import CONVENTIONS, RINGWAY, TORCH_ENV

_VARIABLE = "RINGWAY_JOINED"  # settings.py, which has these two names, is slow to import
ADDRESS = "RINGWAY_ADDRESS"
ASSIGNABLE = (TORCH_ENV.rank, RINGWAY.rank)  # the rank variables that programs set themselves
_JOINED = "joined"
_NAMES = {ADDRESS, *(name for convention in CONVENTIONS for name in convention.place)}


class Claim:
    """Its text is a process id, that process's state, and a NAME=value for each of its variables.

    The state is "joined", or until then the name of the socket of its `_Watch`.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.pid, self._state, *self._variables = f"{text} ".split(" ")
        self.joined = self._state == _JOINED

    def covers(self, place: Mapping[str, str]) -> bool:
        """Whether the claimant had these values. An empty one stands for an unset variable."""
        had = dict(word.partition("=")[::2] for word in self._variables)
        return all(had.get(name, "") == _word(value) for name, value in place.items())

    def defer(self, process: str) -> bool:
        """Tell the claimant that the process with this description has left the rank to it.

        Returns False if the claimant no longer listens, as after its `init`.
        """
        import socket

        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect(f"\0{self._state}")
                connection.send(os.fsencode(process))
        except OSError as error:  # or it has heard from other children
            return not isinstance(error, ConnectionRefusedError)
        return True


class _Watch:
    """Fails a claimant at exit if a child has left the rank to it, and it has never joined."""

    def __init__(self) -> None:
        import _socket
        import atexit

        self.name = f"ringway-claim-{os.urandom(8).hex()}"
        self._listener = _socket.socket(_socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(1)
        self._listener.setblocking(False)
        atexit.register(self._check)

    def close(self) -> None:
        self._listener.close()

    def _check(self) -> None:
        import select

        if self._listener.fileno() < 0:
            return
        if workers := sys.modules.get("multiprocessing.util"):
            workers._exit_function()  # waits for them; its own turn at exit may come after ours
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        if [event for _, event in waiting.poll(0)] == [select.POLLIN]:
            self._report()
        self.close()

    def _report(self) -> None:
        import socket

        from ringway import _engine
        from ringway.comm.bootstrap import ancestry
        from ringway.control import unix

        with socket.socket(fileno=self._listener.detach()) as listener:
            if (connection := unix.accept(listener)) is None:
                return
        with connection:
            child = os.fsdecode(connection.recv(4096))
        print(
            f"ringway: {child} ran as a world of one, and not as a rank of the job. Its ancestor, "
            f"{ancestry.describe(os.getpid())}, had claimed the rank by importing ringway, but "
            f"never called init(). If that is only a wrapper, remove {_VARIABLE} from the "
            "variables that it passes on.",
            file=sys.stderr,
        )
        _engine.fail_at_exit()


class _Inherited(bytes):
    """A value in `os.environ` that this process has not assigned."""


_values: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
_watch: _Watch | None = None
ancestors_claim: Claim | None = None
has_joined = False
importer = os.getpid()  # a fork's ancestor, if that had imported ringway


def stake() -> None:
    """Claim the rank in this process's variables, unless an ancestor has claimed it."""
    global _watch
    _note_inheritance()
    os.register_at_fork(after_in_child=_note_inheritance)
    if (place := _place()) and not (ancestors_claim and ancestors_claim.covers(place)):
        try:
            _watch = _Watch()
        except OSError:  # `init` will meet the same limit, and name it
            return
        _publish(_watch.name, place)


def confirm(address: str) -> None:
    """Record that this process joins, with the variables that it has now, and at that address."""
    global has_joined
    has_joined = True
    if _watch is not None:
        _watch.close()
    if place := _place() | ({ADDRESS: address} if address else {}):
        _publish(_JOINED, place)


def withdraw() -> None:
    """Give up this process's claim, since it is a world of one."""
    if _watch is not None:
        _watch.close()
    if Claim(os.environ.get(_VARIABLE, "")).pid == str(os.getpid()) and not has_joined:
        del os.environ[_VARIABLE]
        if ancestors_claim:
            os.environ[_VARIABLE] = ancestors_claim.text


def was_assigned(name: str) -> bool:
    """Whether this process has set that rank variable itself, even to the value that it had."""
    return not isinstance(_values.get(name.encode(), _Inherited()), _Inherited)


def _note_inheritance() -> None:
    global ancestors_claim, has_joined
    has_joined = False
    if _watch is not None:
        _watch.close()
    if (text := os.environ.get(_VARIABLE)) and Claim(text).pid != str(os.getpid()):
        ancestors_claim = Claim(text)
    for name in map(os.fsencode, ASSIGNABLE):
        if name in _values:
            _values[name] = _Inherited(_values[name])


def _place() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(_NAMES.intersection(os.environ))}


def _publish(state: str, place: Mapping[str, str]) -> None:
    words = [f"{name}={_word(value)}" for name, value in place.items()]
    os.environ[_VARIABLE] = " ".join([str(os.getpid()), state, *words])


def _word(value: str) -> str:
    return "".join(value.split())[-200:]  # TF_CONFIG lists a whole cluster before the task
