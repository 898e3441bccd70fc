"""The software's costs on top of the links': NCCL's between GPUs, our engine's between CPUs.

The protocols' figures are those of NCCL's own cost model. The generations' figures were fitted to
real logs, which docs/simulating-collectives.md lists.
"""

import math
from typing import NamedTuple

from ringway.units import KiB

US = 1e-6
COPY_RATE = 10e9  # the rate at which one CPU rank reads its peers' shared memory


class Protocol(NamedTuple):
    """The costs of one protocol, in seconds and bytes."""

    name: str
    start: float  # the latency that a call pays once
    hops: tuple[float, float, float]  # for a frame over NVLink, inside a host, and between hosts
    gap: float  # between two frames that a rank sends in one round
    frame: int  # the most bytes in a frame; more are pipelined
    efficiency: float = 1.0  # the part of a link's rate that is payload
    cap: float = math.inf  # the most bytes per second that a rank sends
    ramp: float = 0.0  # see `Tuning`


class Tuning(NamedTuple):
    """The fitted figures of one generation of GPUs.

    A transfer that would take T at full rate takes sqrt(ramp * T) longer. That is the price of a
    pipeline whose pieces grow with the data, and why bus bandwidth still climbs at a gigabyte.
    """

    launch: float  # added to each protocol's start for each GPU of a host, as they start in turn
    ramp: float
    ll_cap: float
    nvlink_gain: float = 1.0  # NVLink's real rate, divided by the topology's figure
    switch_efficiency: float = 0.85


_VOLTA = Tuning(5 * US, 0.0, 39e9, nvlink_gain=1.12)
_HOPPER = Tuning(0.6 * US, 14 * US, 141e9)
_TUNINGS = {
    "pascal": Tuning(5 * US, 0.0, 39e9),
    "volta": _VOLTA,
    "ampere": Tuning(3 * US, 22 * US, 87.7e9),
    "hopper": _HOPPER,
    "blackwell": _HOPPER._replace(ll_cap=282e9, switch_efficiency=0.74),
}
_OTHER = Tuning(2.5 * US, 0.0, 39e9)
_LL_CAP_BETWEEN_HOSTS = 35e9

ENGINE = Protocol("engine", 0.5 * US, (0.0, 0.0, 0.0), 0.1 * US, 128 * KiB)


def tuning_of(generation: str | None) -> Tuning:
    return _TUNINGS.get(generation or "", _OTHER)


def nccl(tuning: Tuning, gpus: int, *, nvlink: bool, one_host: bool) -> list[Protocol]:
    """Return the protocols that NCCL chooses from, with `gpus` on a host. LL128 needs NVLink."""
    cap = tuning.ll_cap if one_host else min(tuning.ll_cap, _LL_CAP_BETWEEN_HOSTS)
    protocols = [
        Protocol("LL", 6.6 * US, (0.6 * US, 1.0 * US, 2.7 * US), 0.6 * US, 32 * KiB, 0.5, cap),
        Protocol("LL128", 14 * US, (1.9 * US, 2.5 * US, 4 * US), 1.9 * US, 512 * KiB, 0.92),
        Protocol("Simple", 8.4 * US, (3.4 * US, 5.7 * US, 14 * US), 3.4 * US, 512 * KiB),
    ]
    return [
        protocol._replace(start=protocol.start + gpus * tuning.launch, ramp=tuning.ramp)
        for protocol in protocols
        if nvlink or protocol.name != "LL128"
    ]


def nvls(tuning: Tuning, gpus: int) -> Protocol:
    """Return the protocol for reduction in the switch, for which NCCL gives one total latency."""
    start, efficiency = 25 * US + gpus * tuning.launch, tuning.switch_efficiency
    return Protocol("NVLS", start, (0.0, 0.0, 0.0), 0.0, 512 * KiB, efficiency, ramp=tuning.ramp)
