"""What the ranks settle when they meet: their settings, their hosts, and the way to each other."""

import errno
import os
import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np

from ringway import _engine, errors
from ringway.comm import arrays
from ringway.comm.agent_client import AgentClient
from ringway.comm.bootstrap import children, records, shared_memory
from ringway.comm.bootstrap.identity import Identity
from ringway.comm.bootstrap.rendezvous import Rendezvous
from ringway.control import messages
from ringway.settings import Settings
from ringway.topology.cpus import cpu_quota
from ringway.units import format_size

if TYPE_CHECKING:
    from ringway.comm.net.routes import HostInterfaces

PROTOCOL = 4  # of records, frames, shared memory and plans; all ranks must have the same
_WATCH_PATIENCE = 2.0  # seconds

_Pid = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Unsigned = Annotated[int, msgspec.Meta(ge=0)]


class Version(msgspec.Struct):
    protocol: int


class Hello(Version):
    settings: dict[records.Name, records.Name]
    cpus: list[int]
    quota: float | None
    probe: tuple[_Pid, _Unsigned, _Unsigned]  # a process, an address in it, and the value there
    door: records.Name
    nonce: bytes
    program: children.Program


class JobConfig(msgspec.Struct):
    """What all ranks have found out together. A replacement gets it from its agent."""

    settings: dict[str, str]  # the shared ones
    protocol: int = PROTOCOL
    host_of: tuple[int, ...] = (0,)  # by peer; hosts are numbered by their first ranks
    size: int = 1  # of the first world. The other peers are spare places, in a run for each host
    crowded: tuple[bool, ...] = (False,)  # by host
    here: int = 0
    single_copy: bool = False  # on this host
    # If there are rails:
    sites: msgspec.Raw = msgspec.Raw(
        b"\x90"
    )  # a list of routes.HostInterfaces, which is slow to import
    key: bytes = b""
    ports: tuple[int, ...] = ()  # by rank

    @property
    def neighbours(self) -> list[int]:
        """The peers of this host. They share memory, if only to see each other's crashes."""
        return [peer for peer, host in enumerate(self.host_of) if host == self.here]

    @property
    def only_tcp(self) -> bool:
        return self.settings["transport"] == "tcp"

    def decode_sites(self) -> "list[HostInterfaces]":
        from ringway.comm.net.routes import HostInterfaces

        return msgspec.msgpack.decode(self.sites, type=list[HostInterfaces])


def start_alone(settings: Settings) -> tuple[_engine.Engine, JobConfig]:
    return _engine.Engine(_configure(0, 1, settings), -1), JobConfig(settings.shared())


def start_together(
    rendezvous: Rendezvous, identity: Identity, settings: Settings, launcher: AgentClient
) -> tuple[_engine.Engine, JobConfig]:
    rank, size, endpoint, *_ = identity
    assert endpoint is not None
    bait = np.frombuffer(os.urandom(8), np.uint64)
    with ExitStack() as cleanup:
        with shared_memory.HostProbe() as door:
            hellos = _greet(rendezvous, settings, door, bait)
            host_of = _find_hosts(rendezvous, door, hellos)
            hosts: list[list[int]] = [[] for _ in range(max(host_of) + 1)]
            for peer, host in enumerate(host_of):
                hosts[host].append(peer)
            spares = [host for host in range(len(hosts)) for _ in range(launcher.spares)]
            terms = JobConfig(
                settings.shared(),
                host_of=(*host_of, *spares),
                size=size,
                crowded=tuple(_is_crowded([hellos[peer] for peer in ranks]) for ranks in hosts),
                here=host_of[rank],
            )
            seats = terms.neighbours
            memory, terms.single_copy = _share_memory(
                rendezvous, door, seats, hellos, settings, cleanup
            )

        listeners: list[int] = []
        if terms.only_tcp or len(hosts) > 1:
            from ringway.comm.net import routes

            sites = routes.exchange_sites(rendezvous, [ranks[0] for ranks in hosts], settings)
            listeners, port = routes.listen(sites, terms.here, cleanup)
            terms.sites = msgspec.Raw(msgspec.msgpack.encode(sites))
            terms.key = endpoint.secret.derive(b"rails", hellos[0].nonce)[:16]
            terms.ports = tuple(rendezvous.share(port, records.Port))
        if launcher.spares:  # every rank, since a host may have several agents
            launcher.store_join_state(msgspec.msgpack.encode(terms), memory)
        return _start_engine(rank, terms, settings, memory, listeners), terms


def start_late(
    rank: int, settings: Settings, launcher: AgentClient
) -> tuple[_engine.Engine, JobConfig, messages.ProcessId]:
    """As the replacement of that rank, in a spare place."""
    kit, memory = launcher.fetch_join_state()
    with ExitStack() as cleanup:
        if memory >= 0:
            cleanup.callback(os.close, memory)
        _check_protocol(kit, "the job", "its replacement")
        terms = records.decode(kit, JobConfig, "the launcher")
        _check_agreement({"the job": terms.settings, "its replacement": settings.shared()})
        peer = terms.size + terms.here * launcher.spares + launcher.incarnation - 1
        listeners: list[int] = []
        port = 0
        if terms.ports:
            from ringway.comm.net import routes

            listeners, port = routes.listen(terms.decode_sites(), terms.here, cleanup)
        engine = _start_engine(peer, terms, settings, memory, listeners)
        return engine, terms, messages.ProcessId(rank, launcher.incarnation, peer, port)


def _start_engine(
    peer: int, terms: JobConfig, settings: Settings, memory: int, listeners: list[int]
) -> _engine.Engine:
    peers = len(terms.host_of)
    spares = peers - terms.size
    config = _configure(peer, peers, settings, terms.crowded[terms.here], terms.single_copy, spares)
    if not terms.ports:
        return _engine.Engine(config, memory)

    from ringway.comm.net import routes

    speaks = peer == terms.host_of.index(terms.here)
    candidates = routes.choose(terms.decode_sites(), terms.here, speaks)
    endpoints = list(zip(terms.host_of, terms.ports + (0,) * spares, strict=True))
    rails = routes.NetworkConfig(
        terms.key, listeners, terms.neighbours, candidates, endpoints, terms.only_tcp
    )
    return _engine.Engine(config, memory, rails)


def await_watch(engine: _engine.Engine, terms: JobConfig, rank: int) -> None:
    """Each rank watches the next on another host. Until a rail to it has been up, its death would
    look like a wrong set-up. If none comes up soon, the first call says why."""
    near = {rank} if terms.only_tcp else set(terms.neighbours)
    following = (step % terms.size for step in range(rank, rank + terms.size))
    watched = next((peer for peer in following if peer not in near), rank)
    deadline = time.monotonic() + _WATCH_PATIENCE
    while (paths := engine.paths(watched)) and time.monotonic() < deadline:
        if any(up for _, up, *_ in paths):
            return
        time.sleep(0.002)


def _greet(
    rendezvous: Rendezvous, settings: Settings, door: shared_memory.HostProbe, bait: arrays.Array
) -> list[Hello]:
    lineage = children.Lineage()
    own = Hello(
        protocol=PROTOCOL,
        settings=settings.shared(),
        cpus=sorted(os.sched_getaffinity(0)),
        quota=cpu_quota(),
        probe=(os.getpid(), arrays.address(bait), int(bait[0])),
        door=door.name,
        nonce=os.urandom(16),
        program=lineage.program,
    )
    hellos = []
    for rank, body in enumerate(rendezvous.exchange(msgspec.msgpack.encode(own))):
        sender = rendezvous.name(rank)
        _check_protocol(body, sender, rendezvous.name(rendezvous.rank))
        hellos.append(records.decode(body, Hello, sender))
    _check_agreement({f"rank {rank}": hello.settings for rank, hello in enumerate(hellos)})
    members = {hello.probe[0] for hello in hellos}
    lineage.check(rendezvous.rank, [hello.program for hello in hellos], members)
    return hellos


def _check_protocol(record: bytes, sender: str, receiver: str) -> None:
    if (protocol := records.decode(record, Version, sender).protocol) != PROTOCOL:
        raise errors.MismatchError(
            f"{sender} runs a version of ringway with protocol {protocol}, and "
            f"{receiver} one with protocol {PROTOCOL}. Install the same version for all ranks."
        )


def _check_agreement(shared: dict[str, dict[str, str]]) -> None:
    """Of the shared settings, by who has them."""
    (first, expected), *others = shared.items()
    for other, given in others:
        for name, value in expected.items():
            if given.get(name) != value:
                raise errors.MismatchError(
                    f"ranks disagree on the setting {name}\n"
                    f"  {first} has {value}\n"
                    f"  {other} has {given.get(name)}\n"
                    "Every rank must have the same value for it."
                )


def _find_hosts(
    rendezvous: Rendezvous, door: shared_memory.HostProbe, hellos: list[Hello]
) -> tuple[int, ...]:
    own = door.find_first([hello.door for hello in hellos[: rendezvous.rank]])
    firsts = rendezvous.share(own, _Unsigned)
    for rank, first in enumerate(firsts):
        if first > rank or firsts[first] != first:
            raise records.malformed(
                rendezvous.name(rank), f"rank {first} is not the first of a host"
            )
    numbers = {first: number for number, first in enumerate(sorted(set(firsts)))}
    return tuple(numbers[first] for first in firsts)


def _share_memory(
    rendezvous: Rendezvous,
    door: shared_memory.HostProbe,
    seats: list[int],
    hellos: list[Hello],
    settings: Settings,
    cleanup: ExitStack,
) -> tuple[int, bool]:
    """The memory with those peers' seats, and whether they can all read from each other."""
    if len(seats) == 1:
        rendezvous.share(False, bool)
        return -1, False
    near = [peer for peer in seats if peer < len(hellos)]
    seat = near.index(rendezvous.rank)
    if seat == 0:
        memory = shared_memory.create_memory(_memory_size(len(seats), settings))
        cleanup.callback(os.close, memory)
        door.hand_out(memory)
    # Around a ring, every rank is tried once as the reader and once as the one that is read.
    probe = hellos[near[(seat + 1) % len(near)]].probe
    wanted = settings.single_copy_limit > 0 and settings.transport != "tcp"
    can_read = rendezvous.share(wanted and _engine.can_read(*probe), bool)
    if seat != 0:
        memory = door.take()
        cleanup.callback(os.close, memory)
    return memory, all(can_read[peer] for peer in near)


def _is_crowded(hellos: list[Hello]) -> bool:
    cores = len({cpu for hello in hellos for cpu in hello.cpus})
    quotas = [hello.quota for hello in hellos if hello.quota is not None]
    return len(hellos) > min([cores, *quotas])


def _memory_size(seats: int, settings: Settings) -> int:
    return _configure(0, seats, settings).shared_memory_per_rank * seats


def _configure(
    peer: int,
    peers: int,
    settings: Settings,
    crowded: bool = False,
    single_copy: bool = False,
    spares: int = 0,
) -> _engine.Config:
    return _engine.Config(
        peer=peer,
        peers=peers,
        spares=spares,
        oversubscribed=crowded,
        inline_limit=settings.inline_limit,
        eager_limit=settings.eager_limit,
        single_copy_limit=settings.single_copy_limit if single_copy else 0,
        segment_size=settings.segment_size,
        buffer_memory=settings.buffer_memory,
        timeout=settings.timeout,
        warn_after=settings.warn_after,
        heartbeat_timeout=settings.heartbeat_timeout,
    )


@contextmanager
def naming_limits(identity: Identity, settings: Settings, spares: int = 0) -> Iterator[None]:
    """Turns running out of something into an error that says which limit to raise."""
    try:
        yield
    except OSError as error:
        size = _memory_size(identity.size + spares, settings)
        memory = f"up to {format_size(size)} of shared memory"
        lower = f"or lower the setting buffer_memory{' or --restarts' if spares else ''}"
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        descriptors = (
            f"is out of file descriptors: it may have {files}, and needs about "
            f"{identity.size + 4} more while the job starts. Raise the limit with `ulimit -n`"
        )
        problem = {
            errno.EMFILE: descriptors,
            errno.ETOOMANYREFS: descriptors,
            errno.ENOMEM: f"cannot map {memory}. Raise the limit with `ulimit -v`, {lower}",
            errno.ENOSPC: f"cannot reserve {memory}. Raise vm.overcommit_ratio, {lower}",
            errno.EFBIG: f"cannot create {memory}. Raise the limit with `ulimit -f`, {lower}",
            errno.EAGAIN: "cannot start a thread. Raise the limit with `ulimit -u` or `ulimit -v`",
        }.get(error.errno or 0)
        if problem is None:
            raise
        raise errors.Error(f"rank {identity.rank} {problem}.") from error
