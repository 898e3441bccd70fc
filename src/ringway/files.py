"""Reads the files that users give us, and finds the folder for ringway's own state."""

import codecs
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ringway.text import printable
from ringway.units import format_size

_LONGEST_CAUSE = 500  # characters
_FENCE = re.compile(r"\s*```[\w-]* *\n")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_BOMS = {  # UTF-32 comes first, since its little-endian mark begins with that of UTF-16
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "UTF-8": (codecs.BOM_UTF8,),
}


class FileError(ValueError):
    """A file that cannot be used. Its text is "path, line N: cause", or "path: cause"."""

    def __init__(self, path: str | os.PathLike[str], cause: str, line: int | None = None) -> None:
        super().__init__(os.fspath(path), cause, line)
        self.path, self.cause, self.line = os.fspath(path), cause, line

    def __str__(self) -> str:
        where = "standard input" if self.path == "-" else self.path
        line = "" if self.line is None else f", line {self.line}"
        # A cause may quote the file, at any length and with any control codes.
        cause = self.cause[:_LONGEST_CAUSE] + "..." * (len(self.cause) > _LONGEST_CAUSE)
        return printable(f"{where}{line}: {cause}")


def read_text(path: str | os.PathLike[str], limit: int) -> str:
    """Return the text of a file, with "\\n" for line ends. "-" is standard input.

    The encoding may be UTF-8, UTF-16 or UTF-32 with a byte order mark, Windows-1252 or Latin-1.
    Nothing is decompressed, so the limit holds for what is parsed.

    Raises:
        FileError: The file cannot be read, is not text, or has more than `limit` bytes.
    """
    from charset_normalizer import from_bytes

    try:
        data = _read(path, limit)
    except OSError as error:
        raise FileError(path, (error.strerror or str(error)).lower()) from None
    if data is None or len(data) > limit:
        raise FileError(path, f"the file is larger than the limit of {format_size(limit)}")
    # Tables and logs are no prose, and judged as prose even valid UTF-8 can lose to a code page.
    # With a sample of one byte and no threshold, the first encoding that decodes it all wins.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None or not match.encoding.startswith("utf"):
        _refuse_damaged_unicode(path, data)
    if match is None or "\0" in (text := str(match)):
        raise FileError(path, "this is not a text file; unpack it, or save it as UTF-8")
    return _without_fence(_with_newlines(text))


def _refuse_damaged_unicode(path: str | os.PathLike[str], data: bytes) -> None:
    """Raise FileError for damaged Unicode, which a code page would garble.

    Data counts as Unicode if it has a byte order mark, or at least as many valid UTF-8 letters as
    invalid bytes.
    """
    from_bom = next((name for name, boms in _BOMS.items() if data.startswith(boms)), None)
    encoding = from_bom or "UTF-8"
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode(encoding, "replace")
        not_ascii = len(text) - len(text.encode("ascii", "ignore"))
        if from_bom or ("\0" not in text and 2 * text.count("\ufffd") <= not_ascii):
            line = _with_newlines(data[: error.start].decode(encoding)).count("\n") + 1
            cause = (
                f"the byte {data[error.start]:#04x} is not {encoding}, unlike other text in the "
                "file; correct it, and save the file as UTF-8"
            )
            raise FileError(path, cause, line) from None


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _without_fence(text: str) -> str:
    """Remove a Markdown code fence around the text. The lines keep their numbers."""
    opening = _FENCE.match(text)
    if opening is None or not (body := text[opening.end() :].rstrip()).endswith("\n```"):
        return text
    return "\n" * opening[0].count("\n") + body.removesuffix("```")


def _read(path: str | os.PathLike[str], limit: int) -> bytes | None:
    """Return up to `limit` + 1 bytes, or None if the file's size is known to be above `limit`."""
    if os.fspath(path) != "-":
        with Path(path).open("rb") as file:
            return None if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
    if sys.stdin is None:
        raise OSError("it is closed")
    return sys.stdin.buffer.read(limit + 1)


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn errors from parsing a file, or from checking its values, into a FileError."""
    from json import JSONDecodeError

    try:
        yield
    except FileError:
        raise
    except JSONDecodeError as error:
        cause = f"this is not JSON: {error.msg.lower().removesuffix(' at')} at column {error.colno}"
        raise FileError(path, cause, error.lineno) from None
    except RecursionError:
        raise FileError(path, "the file is nested too deeply") from None
    except (ValueError, OverflowError) as error:
        # Drop Python's advice on very long integers, which is meant for programmers.
        raise FileError(path, str(error).partition("; use sys.")[0]) from None


def state_dir() -> Path:
    """Return the folder for lasting state. A missing one is created for this user alone."""
    import platformdirs

    folder = Path(os.environ.get("RINGWAY_STATE_DIR") or platformdirs.user_state_dir("ringway"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
