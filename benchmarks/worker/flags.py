"""Aligns the ranks and measures the distance between their cores, the same for every library."""

import ctypes
import mmap
import os
import subprocess
from functools import partial
from pathlib import Path

from benchmarks import PEERS_FOLDER, BenchmarkError

SOURCE = Path(__file__).with_suffix(".cpp")
LIBRARY = PEERS_FOLDER / "flags.so"
FLAG_BYTES = 128


def build() -> None:
    if LIBRARY.exists() and LIBRARY.stat().st_mtime >= SOURCE.stat().st_mtime:
        return
    LIBRARY.parent.mkdir(exist_ok=True)
    compiler = os.environ.get("CXX", "c++").split()
    try:
        subprocess.run([*compiler, "-O2", "-shared", "-fPIC", SOURCE, "-o", LIBRARY], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchmarkError(f"could not compile {SOURCE.name}: {error}") from error


class Flags:
    """The shared flags of flags.cpp. `sync` is a barrier."""

    def __init__(self, path: Path, rank: int, size: int, *, oversubscribed: bool) -> None:
        with path.open("a+b") as file:
            file.truncate(size * FLAG_BYTES)
            flags = (ctypes.c_char * (size * FLAG_BYTES)).from_buffer(mmap.mmap(file.fileno(), 0))
        native = ctypes.PyDLL(str(LIBRARY))
        native.exchange.restype = ctypes.c_double
        spins = 0 if oversubscribed else 1_000_000
        self.sync = partial(native.sync_ranks, flags, rank, size, spins)
        self._exchange = partial(native.exchange, flags, rank, 100, spins)
        self._on_two_cores = size == 2 and not oversubscribed

    def exchange_seconds(self) -> float | None:
        """Return how long a flag takes from one rank to the other, if each has its own core."""
        if not self._on_two_cores:
            return None
        self.sync()
        return float(min(self._exchange() for _ in range(3)))
