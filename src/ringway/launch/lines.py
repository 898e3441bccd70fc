"""Merges what many ranks write into whole, tagged lines. It reads no clock and does no I/O.

Most text ends in a newline soon, and is passed on then. Prompts and progress bars do not, so after
a pause an unfinished line is shown as far as it goes, and is then the *open* line. Other output
waits a while for the open line to end, and only then breaks it.
"""

import re
from dataclasses import dataclass, field

PAUSE = 0.1  # seconds after which an unfinished line is shown
OPEN_LINE_TIMEOUT = 2.0  # seconds for which an open line may hold up other output
MAX_WAITING = 16 << 20  # bytes that may wait, over all ranks

# A tag goes after a newline or a carriage return, unless what follows only moves the cursor again.
_TAG_PLACES = re.compile(rb"(?<=\n)(?=[^\r]|\r\n)|(?<=\r)(?=[^\r\n])")


@dataclass(eq=False)
class Source:
    """One stream of one rank."""

    tag: bytes
    text: bytearray = field(default_factory=bytearray)  # not shown yet
    whole: int = 0  # how much of `text` is whole lines
    since: float = 0.0  # when the unfinished rest began
    ended: bool = False


class Lines:
    """The text for one file or terminal. `add` what arrives, then `take` what is to be written."""

    def __init__(self) -> None:
        self._waiting: dict[Source, None] = {}  # those with text, in order of arrival
        self._open: Source | None = None
        self._opened_at = 0.0
        self._redrawn = False  # the open line is a progress bar
        self._last_byte = b"\n"
        self._ready: list[bytes] = []

    @property
    def has_waiting(self) -> bool:
        """Whether a later `take` may return text even if nothing is added."""
        return bool(self._waiting)

    def add(self, source: Source, data: bytes, now: float) -> None:
        """Add what a source has written. Empty data means that the source has ended."""
        if not data:
            source.ended = True
            return
        whole = data.rfind(b"\n") + 1
        if whole or len(source.text) == source.whole:
            source.since = now
        if whole:
            source.whole = len(source.text) + whole
        source.text += data
        self._waiting[source] = None

    def take(self, now: float) -> bytes:
        """Remove and return the text that is due to be written."""
        if self._open in self._waiting:
            self._show(self._open, self._open.text.find(b"\n") + 1 or len(self._open.text), now)

        overfull = sum(len(source.text) for source in self._waiting) > MAX_WAITING
        for source in list(self._waiting):
            # A progress bar will be drawn again, so nothing is lost by breaking it.
            if source.whole and (overfull or self._redrawn or self._is_free(now)):
                self._show(source, source.whole, now)
        for source in list(self._waiting):
            due = source.ended or now - source.since >= PAUSE
            if overfull or (due and self._is_free(now)):
                self._show(source, len(source.text), now)
        return self._take_ready()

    def finish(self, *, newline: bool) -> bytes:
        """Return all text that is left. With `newline`, the last line is ended too."""
        for source in list(self._waiting):
            self._show(source, len(source.text), 0)
        if newline:
            self._break_line()
        return self._take_ready()

    def _is_free(self, now: float) -> bool:
        """Whether no open line holds up other output."""
        return self._open is None or self._open.ended or now - self._opened_at >= OPEN_LINE_TIMEOUT

    def _show(self, source: Source, length: int, now: float) -> None:
        text = bytes(source.text[:length])
        del source.text[:length]
        source.whole = max(0, source.whole - length)
        if not source.text:
            del self._waiting[source]

        if self._open is not source:
            self._break_line()
            self._opened_at = now
        self._ready.append(_tagged(text, source.tag, after=self._last_byte))
        self._last_byte = text[-1:]
        self._open = None if text.endswith(b"\n") else source
        self._redrawn = self._open is not None and (self._redrawn or b"\r" in text)

    def _break_line(self) -> None:
        if self._open is not None:
            self._ready.append(b"\n")
            self._open, self._redrawn, self._last_byte = None, False, b"\n"

    def _take_ready(self) -> bytes:
        ready, self._ready = self._ready, []
        return b"".join(ready)


def _tagged(text: bytes, tag: bytes, *, after: bytes) -> bytes:
    """Put the tag at the start of each line of `text`. `after` is the byte that was shown last."""
    if not tag:
        return text
    text = after + text
    if b"\r" in text:
        return _TAG_PLACES.sub(tag, text)[1:]
    return text[:-1].replace(b"\n", b"\n" + tag)[1:] + text[-1:]  # the same, many times faster
