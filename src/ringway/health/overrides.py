"""Stores the states that operators have forced, so that they outlast restarts.

Each device has a file that is replaced atomically, so that writers need no lock. Each host has a
folder, since several hosts may share one home folder.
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
    """A state that an operator has forced. The names of the fields are stored on disk."""

    state: State | None  # None lifts it; the file stays, so that running monitors notice
    reason: str = ""
    time: float = 0.0
    format: int = FORMAT


def read_overrides(environ: Mapping[str, str]) -> dict[str, Override]:
    """Return this host's overrides by device id."""
    try:
        paths = list(_folder(environ).glob("*.json"))
    except OSError:  # with no state folder, nothing can have been written
        return {}
    return {unquote(path.stem): _read(path) for path in paths}


def write_override(environ: Mapping[str, str], device: str, override: Override) -> None:
    """Replace a device's override atomically."""
    folder = _folder(environ)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".draft")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(msgspec.json.encode(override) + b"\n")
            file.flush()
            os.fchmod(descriptor, 0o644)  # the folder decides who may see it
            os.fsync(descriptor)
        Path(temporary).replace(folder / f"{quote(device, safe='')}.json")
    finally:
        Path(temporary).unlink(missing_ok=True)


def _folder(environ: Mapping[str, str]) -> Path:
    state = environ.get(STATE_VARIABLE) or state_dir()
    return Path(state, "health", quote(socket.gethostname(), safe=""))


def _read(path: Path) -> Override:
    """Read an override. A file that cannot be parsed may be a drain, so it counts as one."""
    try:
        with blaming(path):
            override = msgspec.json.decode(read_text(path, _LIMIT), type=Override)
    except FileError as error:
        return Override(State.FAILED, f"held back by {error}")
    except msgspec.DecodeError as error:  # in older msgspec, this is no ValueError
        return Override(State.FAILED, f"held back by {printable(path)}: {printable(error)}")
    if override.format != FORMAT:
        return Override(
            State.FAILED, f"held back by {path}: format {override.format} is not {FORMAT}"
        )
    return msgspec.structs.replace(
        override, reason=printable(override.reason)
    )  # for one-line events
