"""The hardware as devices joined by links, found on this machine or read from a file."""

from typing import TYPE_CHECKING

from ringway import lazy

if TYPE_CHECKING:
    from ringway.topology.clusters import cluster
    from ringway.topology.discovery import discover
    from ringway.topology.graph import Topology
    from ringway.topology.loading import load
    from ringway.topology.model import Device, DeviceKind, Link, LinkKind, Route, SwitchKind
    from ringway.topology.rings import Ring, best_ring

__all__ = [
    "Device",
    "DeviceKind",
    "Link",
    "LinkKind",
    "Ring",
    "Route",
    "SwitchKind",
    "Topology",
    "best_ring",
    "cluster",
    "discover",
    "load",
]

# These load on first use, because the launcher imports this package only for `cpus`.
_MODULES = {
    "Device": "model",
    "DeviceKind": "model",
    "Link": "model",
    "LinkKind": "model",
    "Ring": "rings",
    "Route": "model",
    "SwitchKind": "model",
    "Topology": "graph",
    "best_ring": "rings",
    "cluster": "clusters",
    "discover": "discovery",
    "load": "loading",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(__name__, _MODULES)
