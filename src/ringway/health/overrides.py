"""The states that operators have forced, kept across restarts.

Each device has a file that is replaced whole, so that writers need no lock. Each host has a
folder, since several may share one home.
"""

import os
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from ringway.files import FileError, blaming, read_text, state_dir
from ringway.health.status import State
from ringway.settings import STATE_VARIABLE
from ringway.text import printable
from ringway.units import MiB

FORMAT = 1
_LIMIT = MiB


class Override(msgspec.Struct, frozen=True):
    state: State | None  # None lifts it. The file stays, to tell the monitors that are running
    reason: str = ""
    time: float = 0.0
    format: int = FORMAT


def read_overrides(environ: Mapping[str, str]) -> dict[str, Override]:
    """By device id."""
    try:
        paths = list(_folder(environ).glob("*.json"))
    except OSError:  # with no home, nothing can have been written
        return {}
    return {unquote(path.stem): _read(path) for path in paths}


def write_override(environ: Mapping[str, str], device: str, order: Override) -> None:
    folder = _folder(environ)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".draft")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(msgspec.json.encode(order) + b"\n")
            file.flush()
            os.fchmod(descriptor, 0o644)  # the folder decides who may see it
            os.fsync(descriptor)
        Path(draft).replace(folder / f"{quote(device, safe='')}.json")
    finally:
        Path(draft).unlink(missing_ok=True)


def _folder(environ: Mapping[str, str]) -> Path:
    home = environ.get(STATE_VARIABLE) or state_dir()
    return Path(home, "health", quote(socket.gethostname(), safe=""))


def _read(path: Path) -> Override:
    """A file that cannot be understood may be a drain, so it counts as one."""
    try:
        with blaming(path):
            order = msgspec.json.decode(read_text(path, _LIMIT), type=Override)
    except FileError as error:
        return Override(State.FAILED, f"held back by {error}")
    except msgspec.DecodeError as error:  # before msgspec made it a ValueError
        return Override(State.FAILED, f"held back by {printable(path)}: {printable(error)}")
    if order.format != FORMAT:
        return Override(State.FAILED, f"held back by {path}: format {order.format} is not {FORMAT}")
    return msgspec.structs.replace(order, reason=printable(order.reason))  # events are one line
