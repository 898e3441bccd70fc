"""Compares ringway with Open MPI, MPICH, Intel MPI and Gloo. See `python -m benchmarks --help`.

The time that two cores take to exchange a cache line can change severalfold from one moment to
the next, most of all on a virtual machine. So every library's job stays alive, blocked in the
kernel, and the libraries take turns of a few milliseconds. What counts is the median of the rounds'
ratios to the fastest peer.

A new suite is an entry in `suites.py`. A new library, or another transport of an old one, is a
function in `libraries.py` and, if its calls are spelt differently, one in `worker/adapters.py`.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PEERS_FOLDER = ROOT / ".peers"


class BenchmarkError(Exception):
    """A library could not be installed, failed, or gave a wrong result."""
