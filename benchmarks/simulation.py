"""Compares the simulator with SimGrid on the same flows, and times it at scale, in CPU time."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks import ROOT, BenchmarkError, rounds
from benchmarks.results import Result, Row, Verdict, at_least
from ringway.simulate import Simulation
from ringway.units import GiB, KiB, MiB

SYSTEM_PYTHON = "/usr/bin/python3"
TOLERANCE = 1e-6
_BANDWIDTH = 12.5e9
_LATENCY = 2e-6

# The peak that wait4 gives is never below that of the process that started the command.
_RINGWAY_WITH_PEAK = """
import sys
from ringway.cli import main
try:
    main()
finally:
    sys.stderr.write(open("/proc/self/status").read())
"""

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Case:
    """A network and its flows, in a form that both simulators read."""

    bandwidths: list[float]  # of the links
    paths: list[list[int]]
    path_of: list[int]  # this and the next three have an entry for each flow
    sizes: list[int]
    starts: list[float]
    latency: list[float]
    chain: int = 1  # flows run one after another in chains of this length
    unshared: tuple[int, ...] = ()


def on_a_star(hosts: int, sources, targets, sizes, starts, chain: int = 1) -> Case:
    """Return a case in which each host has a link to one switch, and a link from it."""
    pairs, path_of = np.unique(np.stack([sources, targets + hosts]), axis=1, return_inverse=True)
    columns = (np.broadcast_to(c, len(sources)).tolist() for c in (sizes, starts, _LATENCY))
    return Case([_BANDWIDTH] * 2 * hosts, pairs.T.tolist(), path_of.tolist(), *columns, chain)


def ring_allreduce(hosts: int) -> Case:
    """Return the flows of a ring allreduce, in which each block goes twice round the ring."""
    hops = 2 * (hosts - 1)
    sources = np.add.outer(np.arange(hosts), np.arange(hops)).ravel() % hosts
    return on_a_star(hosts, sources, (sources + 1) % hosts, GiB // hosts, 0.0, hops)


def random_flows(count: int, over_seconds: float, hosts: int = 128) -> Case:
    random = np.random.default_rng(0)
    sources = random.integers(hosts, size=count)
    targets = (sources + random.integers(1, hosts, count)) % hosts
    sizes = random.integers(MiB, 64 * MiB, count)
    return on_a_star(hosts, sources, targets, sizes, random.uniform(0, over_seconds, count))


def in_ringway(case: Case) -> tuple[Times, float]:
    """Return the finish times, and how long it took to find them."""
    began = time.process_time()
    simulation = Simulation()
    links = [
        simulation.add_link(str(number), bandwidth, shared=number not in case.unshared)
        for number, bandwidth in enumerate(case.bandwidths)
    ]
    followers = np.flatnonzero(np.arange(len(case.sizes)) % case.chain)
    simulation.add_flows(
        case.sizes,
        [[links[number] for number in path] for path in case.paths],
        case.path_of,
        start=case.starts,
        latency=case.latency,
        after=(followers, followers - 1),
    )
    simulation.run()
    return simulation.finishes(), time.process_time() - began


def has_simgrid() -> bool:
    command = [SYSTEM_PYTHON, "-I", "-c", "import simgrid"]
    return os.access(SYSTEM_PYTHON, os.X_OK) and not _run(command).returncode


def in_simgrid(case: Case) -> tuple[Times, float]:
    command = [SYSTEM_PYTHON, "-I", str(ROOT / "benchmarks/worker/in_simgrid.py")]
    done = _run(command, json.dumps(vars(case)))
    if done.returncode != 0:
        raise BenchmarkError(f"SimGrid failed: {done.stderr[-500:]}")
    reply = json.loads(done.stdout)
    return np.array(reply["finishes"], np.float64), reply["seconds"]


def _run(command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=text, capture_output=True, text=True)


def beside_simgrid(count: int) -> Result:
    if not has_simgrid():
        raise BenchmarkError("SimGrid is missing: apt-get install python3-simgrid")
    cases = {
        "ring allreduce, 256 hosts": (ring_allreduce(256), 5),
        "10,000 flows together": (random_flows(10_000, 0), 5),
        "10,000 flows over 1 s": (random_flows(10_000, 1), 1),
    }
    entrants: dict[str, Callable[[Case], tuple[Times, float]]] = {
        "ringway": in_ringway,
        "SimGrid": in_simgrid,
    }
    rows, verdicts = [], []
    for label, (case, target) in cases.items():
        row, finishes = Row(label, {name: [] for name in entrants}), {}
        for _, name in rounds.alternate(list(entrants), count):
            finishes[name], seconds = entrants[name](case)
            row.values[name].append(seconds)
        error = np.max(np.abs(finishes["ringway"] / finishes["SimGrid"] - 1))
        if not error <= TOLERANCE:
            raise BenchmarkError(f"{label}: a finish time differs from SimGrid's by {error:.1e}")
        rows.append(row)
        verdicts.append(at_least("ringway", label, row.ratio("ringway", ["SimGrid"]), target))
    title = f"Simulating flows on a star; finish times agree to {TOLERANCE:g}"
    return Result(title, "ms", rows, ["ringway"], ["SimGrid"], verdicts)


def at_scale(count: int) -> Result:
    rows = [
        Row(
            f"{10_000 * seconds:,} flows over {seconds} s",
            {"ringway": [in_ringway(case)[1] for _ in range(count)]},
        )
        for seconds in (1, 10)
        for case in [random_flows(10_000 * seconds, seconds)]
    ]
    growth = rows[1].median("ringway") / rows[0].median("ringway")
    times, peaks = zip(*(_allreduce_on_1024_gpus() for _ in range(count)), strict=True)
    rows.append(Row("allreduce on 1,024 GPUs, wall time", {"ringway": list(times)}))
    seconds, peak = rows[-1].median("ringway"), max(peaks) / GiB
    verdicts = [
        Verdict("ringway", "cost of ten times the flows", growth, "at most 15", growth <= 15),
        Verdict("ringway", "seconds for 1,024 GPUs", seconds, "under 10", seconds < 10),
        Verdict("ringway", "GiB for 1,024 GPUs", peak, "under 1", peak < 1),
    ]
    return Result("Simulating at scale", "ms", rows, ["ringway"], [], verdicts)


def _allreduce_on_1024_gpus() -> tuple[float, int]:
    """Return the whole command's time, and its peak memory."""
    arguments = "simulate collective allreduce --topology dgx-h100 --nodes 128 --size 1GiB --json"
    command = [sys.executable, "-c", _RINGWAY_WITH_PEAK, *arguments.split()]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - began
    if done.returncode != 0 or not json.loads(done.stdout)["results"]:
        raise BenchmarkError(f"`ringway {arguments}` failed: {done.stderr}")
    return seconds, int(done.stderr.partition("VmHWM:")[2].split()[0]) * KiB
