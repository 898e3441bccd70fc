"""Arranging a rendezvous through a key-value store, such as the one that PyTorch opens.

A store may still hold what an earlier job left there. So each rank leaves a fresh nonce, and trusts
only an invitation that repeats it. It then answers whether rank 0's Unix socket is within its
reach, and rank 0 opens a TCP port only if some rank's is not.
"""

import contextlib
import os
import socket
import time
from typing import Protocol, TypeVar

import msgspec

from ringway.comm.bootstrap import records
from ringway.comm.bootstrap.deadline import Deadline
from ringway.comm.bootstrap.endpoints import Connector, Endpoint, UnixEndpoint
from ringway.control.auth import Secret
from ringway.settings import Settings

_PAUSE = 0.1  # the most seconds between two looks at the store

T = TypeVar("T")


class Store(Protocol):
    """With torch's `check` as well, a wait can be interrupted, and names who is absent."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...  # waits for the key


class RankInfo(msgspec.Struct):
    nonce: bytes
    job: str = ""  # whose invitation it has seen
    near: bool = False


class RootInfo(msgspec.Struct):
    job: str
    nonces: list[bytes | None]  # of ranks 1 and up


class BoundEndpoint(UnixEndpoint):
    """Rank 0's endpoint, at which it has had to listen before the rendezvous."""

    listeners: list[socket.socket]

    def listen(self) -> list[socket.socket]:
        return self.listeners


class TypedStore:
    """A store, with typed values."""

    def __init__(self, store: Store, patience: Deadline) -> None:
        self._store = store
        self._patience = patience

    def post(self, key: str, value: msgspec.Struct) -> None:
        self._store.set(f"ringway/{key}", msgspec.msgpack.encode(value))

    def look(self, key: str, kind: type[T]) -> T | None:
        key = f"ringway/{key}"
        if (check := getattr(self._store, "check", None)) and not check([key]):
            return None
        return records.decode(self._store.get(key), kind, f"the rank that set {key} in the store")

    def wait_for(self, absent: list[int]) -> None:
        self._patience.check(absent)
        time.sleep(self._patience.pause(_PAUSE))


def arrange(store: Store, rank: int, size: int, settings: Settings) -> Connector:
    board = TypedStore(store, Deadline(rank, settings))
    return _invite(board, size, settings) if rank == 0 else _accept(board, rank, settings)


def _invite(board: TypedStore, size: int, settings: Settings) -> Endpoint:
    job = os.urandom(32).hex()
    endpoint = BoundEndpoint(job, _secret(job, settings))
    with contextlib.ExitStack() as on_failure:
        endpoint.listeners = [on_failure.enter_context(one) for one in UnixEndpoint(job).listen()]
        if not all(guest.near for guest in _gather(board, job, size)):
            from ringway.comm.net import routes

            listeners, directions = routes.open_rendezvous(settings)
            endpoint.listeners += map(on_failure.enter_context, listeners)
            board.post(f"directions/{job}", directions)
        on_failure.pop_all()
    return endpoint


def _gather(board: TypedStore, job: str, size: int) -> list[RankInfo]:
    """Keep the invitation up to date until all have answered it."""
    guests: dict[int, RankInfo | None] = dict.fromkeys(range(1, size))
    absent, posted = list(guests), None
    while True:
        guests |= {rank: board.look(f"guest/{rank}", RankInfo) for rank in absent}
        answered = {rank: guest for rank, guest in guests.items() if guest and guest.job == job}
        if not (absent := [rank for rank in absent if rank not in answered]):
            return list(answered.values())
        invitation = RootInfo(job, [guest.nonce if guest else None for guest in guests.values()])
        if invitation != posted:
            board.post("invitation", posted := invitation)
        board.wait_for(absent)


def _accept(board: TypedStore, rank: int, settings: Settings) -> Connector:
    nonce = os.urandom(16)
    board.post(f"guest/{rank}", RankInfo(nonce))
    while not (seen := board.look("invitation", RootInfo)) or nonce not in seen.nonces:
        board.wait_for([0])
    endpoint = UnixEndpoint(seen.job, _secret(seen.job, settings))
    near = False
    with contextlib.suppress(PermissionError):  # another user's process is reached by TCP
        for connection in endpoint.dial():
            connection.close()
            near = True
    board.post(f"guest/{rank}", RankInfo(nonce, seen.job, near))
    if near:
        return endpoint

    from ringway.comm.net import routes

    while not (directions := board.look(f"directions/{seen.job}", routes.Advertisement)):
        latest = board.look("invitation", RootInfo) or seen
        board.wait_for([peer for peer, known in enumerate(latest.nonces, 1) if not known] or [0])
    return routes.AdvertisedEndpoint(directions, endpoint.secret, settings)


def _secret(job: str, settings: Settings) -> Secret:
    """Whoever can read the store knows `job`. A token keeps even them out."""
    return Secret(os.fsencode(job + (settings.token or "")))
