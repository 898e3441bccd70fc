"""The monitor: it takes the readings, applies the rules, and tells its subscribers."""

import logging
import math
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from ringway import nvml
from ringway.health.host import read_host
from ringway.health.overrides import Override, read_overrides, write_override
from ringway.health.rules import Finding, Verdict, change, judge
from ringway.health.status import Event, Readings, State, Status
from ringway.settings import Settings, load

if TYPE_CHECKING:
    from ringway.topology.graph import Topology

_CACHE_TIME = 1.0  # seconds
_LONGEST_NOTE = 200  # characters
_log = logging.getLogger("ringway.health")


@dataclass(frozen=True)
class _Device:
    status: Status
    card: nvml.Gpu | None  # None for the host
    verdict: Verdict


class Monitor:
    """Watches this host and its visible GPUs. Any thread may call it, subscribers included.

    `environ` gives CUDA_VISIBLE_DEVICES and the settings, which keyword arguments override.
    A device is named by its id, the start of its UUID, its index, or "host".
    """

    def __init__(
        self,
        environ: Mapping[str, str] = os.environ,
        settings: Settings | None = None,
        **overrides: object,
    ) -> None:
        self._environ = dict(environ)
        given = overrides if settings is None else vars(settings) | overrides
        self._settings = load(given, self._environ if settings is None else {})
        self._reader = nvml.Reader(self._environ, self._settings.health_deadline)
        weakref.finalize(self, self._reader.close).atexit = False
        self._host = socket.gethostname()
        self._devices: dict[str, _Device] = {}  # replaced whole, so that queries need no lock
        self._samples: dict[str, tuple[nvml.Gpu | None, Readings]] = {}
        self._sampled_at = self._checked_at = -math.inf
        self._orders: dict[str, Override] = {}  # those on disk
        self._own_orders: dict[str, Override] = {}
        self._subscribers: list[Callable[[Event], object]] = []
        self._untold: deque[tuple[Callable[[Event], object], Event]] = deque()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def start(self) -> None:
        """Check every `health_interval` seconds, in a thread."""
        with self._lock:
            if self._thread is None:
                self._stopping = threading.Event()
                self._thread = threading.Thread(
                    target=self._run, args=(self._stopping,), name="ringway-health", daemon=True
                )
                self._thread.start()

    def stop(self) -> None:
        """End the checks, after the one in progress, and the processes that read the driver."""
        self._stopping.set()  # at once, or the thread could take the lock again first
        with self._lock:
            self._stopping.set()  # a `start` in between has made a new one
            self._thread = None  # joining it would deadlock a subscriber that calls this
            self._reader.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def subscribe(self, subscriber: Callable[[Event], object]) -> Callable[[], None]:
        """Call `subscriber` at each change, in the thread that checks. Returns what ends that."""
        self._subscribers = [*self._subscribers, subscriber]

        def unsubscribe() -> None:
            self._subscribers = [each for each in self._subscribers if each is not subscriber]

        return unsubscribe

    def check(self) -> list[Status]:
        """Check now, and return the cards in CUDA's order and then the host."""
        with self._lock:
            self._checked_at = time.monotonic()
            self._take_orders()
            self._sample()
            now, devices = time.time(), []
            for name, (card, readings) in self._samples.items():
                old = self._known(name, card)
                status = replace(
                    old.status if old else Status(id=name, kind="gpu" if card else "host"),
                    id=name,
                    index=card.index if card else None,
                    name=card.name if card else None,
                    readings=readings,
                    last_check=now,
                )
                verdict = judge(old.verdict if old else Verdict(), readings, self._settings)
                devices.append(_Device(status, card, verdict))
            self._publish(devices)
            return self.devices()

    def devices(self) -> list[Status]:
        """As of the last check, which is made now if there has been none."""
        if not self._devices:
            with self._lock:
                if not self._devices:
                    self.check()
        return [device.status for device in self._devices.values()]

    def usable(self) -> list[Status]:
        return [status for status in self.devices() if status.usable]

    def unusable(self) -> list[Status]:
        return [status for status in self.devices() if not status.usable]

    def status(self, device: str | int) -> Status:
        return _find(self.devices(), device)

    def readings(self, device: str | int) -> Readings:
        """At most a second old. Taking them changes no state."""
        with self._lock:
            status = self.status(device)
            if time.monotonic() - self._sampled_at > _CACHE_TIME:
                self._sample()
            return self._samples.get(status.id, (None, status.readings))[1]

    def topology(self) -> "Topology":
        """This machine as it is now, found without waiting again for a card that is silent."""
        from ringway.topology.discovery import from_survey

        with self._lock:
            return from_survey(self._reader.survey())

    def force(
        self, device: str | int, state: State | str, note: str = "", *, lasting: bool = False
    ) -> Status:
        """Hold a device in a state until `restore`: here, or if `lasting` in all monitors."""
        if state not in list(State):
            raise ValueError(f"there is no state {state!r}; there are {', '.join(State)}")
        if len(note) > _LONGEST_NOTE or not note.isprintable():
            raise ValueError(f"a note is one line of at most {_LONGEST_NOTE} characters")
        what = "drained" if state == State.FAILED else f"forced to {state}"
        reason = f"{what} by an operator" + (f": {note}" if note else "")
        return self._give(device, Override(State(state), reason, time.time()), lasting)

    def drain(self, device: str | int, note: str = "") -> Status:
        """Fail a device in all monitors on this host, also after restarts."""
        return self.force(device, State.FAILED, note, lasting=True)

    def restore(self, device: str | int) -> Status:
        """Lift a forced state or a past failure, in all monitors, and judge the device afresh."""
        return self._give(device, Override(None, time=time.time()), lasting=True)

    def _give(self, device: str | int, order: Override, lasting: bool) -> Status:
        with self._lock:
            name = self.status(device).id
            if not lasting:
                self._own_orders[name] = order
            elif (card := self._devices[name].card) and card.uuid is None:
                raise ValueError(f"{name} does not tell its UUID, so no state can be kept for it")
            else:
                write_override(self._environ, name, order)
                self._take_orders()
            devices = dict(self._devices)
            if order.state is None:
                readings = replace(self.readings(name), xids=())
                fresh = judge(Verdict(), readings, self._settings)
                devices[name] = replace(devices[name], verdict=fresh)
            self._publish(list(devices.values()))
            return self.status(name)

    def _run(self, stopping: threading.Event) -> None:
        interval = self._settings.health_interval
        # The short pause lets other threads in, when checks take longer than the interval.
        while not stopping.wait(max(0.001, self._checked_at + interval - time.monotonic())):
            with self._lock:
                try:
                    if not stopping.is_set() and self._checked_at + interval <= time.monotonic():
                        self.check()
                except Exception:
                    _log.exception("a health check could not be made")

    def _sample(self) -> None:
        samples: dict[str, tuple[nvml.Gpu | None, Readings]] = {
            card.id: (card, Readings(**measures)) for card, measures in self._reader.read()
        }
        host = read_host(self._samples[self._host][1] if self._samples else None)
        samples[self._host] = None, replace(host, driver_problem=self._reader.problem)
        self._samples, self._sampled_at = samples, time.monotonic()

    def _known(self, name: str, card: nvml.Gpu | None) -> _Device | None:
        """A card that tells its UUID at last keeps its history."""
        makeshift = replace(card, uuid=None).id if card else name
        return self._devices.get(name) or self._devices.get(makeshift)

    def _take_orders(self) -> None:
        before, self._orders = self._orders, read_overrides(self._environ)
        for name, device in self._devices.items():
            order = self._orders.get(name)
            if order is not None and order != before.get(name):
                self._own_orders.pop(name, None)
                if order.state is None:
                    self._devices = self._devices | {name: replace(device, verdict=Verdict())}
                    if device.card:
                        self._reader.forget_xids(device.card)

    def _findings(self, device: _Device) -> tuple[bool, tuple[Finding, ...]]:
        """Whether the state is forced, and the findings with the operator's in front."""
        orders = self._orders | self._own_orders
        for name in (device.status.id, device.card and device.card.parent):
            if (order := orders.get(name or "")) and order.state:
                return True, (Finding(order.state, order.reason), *device.verdict.findings)
        return False, device.verdict.findings

    def _publish(self, devices: list[_Device]) -> None:
        settled, events = {}, []
        for device in devices:
            forced, findings = self._findings(device)
            old = self._known(device.status.id, device.card)
            status = _described(device.status, findings, forced, device.verdict.bad_checks)
            settled[status.id] = replace(device, status=status)
            events.append(change(old.status if old else None, status, findings))
        self._devices = settled
        # A queue keeps the events in order when a subscriber causes the next, as by a drain.
        self._untold += ((each, event) for event in events if event for each in self._subscribers)
        while self._untold:
            subscriber, event = self._untold.popleft()
            try:
                if subscriber in self._subscribers:
                    subscriber(event)
            except (Exception, SystemExit):
                _log.exception("a subscriber raised on the event %r", str(event))


def _described(status: Status, findings: Sequence[Finding], forced: bool, failures: int) -> Status:
    state = findings[0].state if findings else State.HEALTHY
    return replace(
        status,
        state=state,
        reasons=tuple(finding.reason for finding in findings),
        last_healthy=status.last_check if state is State.HEALTHY else status.last_healthy,
        failure_count=failures,
        forced=forced,
        only_full=state is State.CRITICAL and not any(finding.sick for finding in findings),
    )


def _find(devices: Sequence[Status], device: str | int) -> Status:
    name = str(device).strip()
    found = [each for each in devices if name == each.id] or [
        each
        for each in devices
        if name == ("host" if each.kind == "host" else str(each.index))
        or (name.upper()[:4] in ("GPU-", "MIG-") and each.id.upper().startswith(name.upper()))
    ]
    if len(found) != 1:
        trouble = "fits several devices:" if found else "is no device here; there are"
        raise ValueError(f"{name!r} {trouble} {', '.join(each.id for each in found or devices)}")
    return found[0]
