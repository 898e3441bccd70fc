"""Advice on which devices to use, on the size of chunks, and on power. Each has a reason."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from ringway.health.status import Status

_ALIGNMENT = 256  # bytes, as in CUDA's own allocations
_HIGH_POWER = 0.9  # as a fraction of the power limit


@dataclass(frozen=True)
class DeviceAdvice:
    """The devices that an advice selects, and why."""

    devices: tuple[Status, ...]
    reason: str


@dataclass(frozen=True)
class ChunkAdvice:
    """A recommended chunk size, and why."""

    size: int  # bytes
    reason: str


def usable_devices(devices: Sequence[Status]) -> DeviceAdvice:
    """Select the devices that may get new work: those that are healthy or have a warning.

    Args:
        devices: The statuses from a `Monitor`.

    Returns:
        The usable devices, with a reason that names each of the others.
    """
    usable = tuple(device for device in devices if device.usable)
    others = [describe(device) for device in devices if not device.usable]
    return DeviceAdvice(usable, "; ".join([f"{len(usable)} of {len(devices)} usable", *others]))


def chunk_size(devices: Sequence[Status], nbytes: int) -> ChunkAdvice:
    """Recommend how much data to move at a time, so that it fits on every device.

    Args:
        devices: The devices that must hold a chunk. Unknown free memory sets no limit.
        nbytes: The size of all the data.

    Returns:
        At most `nbytes`, and at most a quarter of the least free memory. Above 256 bytes, the size
        is rounded down to a multiple of 256.

    Raises:
        ValueError: `nbytes` is negative.
    """
    nbytes = operator.index(nbytes)
    if nbytes < 0:
        raise ValueError(f"nbytes={nbytes} is not valid; it takes a size of 0 or more")
    known = [(free, label(d)) for d in devices if (free := d.readings.memory_free) is not None]
    size, reason = nbytes, "the size of the data"
    if not known:
        reason += ", since no device tells its free memory"
    elif (least := min(known))[0] // 4 < nbytes:
        size, reason = least[0] // 4, f"a quarter of the free memory of {least[1]}"
    if size > _ALIGNMENT and size % _ALIGNMENT:
        size -= size % _ALIGNMENT
        reason += f", rounded down to a multiple of {_ALIGNMENT} bytes"
    return ChunkAdvice(size, reason)


def power_advice(devices: Sequence[Status]) -> DeviceAdvice:
    """Select the devices that draw over 90% of their power limit.

    Args:
        devices: The statuses from a `Monitor`. Those with an unknown draw or limit are skipped.
    """
    known = [
        (device, fraction) for device in devices if (fraction := power_fraction(device)) is not None
    ]
    if not known:
        return DeviceAdvice((), "no device tells its power and its limit")
    high = [(device, fraction) for device, fraction in known if fraction > _HIGH_POWER]
    if not high:
        return DeviceAdvice((), f"no device draws over {_HIGH_POWER:.0%} of its power limit")
    draws = ", ".join(f"{label(device)} draws {fraction:.0%}" for device, fraction in high)
    reason = f"{draws} of its power limit; reduce the batch size"
    return DeviceAdvice(tuple(device for device, _ in high), reason)


def power_fraction(device: Status) -> float | None:
    """Return the power draw as a fraction of the limit, or None if either is unknown."""
    power, limit = device.readings.power, device.readings.power_limit
    return power / limit if power is not None and limit else None


def label(device: Status) -> str:
    """Return a device's name for use in a sentence, such as "GPU 2"."""
    if device.kind == "host":
        return f"host {device.id}"
    return device.id if device.index is None else f"GPU {device.index}"


def describe(device: Status) -> str:
    """Return a device's state in words, such as "GPU 2 is critical: overheating, 93 °C"."""
    state = "has a warning" if device.state == "warning" else f"is {device.state}"
    return f"{label(device)} {state}" + (f": {', '.join(device.reasons)}" if device.reasons else "")
