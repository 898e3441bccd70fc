"""The ranks' part in setting up TCP: what they publish, and what the engine gets from it.

A job that needs no network does not import this module.
"""

import contextlib
import socket
import time
import warnings
from dataclasses import dataclass, field

import msgspec

from ringway import errors
from ringway.comm.bootstrap import listeners, records
from ringway.comm.bootstrap.endpoints import Target, dial_all
from ringway.comm.bootstrap.rendezvous import Rendezvous
from ringway.comm.net import interfaces, matching
from ringway.comm.net.interfaces import Interface
from ringway.comm.net.matching import Candidate, Host
from ringway.control.auth import Secret
from ringway.settings import Settings

_SEARCH = 8.0  # seconds in which a rank with directions must find rank 0


class HostInterfaces(msgspec.Struct):
    """A host, as its first rank describes it."""

    name: records.Name
    interfaces: list[Interface]

    def __post_init__(self) -> None:
        interfaces.check(self.interfaces)

    def host(self) -> Host:
        return Host(self.name, self.interfaces)


@dataclass(frozen=True)
class NetworkConfig:
    """See `_engine.Network`."""

    key: bytes = field(repr=False)
    listeners: list[int]
    local_peers: list[int]
    routes: list[list[Candidate]]  # by host
    endpoints: list[tuple[int, int]]
    only_tcp: bool
    first_sequence: int | None = None


def this_site(settings: Settings) -> HostInterfaces:
    return HostInterfaces(socket.gethostname(), interfaces.discover(settings.interfaces).usable)


def exchange_sites(
    rendezvous: Rendezvous, firsts: list[int], settings: Settings
) -> list[HostInterfaces]:
    """Only `firsts`, one rank of each host, look: so all ranks of a host get the same rails."""
    own = this_site(settings) if rendezvous.rank in firsts else None
    bodies = rendezvous.exchange(msgspec.msgpack.encode(own))
    return [records.decode(bodies[rank], HostInterfaces, rendezvous.name(rank)) for rank in firsts]


def listen(
    sites: list[HostInterfaces], here: int, cleanup: contextlib.ExitStack
) -> tuple[list[int], int]:
    """Descriptors, which the engine copies before `cleanup`, and their port."""
    if len(sites) == 1:
        sockets = listeners.listen_on_loopback()
    else:
        sockets = listeners.listen(sites[here].interfaces)
    return [cleanup.enter_context(listener).fileno() for listener in sockets], _port(sockets)


def choose(sites: list[HostInterfaces], here: int, speaks: bool) -> list[list[Candidate]]:
    """To each host. One rank of a host `speaks`, if something is amiss."""
    hosts = [site.host() for site in sites]
    return [_route(hosts, here, there, speaks) for there in range(len(hosts))]


def _route(hosts: list[Host], here: int, there: int, speaks: bool) -> list[Candidate]:
    if here == there:
        return list(matching.LOOPBACK)
    found = matching.match(hosts[here], hosts[there], we_are_lower=here < there)
    if speaks and here < there:  # so that each warning is shown once
        for text in found.warnings:
            warnings.warn(f"ringway: {text}", RuntimeWarning, stacklevel=1)
    return list(found.candidates)


def _port(sockets: list[socket.socket]) -> int:
    return int(sockets[0].getsockname()[1]) if sockets else 0


class Advertisement(msgspec.Struct):
    """Where rank 0 holds a rendezvous for which the user has given no address."""

    site: HostInterfaces
    port: records.Port


def open_rendezvous(settings: Settings) -> tuple[list[socket.socket], Advertisement]:
    site = this_site(settings)
    sockets = listeners.listen(site.interfaces)
    return sockets, Advertisement(site, _port(sockets))


class AdvertisedEndpoint:
    """The approach of a rank that has directions. It tries every way that could make a rail."""

    pause = 0.25

    def __init__(self, directions: Advertisement, secret: Secret, settings: Settings) -> None:
        self.secret = secret
        self.place = f"{directions.site.name}:{directions.port}"
        ours, theirs = this_site(settings).host(), directions.site.host()
        ways = matching.match(ours, theirs, we_are_lower=False).candidates
        self._targets = [Target(way.destination, directions.port, way.device) for way in ways]
        self._labels = [way.label for way in ways]
        self._give_up_at = time.monotonic() + _SEARCH
        self._host = ours.name

    def dial(self) -> list[socket.socket]:
        # Rank 0 listened before it gave directions, so waiting for longer would not help.
        if not self._targets or time.monotonic() > self._give_up_at:
            tried = "".join(f"  tried {label}\n" for label in self._labels)
            raise errors.UnreachableError(
                f"{self._host} cannot reach rank 0 at {self.place}\n"
                + (tried or "  no two of their interfaces match\n")
                + "Check the firewalls, and what `ringway doctor` shows on both hosts."
            )
        return dial_all(self._targets)
