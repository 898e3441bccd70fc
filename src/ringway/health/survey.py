"""One snapshot of a host, with all that is needed to choose among its GPUs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringway.health.monitor import Monitor
from ringway.health.status import Status
from ringway.settings import Settings


class Survey(NamedTuple):
    """The health of a host and its GPUs, and how the GPUs are linked."""

    host: Status
    gpus: list[Status]  # in CUDA's order
    bandwidths: NDArray[np.float64]  # between the GPUs; 0 where no link is known
    cpus: list[tuple[int, ...]]  # for each GPU, the CPUs that are nearest, if known
    visible: str | None = None  # CUDA_VISIBLE_DEVICES


def survey(environ: Mapping[str, str], settings: Settings) -> Survey:
    """Check the host once, with a temporary monitor."""
    monitor = Monitor(environ, settings)
    try:
        return survey_with(monitor, environ)
    finally:
        monitor.stop()


def survey_with(monitor: Monitor, environ: Mapping[str, str]) -> Survey:
    """Survey the host as of the last check of the caller's monitor, which keeps running."""
    *gpus, host = monitor.devices()
    topology = monitor.topology() if gpus else None

    # Match by UUID, since a GPU may have come or gone between the check and the discovery.
    by_uuid = {gpu.uuid: gpu for gpu in topology.gpus} if topology else {}
    known = [index for index, gpu in enumerate(gpus) if gpu.id in by_uuid]
    bandwidths = np.zeros((len(gpus), len(gpus)))
    if topology and known:
        bandwidths[np.ix_(known, known)] = topology.bandwidths(by_uuid[gpus[k].id] for k in known)
    cpus = [by_uuid[gpu.id].cpus if gpu.id in by_uuid else () for gpu in gpus]
    return Survey(host, gpus, bandwidths, cpus, environ.get("CUDA_VISIBLE_DEVICES"))
