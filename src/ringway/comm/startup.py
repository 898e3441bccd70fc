"""What the ranks settle when they meet: that their settings agree, and the memory they share."""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ringway import _engine, errors
from ringway.comm import arrays
from ringway.comm.identity import Identity
from ringway.comm.meeting import Meeting
from ringway.settings import Settings
from ringway.topology.cpus import cpu_quota
from ringway.units import format_size

PROTOCOL = 1  # of frames, shared memory and plans; ranks with different ones cannot work together


class Version(msgspec.Struct):
    protocol: int


class Hello(Version):
    settings: dict[str, str]
    cpus: list[int]
    quota: float | None
    probe: tuple[int, int, int]  # a process id, an address in it, and the value there


class Terms(NamedTuple):
    """What all ranks have found out together."""

    crowded: bool = False
    single_copy: bool = False


def start_alone(settings: Settings) -> tuple[_engine.Engine, Terms]:
    config = _configure(Identity(0, 1, ""), settings, Terms())
    return _engine.Engine(config, -1), Terms()


def start_together(
    meeting: Meeting, identity: Identity, settings: Settings
) -> tuple[_engine.Engine, Terms]:
    secret = np.frombuffer(os.urandom(8), np.uint64)
    probe = (os.getpid(), arrays.address(secret), int(secret[0]))
    own = Hello(PROTOCOL, settings.shared(), sorted(os.sched_getaffinity(0)), cpu_quota(), probe)
    hellos = _check_agreement(meeting.exchange(msgspec.msgpack.encode(own)))

    # Around a ring, every rank is tried once as the reader and once as the one that is read.
    neighbour = hellos[(identity.rank + 1) % identity.size]
    can_read = settings.single_copy_limit > 0 and _engine.can_read(*neighbour.probe)
    seat_size = _configure(identity, settings, Terms()).seat_size
    descriptors = [_create_memory(seat_size * identity.size)] if identity.rank == 0 else []
    try:
        single_copy = all(body[0] for body in meeting.exchange(bytes([can_read]), descriptors))
        descriptors = descriptors or [meeting.take_descriptor()]
        terms = Terms(_is_crowded(hellos), single_copy)
        return _engine.Engine(_configure(identity, settings, terms), descriptors[0]), terms
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _check_agreement(bodies: list[bytes]) -> list[Hello]:
    for rank, body in enumerate(bodies):
        if (protocol := msgspec.msgpack.decode(body, type=Version).protocol) != PROTOCOL:
            raise errors.MismatchError(
                f"rank {rank} runs a version of ringway with protocol {protocol}, and this one has "
                f"protocol {PROTOCOL}. Install the same version for all ranks."
            )
    hellos = [msgspec.msgpack.decode(body, type=Hello) for body in bodies]
    for rank, hello in enumerate(hellos):
        for name, value in hellos[0].settings.items():
            if hello.settings[name] != value:
                raise errors.MismatchError(
                    f"ranks disagree on the setting {name}\n"
                    f"  rank 0 has {value}\n"
                    f"  rank {rank} has {hello.settings[name]}\n"
                    "Every rank must have the same value for it."
                )
    return hellos


def _is_crowded(hellos: list[Hello]) -> bool:
    cores = len({cpu for hello in hellos for cpu in hello.cpus})
    quotas = [hello.quota for hello in hellos if hello.quota is not None]
    return len(hellos) > min([cores, *quotas])


def _configure(identity: Identity, settings: Settings, terms: Terms) -> _engine.Config:
    return _engine.Config(
        peer=identity.rank,
        peers=identity.size,
        crowded=terms.crowded,
        inline_limit=settings.inline_limit,
        eager_limit=settings.eager_limit,
        single_copy_limit=settings.single_copy_limit if terms.single_copy else 0,
        segment_size=settings.segment_size,
        buffer_memory=settings.buffer_memory,
        timeout=settings.timeout,
        warn_after=settings.warn_after,
        heartbeat_timeout=settings.heartbeat_timeout,
    )


def _create_memory(size: int) -> int:
    """A memfd has no name to leave behind, and does not count against /dev/shm."""
    descriptor = os.memfd_create("ringway")
    try:
        os.ftruncate(descriptor, size)
        # Under strict accounting, touching a page that cannot be had would be SIGBUS.
        if _overcommit_is_strict():
            os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _overcommit_is_strict() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False


@contextmanager
def naming_limits(identity: Identity, settings: Settings) -> Iterator[None]:
    """Turns running out of something into an error that says which limit to raise."""
    try:
        yield
    except OSError as error:
        shared = _configure(identity, settings, Terms()).seat_size * identity.size
        memory = f"{format_size(shared)} of shared memory"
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
