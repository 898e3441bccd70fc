"""The only code that calls NVML. It runs as a script, one process a card, and loads no ringway.

Its standard input is a socket to its parent. A request is a line of JSON. Each finding goes back at
once as a line `[name, value]`, so that a call that hangs or crashes loses none of those before it.
"done" ends an answer. Loading `control.framing` would make each card's start half as long again.
"""

import ctypes
import json
import os
import queue
import resource
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

NO_PERMISSION, NO_DRIVER, NO_FUNCTION = 4, 9, 13
LOST = {15: "lost: the driver cannot reach it", 16: "lost: it needs a reset"}
SLOWDOWN = 0x8 | 0x20 | 0x40 | 0x80  # by the hardware or by heat. The power cap, 0x4, is normal
ANCESTORS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
MASK_WORDS = 64  # enough for 4096 CPUs
EVENT_PAUSE = 0.25  # seconds

Say = Callable[[str, Any], None]


class Lost(Exception):
    pass


class Driver:
    """Its public methods are the requests."""

    def __init__(self, say: Say) -> None:
        self._nvml: Any = import_module("pynvml")
        self._say = say
        self._card: Any = None
        self._instances: dict[str, Any] = {}
        self._events: Any = None

    def count(self) -> None:
        try:
            self._nvml.nvmlInit()
            self._say("count", self._nvml.nvmlDeviceGetCount())
        except self._nvml.NVMLError as error:
            if error.value != NO_DRIVER:  # that is no fault, and no count: it may yet be loaded
                self._say("unasked", f"cannot read its GPUs: {error}")

    def attach(self, index: int, uuid: str | None) -> None:
        """Find the card, and start to listen for its Xids."""
        if self._card is not None:
            return
        try:
            self._nvml.nvmlInit()
        except self._nvml.NVMLError as error:
            self._say("silence", f"NVML does not start: {error}")
            return
        try:
            self._card = self._find(index, uuid)
        except self._nvml.NVMLError as error:
            if error.value == NO_PERMISSION and uuid is None:
                self._say("foreign", True)  # a cgroup keeps it from us, and so from CUDA
                return
            raise Lost(LOST.get(error.value, f"lost: the driver says {str(error)!r}")) from None
        self._say("uuid", self._get("GetUUID"))
        self._events = self._try("nvmlEventSetCreate")
        if self._events is not None:
            self._get("RegisterEvents", self._nvml.nvmlEventTypeXidCriticalError, self._events)
            threading.Thread(target=self._listen, daemon=True).start()
        self._identify()

    def measure(self) -> None:
        if self._card is None:
            return
        nvml, get, say = self._nvml, self._get, self._say
        self._pass_on_xids()
        sensor = nvml.NVML_TEMPERATURE_GPU
        say("temperature", self._newest(("GetTemperatureV", sensor), ("GetTemperature", sensor)))
        for name, call in (("power", "GetPowerUsage"), ("power_limit", "GetEnforcedPowerLimit")):
            if (milliwatts := get(call)) is not None:
                say(name, milliwatts / 1000)
        self._memory()
        say("utilization", getattr(get("GetUtilizationRates"), "gpu", None))
        why = self._newest(("GetCurrentClocksEventReasons",), ("GetCurrentClocksThrottleReasons",))
        if why is not None:
            say("slowdown", bool(why & SLOWDOWN))
        counter = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        say("memory_errors", get("GetTotalEccErrors", *counter))
        if (rows := get("GetRemappedRows")) is not None:
            say("remap_failed", bool(rows[3]))

    def locate(self) -> None:
        """Where the card sits, and what it is wired to."""
        if self._card is None:
            return
        get, say = self._get, self._say
        self._memory()
        say("pcie_generation", get("GetMaxPcieLinkGeneration"))
        say("pcie_width", get("GetMaxPcieLinkWidth"))
        say("cpus", _bits(get("GetCpuAffinity", MASK_WORDS)))
        nodes = _bits(get("GetMemoryAffinity", MASK_WORDS, self._nvml.NVML_AFFINITY_SCOPE_NODE))
        say("numa_node", nodes[0] if len(nodes) == 1 else None)
        links = map(self._nvlink, range(self._nvml.NVML_NVLINK_MAX_LINKS))
        say("nvlinks", [link for link in links if link is not None])

    def relate(self, others: list[int]) -> None:
        """The nearest point of the PCI tree that the card shares with each of the `others`."""
        ancestors = []
        for index in others:
            try:
                other = self._nvml.nvmlDeviceGetHandleByIndex(index)
                level = self._nvml.nvmlDeviceGetTopologyCommonAncestor(self._card, other)
            except self._nvml.NVMLError:
                continue
            ancestors.append((index, ANCESTORS.get(level, "SYS")))
        self._say("ancestors", ancestors)

    def _find(self, index: int, uuid: str | None) -> Any:
        if uuid is not None:  # the indices shift when a card drops out
            try:
                return self._nvml.nvmlDeviceGetHandleByUUID(uuid)
            except self._nvml.NVMLError as error:
                if error.value != NO_FUNCTION:
                    raise
        return self._nvml.nvmlDeviceGetHandleByIndex(index)

    def _identify(self) -> None:
        get, say = self._get, self._say
        say("bus_id", _bus_id(get("GetPciInfo")))
        say("name", get("GetName"))
        say("capability", get("GetCudaComputeCapability"))
        cores, clock = get("GetNumGpuCores"), get("GetMaxClockInfo", self._nvml.NVML_CLOCK_SM)
        say("speed", cores * clock if cores and clock else None)
        names = {}
        for slot in range(get("GetMaxMigDeviceCount") or 0):
            instance = get("GetMigDeviceHandleByIndex", slot)
            if instance is not None and (uuid := get("GetUUID", of=instance)):
                self._instances[uuid] = instance
                ids = get("GetGpuInstanceId", of=instance), get("GetComputeInstanceId", of=instance)
                names[uuid] = names[f"MIG-{get('GetUUID')}/{ids[0]}/{ids[1]}"] = uuid
        say("instances", names)

    def _memory(self) -> None:
        def of(device: Any) -> dict[str, int]:
            found = self._get("GetMemoryInfo", self._nvml.nvmlMemory_v2, of=device)
            found = found or self._get("GetMemoryInfo", of=device)
            known = found is not None and found.total > 0
            return {"memory_total": found.total, "memory_free": found.free} if known else {}

        for name, value in of(self._card).items():
            self._say(name, value)
        self._say("instance_memory", {uuid: of(each) for uuid, each in self._instances.items()})

    def _nvlink(self, link: int) -> tuple[bool, int | None, str | None, bool | None] | None:
        if (up := self._get("GetNvLinkState", link)) is None:
            return None
        kind = self._get("GetNvLinkRemoteDeviceType", link)
        return (
            bool(up),
            self._get("GetNvLinkVersion", link),
            _bus_id(self._get("GetNvLinkRemotePciInfo", link)),
            None if kind is None else kind == self._nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH,
        )

    def _listen(self) -> None:
        """An Xid must also get out while another call hangs, before this process is killed."""
        while True:
            time.sleep(EVENT_PAUSE)
            self._pass_on_xids()

    def _pass_on_xids(self) -> None:
        for _ in range(0 if self._events is None else 256):  # a flood must not stall the answer
            try:
                event = self._nvml.nvmlEventSetWait_v2(self._events, 0)
            except self._nvml.NVMLError:  # "timeout" means that there is none
                return
            if event.eventType == self._nvml.nvmlEventTypeXidCriticalError:
                self._say("xid", event.eventData)

    def _newest(self, new: tuple[Any, ...], old: tuple[Any, ...]) -> Any:
        """Use the deprecated call only where the driver, or the binding, lacks the new one."""
        if hasattr(self._nvml, f"nvmlDevice{new[0]}"):
            missing = object()
            if (value := self._get(*new, if_missing=missing)) is not missing:
                return value
        return self._get(*old)

    def _get(self, call: str, *arguments: Any, of: Any = None, if_missing: Any = None) -> Any:
        device = self._card if of is None else of
        return self._try(f"nvmlDevice{call}", device, *arguments, if_missing=if_missing)

    def _try(self, call: str, *arguments: Any, if_missing: Any = None) -> Any:
        """None for what cannot be read: working cards refuse single fields in several ways."""
        try:
            return getattr(self._nvml, call)(*arguments)
        except UnicodeDecodeError:  # some drivers under WSL garble the name
            return None
        except self._nvml.NVMLError as error:
            if error.value in LOST:
                raise Lost(LOST[error.value]) from None
            return if_missing if error.value == NO_FUNCTION else None


def _bits(mask: Any) -> list[int]:
    words = enumerate(mask or ())
    return [64 * at + bit for at, word in words for bit in range(64) if word >> bit & 1]


def _bus_id(pci: Any) -> str | None:
    try:
        domain, rest = os.fsdecode(pci.busId).lower().split(":", 1)
        return f"{int(domain, 16):04x}:{rest}"
    except (AttributeError, ValueError):
        return None


def _take_requests(requests: "queue.SimpleQueue[bytes]", parent: int) -> None:
    """End the process when the parent goes, even if the driver holds the main thread."""
    with suppress(ConnectionError):
        while os.getppid() == parent:  # a fork of the parent would keep the socket open
            if select.select([0], [], [], 1)[0]:
                if not (request := sys.stdin.buffer.readline()):
                    break
                requests.put(request)
    os._exit(0)


def main(parent: int, bindings: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    speaking = threading.Lock()

    def say(name: str, value: Any) -> None:
        with speaking:
            os.write(0, json.dumps([name, value]).encode() + b"\n")

    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_take_requests, args=(requests, parent), daemon=True).start()
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:  # most hosts have no driver, and need not pay for importing the binding
        say("count", 0)
        return
    sys.path.append(bindings)
    driver = Driver(say)
    while True:
        steps = json.loads(requests.get())
        say("begun", True)
        try:
            for step, *arguments in steps:
                getattr(driver, step)(*arguments)
        except Lost as error:
            say("lost", str(error))
        say("done", True)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), sys.argv[2])
    finally:
        os._exit(1)  # skip the library's exit handlers, which may hang too
