"""Reading the files that users hand us, and where we keep our own."""

import codecs
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ringway.text import printable
from ringway.units import format_size

_LONGEST_CAUSE = 500  # characters


class FileError(ValueError):
    """A file that cannot be used. Reads "path, line N: cause", or "path: cause"."""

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
    """The text of a file of at most `limit` bytes, with "\\n" for line ends. "-" is standard input.

    It is UTF-8, or UTF-16 with a byte order mark. Bytes that are neither, such as a Latin-1 accent
    in a comment, read as U+FFFD. Nothing is unpacked, so the limit holds for what is parsed.
    """
    try:
        data = _read(path, limit)
    except OSError as error:
        raise FileError(path, (error.strerror or str(error)).lower()) from None
    if data is None or len(data) > limit:
        raise FileError(path, f"the file is larger than the limit of {format_size(limit)}")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise FileError(path, "this is not a text file; unpack it, or save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read(path: str | os.PathLike[str], limit: int) -> bytes | None:
    """None if its size is known to be too large. A stream is read to one byte past the limit."""
    if os.fspath(path) != "-":
        with Path(path).open("rb") as file:
            return None if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
    if sys.stdin is None:
        raise OSError("it is closed")
    return sys.stdin.buffer.read(limit + 1)


@contextmanager
def blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put this around the parsing of a file and the checks of its values, to get a FileError."""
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
        # Python's advice on endless numbers is for programmers.
        raise FileError(path, str(error).partition("; use sys.")[0]) from None


def state_dir() -> Path:
    """The folder for what must outlast a process, made for this user alone if it is missing."""
    import platformdirs

    folder = Path(os.environ.get("RINGWAY_STATE_DIR") or platformdirs.user_state_dir("ringway"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
