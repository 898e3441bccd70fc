"""Python objects: pickled with protocol 5, so that large buffers travel without a copy.

An object becomes a *letter* and its *attachments*. The letter holds the attachments' sizes, and
the pickle. Each attachment is sent from where it lies, and received where it will stay.
"""

import itertools
import pickle
import struct
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from ringway.comm import arguments
from ringway.comm.arrays import Array
from ringway.comm.collectives import Collectives, Purpose
from ringway.comm.p2p import Channel, Messages
from ringway.comm.requests import Status
from ringway.units import KiB

_SMALLEST_ATTACHMENT = 64 * KiB  # below this, a copy costs less than a message
_HEAD = struct.Struct("II")  # the tag of the attachments, and their number


class _Pickled(NamedTuple):
    letter: Array
    attachments: list[Array]
    tag: int = 0

    @classmethod
    def pack(cls, obj: object, tag: int = 0) -> "_Pickled":
        attachments: list[Array] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            memory = buffer.raw()
            if len(memory) >= _SMALLEST_ATTACHMENT:
                attachments.append(np.frombuffer(memory, np.uint8))
            return len(memory) < _SMALLEST_ATTACHMENT

        try:
            body = pickle.dumps(obj, protocol=5, buffer_callback=stays_in_pickle)
        except (pickle.PicklingError, AttributeError):
            # It has no name to be imported by, like a lambda or a local class.
            import cloudpickle

            attachments.clear()
            body = cloudpickle.dumps(obj, protocol=5, buffer_callback=stays_in_pickle)
        sizes = struct.pack(f"{len(attachments)}Q", *map(len, attachments))
        letter = b"".join((body, sizes, _HEAD.pack(tag, len(attachments))))
        return cls(np.frombuffer(letter, np.uint8), attachments, tag)

    @classmethod
    def expect(cls, letter: Array) -> "_Pickled":
        """A parcel with room for the attachments that `letter` announces."""
        end = len(letter) - _HEAD.size
        tag, count = _HEAD.unpack_from(letter.data, end)
        sizes = struct.unpack_from(f"{count}Q", letter.data, end - 8 * count)
        return cls(letter, [np.empty(size, np.uint8) for size in sizes], tag)

    def unpack(self) -> Any:
        return pickle.loads(self.letter.data, buffers=self.attachments)  # it stops at its own end


class Objects:
    def __init__(self, collectives: Collectives, messages: Messages) -> None:
        self._collectives = collectives
        self._messages = messages
        self._handle = collectives.handle
        self._rank = collectives.rank
        self._size = collectives.size
        self._sent = itertools.count()  # keeps the attachments of different threads apart

    def send(self, obj: object, dest: int, tag: int) -> None:
        tag, dest = self._messages.destination(dest, tag)
        parcel = _Pickled.pack(obj, next(self._sent) % arguments.MAX_TAG)
        self._handle.send(Channel.OBJECTS, tag, dest, parcel.letter, len(parcel.letter), True).run()
        if parcel.attachments:
            with self._collectives.committed():
                self._send_attachments(Channel.ATTACHMENTS, parcel, dest)

    def receive(self, source: int | None, tag: int | None) -> tuple[Any, Status]:
        tag, source = self._messages.origin(source, tag)
        operation = self._handle.receive(Channel.OBJECTS, tag, source, None, 0)
        operation.run()
        source, tag, nbytes = operation.status()
        with self._collectives.committed():
            parcel = _Pickled.expect(operation.take_allocated())
            self._receive_attachments(Channel.ATTACHMENTS, parcel, source)
        return parcel.unpack(), Status(source, tag, nbytes + sum(map(len, parcel.attachments)))

    def broadcast(self, obj: Any, root: int) -> Any:
        calls = self._collectives.on_behalf_of(Purpose.BROADCAST_OBJECT)
        root = arguments.rank(root, "root", self._size)
        own = _Pickled.pack(obj) if self._rank == root else None
        length = calls.broadcast(len(own.letter) if own else 0, root).run()
        with self._collectives.committed():
            letter = calls.broadcast(own.letter if own else np.empty(length, np.uint8), root).run()
            parcel = own or _Pickled.expect(letter)
            for attachment in parcel.attachments:
                calls.broadcast(attachment, root).run()
        return obj if own else parcel.unpack()

    def allgather(self, obj: Any) -> list[Any]:
        calls = self._collectives.on_behalf_of(Purpose.ALLGATHER_OBJECT)
        own = _Pickled.pack(obj)
        lengths = calls.allgather(len(own.letter), None, None).run()
        with self._collectives.committed():
            parcels = self._expect_all(
                calls.allgather(own.letter, None, lengths).run(), lengths, own
            )
            for rank, parcel in enumerate(parcels):
                for attachment in parcel.attachments:
                    calls.broadcast(attachment, rank).run()
        return [obj if parcel is own else parcel.unpack() for parcel in parcels]

    def gather(self, obj: Any, root: int) -> list[Any] | None:
        calls = self._collectives.on_behalf_of(Purpose.GATHER_OBJECT)
        root = arguments.rank(root, "root", self._size)
        own = _Pickled.pack(None if self._rank == root else obj)
        lengths = calls.gather(len(own.letter), root, None, None).run()
        with self._collectives.committed():
            letters = calls.gather(own.letter, root, None, lengths).run()
            if self._rank != root:
                self._send_attachments(Channel.SHARES, own, root)
                return None
            parcels = self._expect_all(letters, lengths, own)
            for rank, parcel in enumerate(parcels):
                self._receive_attachments(Channel.SHARES, parcel, rank)
        return [obj if parcel is own else parcel.unpack() for parcel in parcels]

    def scatter(self, objs: Sequence[Any] | None, root: int) -> Any:
        calls = self._collectives.on_behalf_of(Purpose.SCATTER_OBJECT)
        root = arguments.rank(root, "root", self._size)
        shares = self._check_shares(objs) if self._rank == root else []
        parcels = [_Pickled.pack(None if rank == root else obj) for rank, obj in enumerate(shares)]
        lengths = np.array([len(parcel.letter) for parcel in parcels], np.int64)
        (length,) = calls.scatter(lengths, root, np.empty(1, np.int64), None).run()
        with self._collectives.committed():
            letter = np.empty(length, np.uint8)
            if self._rank == root:
                letters = np.concatenate([parcel.letter for parcel in parcels])
                calls.scatter(letters, root, letter, lengths).run()
                for rank, parcel in enumerate(parcels):
                    self._send_attachments(Channel.SHARES, parcel, rank)
                return shares[root]
            parcel = _Pickled.expect(calls.scatter(None, root, letter, None).run())
            self._receive_attachments(Channel.SHARES, parcel, root)
        return parcel.unpack()

    def _check_shares(self, objs: Any) -> list[Any]:
        if isinstance(objs, Mapping | Set):
            raise TypeError(f"objs must be a sequence in rank order, not a {type(objs).__name__}")
        try:
            shares = list(objs)
        except TypeError:
            raise TypeError(f"objs must have one object per rank, not be {objs!r}") from None
        if len(shares) != self._size:
            raise ValueError(
                f"objs has {len(shares)} objects, but the group has {self._size} ranks"
            )
        return shares

    def _expect_all(self, letters: Array, lengths: Array, own: _Pickled) -> list[_Pickled]:
        each = np.split(letters, np.cumsum(lengths[:-1]))
        return [
            own if r == self._rank else _Pickled.expect(letter) for r, letter in enumerate(each)
        ]

    def _send_attachments(self, channel: Channel, parcel: _Pickled, dest: int) -> None:
        for attachment in parcel.attachments:
            self._handle.send(channel, parcel.tag, dest, attachment, len(attachment), True).run()

    def _receive_attachments(self, channel: Channel, parcel: _Pickled, source: int) -> None:
        for attachment in parcel.attachments:
            self._handle.receive(channel, parcel.tag, source, attachment, len(attachment)).run()
