"""The health of this host and its GPUs, and advice on which to use.

The names here are the public interface. The modules below this one are private.
"""

from typing import TYPE_CHECKING

from ringway import lazy

if TYPE_CHECKING:
    from ringway.health.advice import (
        ChunkAdvice,
        DeviceAdvice,
        chunk_size,
        power_advice,
        usable_devices,
    )
    from ringway.health.monitor import Monitor
    from ringway.health.ordering import RingAdvice, Strategy, ring_order
    from ringway.health.status import Event, Readings, State, Status

__all__ = [
    "ChunkAdvice",
    "DeviceAdvice",
    "Event",
    "Monitor",
    "Readings",
    "RingAdvice",
    "State",
    "Status",
    "Strategy",
    "chunk_size",
    "power_advice",
    "ring_order",
    "usable_devices",
]

# These load on first use, so that the monitor and the advice do not import each other.
_MODULES = {
    "ChunkAdvice": "advice",
    "DeviceAdvice": "advice",
    "Event": "status",
    "Monitor": "monitor",
    "Readings": "status",
    "RingAdvice": "ordering",
    "State": "status",
    "Status": "status",
    "Strategy": "strategy",
    "chunk_size": "advice",
    "power_advice": "advice",
    "ring_order": "ordering",
    "usable_devices": "advice",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(__name__, _MODULES)
