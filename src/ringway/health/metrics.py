"""Serves a monitor's last check as Prometheus metrics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ringway.health.status import State, Status
from ringway.text import printable

_LABELS = ("id", "kind", "index")

# Each gauge has its name after "ringway_device_", its help text and its value. An unknown value has
# no sample.
_GAUGES: tuple[tuple[str, str, Callable[[Status], float | None]], ...] = (
    ("usable", "Whether new work may go there.", lambda s: s.usable),
    ("forced", "Whether an operator set the state.", lambda s: s.forced),
    ("critical_checks", "Critical checks in a row.", lambda s: s.failure_count),
    ("last_check_timestamp_seconds", "The last check.", lambda s: s.last_check),
    ("last_healthy_timestamp_seconds", "The last healthy check.", lambda s: s.last_healthy),
    ("temperature_celsius", "The temperature.", lambda s: s.readings.temperature),
    ("power_watts", "The power draw.", lambda s: s.readings.power),
    ("power_limit_watts", "The enforced power limit.", lambda s: s.readings.power_limit),
    ("memory_total_bytes", "All memory.", lambda s: s.readings.memory_total),
    ("memory_free_bytes", "Free memory.", lambda s: s.readings.memory_free),
    (
        "utilization_ratio",
        "The share of time in which a kernel ran.",
        lambda s: s.readings.utilization and s.readings.utilization / 100,
    ),
    ("slowdown", "Whether hardware or heat slows the GPU.", lambda s: s.readings.slowdown),
    ("memory_errors", "Uncorrectable memory errors.", lambda s: s.readings.memory_errors),
)


class _Devices(Collector):
    """Turns the devices' statuses into gauges at each scrape."""

    def __init__(self, devices: Callable[[], Sequence[Status]]) -> None:
        self._devices = devices

    def collect(self) -> Iterator[GaugeMetricFamily]:
        devices = [(status, _labels(status)) for status in self._devices()]
        states = _family("state", "1 for the state that the device is in.", "state")
        links = _family("link_up", "Whether a network link is up.", "link")
        for status, labels in devices:
            for state in State:
                states.add_metric([*labels, state], status.state is state)
            for link, up in (status.readings.links or {}).items():
                links.add_metric([*labels, printable(link)], up)
        yield from (states, links)
        for name, meaning, value_of in _GAUGES:
            family = _family(name, meaning)
            for status, labels in devices:
                if (value := value_of(status)) is not None:
                    family.add_metric(labels, value)
            yield family


def _labels(status: Status) -> list[str]:
    """Return the label values, escaped because one that is not UTF-8 would fail the scrape."""
    return [printable(status.id), status.kind, "" if status.index is None else str(status.index)]


def _family(name: str, meaning: str, *more_labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"ringway_device_{name}", meaning, labels=[*_LABELS, *more_labels])


@contextmanager
def serving(devices: Callable[[], Sequence[Status]], host: str, port: int) -> Iterator[int]:
    """Answer scrapes in background threads, and yield the port. A scrape never calls NVML."""
    registry = CollectorRegistry()
    registry.register(_Devices(devices))
    server, _ = start_http_server(port, host, registry)
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
