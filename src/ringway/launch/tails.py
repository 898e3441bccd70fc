"""Remembers the end of each rank's stderr, to show it again if it turns out to matter."""

from ringway.control.messages import Who
from ringway.launch.messages import STDERR, Output

MAX_LINES = 30
_MAX_BYTES = 8192
_TRACEBACK = b"Traceback (most recent call last):"


class Tails:
    def __init__(self) -> None:
        self._stderr: dict[Who, bytes] = {}
        self._last_writer: tuple[Who, int] | None = None
        self._run_length = 0  # the bytes that it has written since anybody else did

    def add(self, output: Output) -> None:
        if not output.data:
            return
        who = (output.rank, output.incarnation)
        if self._last_writer != (who, output.stream):
            self._last_writer, self._run_length = (who, output.stream), 0
        self._run_length += len(output.data)
        if output.stream == STDERR:
            kept = self._stderr.get(who, b"")
            self._stderr[who] = (kept + output.data)[-_MAX_BYTES:]

    def buried(self, rank: int, incarnation: int = 0) -> list[str]:
        """The last lines of a rank's stderr; none if they are the last output anyway."""
        tail = b"\n".join(self._stderr.get((rank, incarnation), b"").split(b"\n")[-MAX_LINES - 1 :])
        tail = tail[max(0, tail.find(_TRACEBACK)) :]
        if self._last_writer == ((rank, incarnation), STDERR) and self._run_length >= len(tail):
            return []
        text = tail.decode(errors="replace").rstrip()
        # Of a progress bar, only what was drawn last.
        return [line.rstrip().rpartition("\r")[2] for line in text.split("\n")] if text else []
