"""One look at a host, with all that a choice among its GPUs needs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringway.health.monitor import Monitor
from ringway.health.status import Status
from ringway.settings import Settings


class Survey(NamedTuple):
    host: Status
    gpus: list[Status]  # in CUDA's order
    bandwidths: NDArray[np.float64]  # between the GPUs; 0 where no link is known
    cpus: list[tuple[int, ...]]  # for each GPU, the CPUs that are nearest, if known
    visible: str | None = None  # CUDA_VISIBLE_DEVICES


def survey(environ: Mapping[str, str], settings: Settings) -> Survey:
    monitor = Monitor(environ, settings)
    try:
        return survey_with(monitor, environ)
    finally:
        monitor.stop()


def survey_with(monitor: Monitor, environ: Mapping[str, str]) -> Survey:
    """For one who goes on watching: the monitor keeps its readers and what it has found."""
    *gpus, host = monitor.check()
    topology = monitor.topology() if gpus else None

    # By UUID, since a card may have come or gone between the two looks.
    wired = {gpu.uuid: gpu for gpu in topology.gpus} if topology else {}
    known = [place for place, gpu in enumerate(gpus) if gpu.id in wired]
    bandwidths = np.zeros((len(gpus), len(gpus)))
    if topology and known:
        bandwidths[np.ix_(known, known)] = topology.bandwidths(wired[gpus[k].id] for k in known)
    cpus = [wired[gpu.id].cpus if gpu.id in wired else () for gpu in gpus]
    return Survey(host, gpus, bandwidths, cpus, environ.get("CUDA_VISIBLE_DEVICES"))
