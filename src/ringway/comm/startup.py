"""What the ranks settle when they meet: their settings, their hosts, and the way to each other."""

import errno
import os
import resource
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ringway import _engine, errors
from ringway.comm import arrays, neighbours, records
from ringway.comm.identity import Identity
from ringway.comm.meeting import Meeting
from ringway.settings import Settings
from ringway.topology.cpus import cpu_quota
from ringway.units import format_size

if TYPE_CHECKING:
    from ringway.comm.matching import Host

PROTOCOL = 2  # of records, frames, shared memory and plans; all ranks must have the same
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


class Terms(NamedTuple):
    """What all ranks have found out together."""

    host_of: tuple[int, ...] = (0,)  # by rank; hosts are numbered by their first ranks
    hosts: "list[Host] | None" = None  # described only if there are several
    crowded: bool = False  # on any host
    single_copy: bool = False  # on this one


def start_alone(settings: Settings) -> tuple[_engine.Engine, Terms]:
    return _engine.Engine(_configure(0, 1, settings), -1), Terms()


def start_together(
    meeting: Meeting, identity: Identity, settings: Settings
) -> tuple[_engine.Engine, Terms]:
    rank, size, venue, _ = identity
    assert venue is not None
    bait = np.frombuffer(os.urandom(8), np.uint64)
    with ExitStack() as cleanup:
        with neighbours.Door() as door:
            hellos = _greet(meeting, settings, door, bait)
            host_of = _find_hosts(meeting, door, hellos)
            hosts: list[list[int]] = [[] for _ in range(max(host_of) + 1)]
            for peer, host in enumerate(host_of):
                hosts[host].append(peer)
            near = [rank] if settings.transport == "tcp" else hosts[host_of[rank]]
            memory, single_copy = _share_memory(meeting, door, near, hellos, settings, cleanup)

        crowded = [_is_crowded([hellos[peer] for peer in ranks]) for ranks in hosts]
        config = _configure(rank, size, settings, crowded[host_of[rank]], single_copy)
        terms = Terms(host_of, None, any(crowded), single_copy)
        if len(near) == size:
            return _engine.Engine(config, memory), terms

        from ringway.comm import network

        described = network.exchange_hosts(meeting, [ranks[0] for ranks in hosts], settings)
        key = venue.secret.derive(b"rails", hellos[0].nonce)[:16]
        rails = network.connect(meeting, described, host_of, near, key, cleanup)
        return _engine.Engine(config, memory, rails), terms._replace(hosts=described)


def await_watch(engine: _engine.Engine, watched: int) -> None:
    """Each rank watches the next. Until a rail to it has been up, its death would look like a
    firewall. If none comes up soon, the first call says why."""
    deadline = time.monotonic() + _WATCH_PATIENCE
    while (paths := engine.paths(watched)) and time.monotonic() < deadline:
        if any(up for _, up, *_ in paths):
            return
        time.sleep(0.002)


def _greet(
    meeting: Meeting, settings: Settings, door: neighbours.Door, bait: NDArray[np.uint64]
) -> list[Hello]:
    own = Hello(
        protocol=PROTOCOL,
        settings=settings.shared(),
        cpus=sorted(os.sched_getaffinity(0)),
        quota=cpu_quota(),
        probe=(os.getpid(), arrays.address(bait), int(bait[0])),
        door=door.name,
        nonce=os.urandom(16),
    )
    hellos = []
    for rank, body in enumerate(meeting.exchange(msgspec.msgpack.encode(own))):
        sender = meeting.name(rank)
        if (protocol := records.decode(body, Version, sender).protocol) != PROTOCOL:
            raise errors.MismatchError(
                f"{sender} runs a version of ringway with protocol {protocol}, and "
                f"{meeting.name(meeting.rank)} one with protocol {PROTOCOL}. "
                "Install the same version for all ranks."
            )
        hellos.append(records.decode(body, Hello, sender))
    _check_agreement(hellos)
    return hellos


def _check_agreement(hellos: list[Hello]) -> None:
    for rank, hello in enumerate(hellos):
        for name, value in hellos[0].settings.items():
            if hello.settings.get(name) != value:
                raise errors.MismatchError(
                    f"ranks disagree on the setting {name}\n"
                    f"  rank 0 has {value}\n"
                    f"  rank {rank} has {hello.settings.get(name)}\n"
                    "Every rank must have the same value for it."
                )


def _find_hosts(meeting: Meeting, door: neighbours.Door, hellos: list[Hello]) -> tuple[int, ...]:
    own = door.find_first([hello.door for hello in hellos[: meeting.rank]])
    firsts = meeting.share(own, _Unsigned)
    for rank, first in enumerate(firsts):
        if first > rank or firsts[first] != first:
            raise records.malformed(meeting.name(rank), f"rank {first} is not the first of a host")
    numbers = {first: number for number, first in enumerate(sorted(set(firsts)))}
    return tuple(numbers[first] for first in firsts)


def _share_memory(
    meeting: Meeting,
    door: neighbours.Door,
    near: list[int],
    hellos: list[Hello],
    settings: Settings,
    cleanup: ExitStack,
) -> tuple[int, bool]:
    """The memory of the `near` ranks, and whether they can all read from each other."""
    if len(near) == 1:
        meeting.share(False, bool)
        return -1, False
    seat = near.index(meeting.rank)
    if seat == 0:
        memory = neighbours.create_memory(_memory_size(len(near), settings))
        cleanup.callback(os.close, memory)
        door.hand_out(memory)
    # Around a ring, every rank is tried once as the reader and once as the one that is read.
    probe = hellos[near[(seat + 1) % len(near)]].probe
    can_read = meeting.share(settings.single_copy_limit > 0 and _engine.can_read(*probe), bool)
    if seat != 0:
        memory = door.take()
        cleanup.callback(os.close, memory)
    return memory, all(can_read[peer] for peer in near)


def _is_crowded(hellos: list[Hello]) -> bool:
    cores = len({cpu for hello in hellos for cpu in hello.cpus})
    quotas = [hello.quota for hello in hellos if hello.quota is not None]
    return len(hellos) > min([cores, *quotas])


def _memory_size(seats: int, settings: Settings) -> int:
    return _configure(0, seats, settings).seat_size * seats


def _configure(
    rank: int, size: int, settings: Settings, crowded: bool = False, single_copy: bool = False
) -> _engine.Config:
    return _engine.Config(
        peer=rank,
        peers=size,
        crowded=crowded,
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
def naming_limits(identity: Identity, settings: Settings) -> Iterator[None]:
    """Turns running out of something into an error that says which limit to raise."""
    try:
        yield
    except OSError as error:
        memory = f"up to {format_size(_memory_size(identity.size, settings))} of shared memory"
        lower = "or lower the setting buffer_memory"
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
