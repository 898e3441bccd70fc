"""A topology, and the questions that it answers."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ringway.topology.model import Device, DeviceKind, Link, LinkKind, Route
from ringway.topology.routing import Router


class Topology:
    """Devices joined by one-way links. It does not change once made.

    `assumptions` says in sentences what its source left open, and `warnings` what was odd there.
    Wherever a method takes a device, its name will do.
    """

    def __init__(
        self,
        devices: Iterable[Device],
        links: Iterable[Link],
        *,
        name: str = "",
        assumptions: Iterable[str] = (),
        warnings: Iterable[str] = (),
    ) -> None:
        self.name = name
        self.devices = tuple(devices)
        self.links = tuple(links)
        self.assumptions = tuple(assumptions)
        self.warnings = tuple(warnings)
        self.gpus = tuple(device for device in self.devices if device.kind is DeviceKind.GPU)
        self.nics = tuple(device for device in self.devices if device.kind is DeviceKind.NIC)
        self.hosts = tuple(dict.fromkeys(device.host for device in self.devices if device.host))
        self._named: dict[str, Device] = {}
        for device in self.devices:
            if device.name in self._named:
                raise ValueError(f"two devices are called {device.name!r}")
            self._named[device.name] = device
        for link in self.links:
            if link.source not in self._named or link.target not in self._named:
                raise ValueError(f"the link {link.name} names a device that is not there")
            if not (link.bandwidth > 0 and 0 <= link.latency < math.inf):
                raise ValueError(
                    f"the link {link.name} needs a bandwidth above 0 and a latency of 0 or more"
                )

    def __repr__(self) -> str:
        counts = f"hosts={len(self.hosts)} gpus={len(self.gpus)} nics={len(self.nics)}"
        return f"<Topology {self.name!r} {counts}>"

    def device(self, name: str | Device) -> Device:
        try:
            return self._named[name if isinstance(name, str) else name.name]
        except KeyError:
            some = ", ".join(device.name for device in (self.gpus or self.devices)[:3])
            raise ValueError(f"there is no device {name!r}; names look like {some}") from None

    def route(self, source: str | Device, target: str | Device) -> Route:
        """The links that traffic from `source` to `target` crosses. Always the same ones."""
        source, target = self.device(source), self.device(target)
        path = self._router.path(source, target)
        if path is None:
            raise ValueError(f"there is no route from {source.name} to {target.name}")
        return Route(path)

    def routes(self, source: str | Device, target: str | Device) -> list[Route]:
        """Routes for equal parts of the traffic: `route`, and more if a GPU has several NICs."""
        paths = self._router.paths(self.device(source), self.device(target))
        return [Route(path) for path in paths] or [self.route(source, target)]

    def bandwidths(self, devices: Iterable[str | Device] | None = None) -> NDArray[np.float64]:
        """The bandwidth of the route from each of `devices`, by default the GPUs, to each.

        It is infinite from a device to itself, and 0 where there is no route.
        """
        chosen = self.gpus if devices is None else [self.device(each) for each in devices]
        return self._router.bandwidths(chosen)

    def label(self, a: str | Device, b: str | Device) -> str:
        """The word of `nvidia-smi topo -m` for a pair, such as NV12 or PIX. NET between hosts."""
        a, b = self.device(a), self.device(b)
        if a is b:
            return "X"
        return self._router.label(self.route(a, b).links) if a.host == b.host else "NET"

    def nvlinks(self) -> list[tuple[int, int, int]]:
        """Each pair of GPUs that NVLink joins in a host: two indices into `gpus`, and the count."""
        linked = {link.source for link in self.links if link.kind is LinkKind.NVLINK}
        by_host = defaultdict(list)
        for index, gpu in enumerate(self.gpus):
            if gpu.name in linked:
                by_host[gpu.host].append(index)
        return sorted(
            (a, b, min(link.count for link in path))
            for indices in by_host.values()
            for a, b in combinations(indices, 2)
            if (path := self._router.path(self.gpus[a], self.gpus[b]))
            and all(link.kind is LinkKind.NVLINK for link in path)
        )

    @cached_property
    def _router(self) -> Router:
        return Router(self._named, self.links)
