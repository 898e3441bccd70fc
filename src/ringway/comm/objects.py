"""Sends Python objects as pickles of protocol 5, whose large buffers need no copy.

An object becomes one block of data and any number of out-of-band buffers. The data holds the
pickle, the buffers' sizes, and a trailer. Each buffer is sent from its own memory, and received
into the memory that the new object will use.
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

_MIN_OUT_OF_BAND = 64 * KiB  # Below this size, a copy costs less than a message.
_TRAILER = struct.Struct("II")  # the tag of the buffers, and their number


class _Pickled(NamedTuple):
    """A pickled object: its data, its out-of-band buffers, and the tag that those are sent with."""

    data: Array
    buffers: list[Array]
    tag: int = 0

    @classmethod
    def pack(cls, obj: object, tag: int = 0) -> "_Pickled":
        buffers: list[Array] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            memory = buffer.raw()
            if len(memory) >= _MIN_OUT_OF_BAND:
                buffers.append(np.frombuffer(memory, np.uint8))
            return len(memory) < _MIN_OUT_OF_BAND

        try:
            body = pickle.dumps(obj, protocol=5, buffer_callback=stays_in_pickle)
        except (pickle.PicklingError, AttributeError):
            # The object cannot be imported by name, like a lambda or a local class.
            import cloudpickle

            buffers.clear()
            body = cloudpickle.dumps(obj, protocol=5, buffer_callback=stays_in_pickle)
        sizes = struct.pack(f"{len(buffers)}Q", *map(len, buffers))
        data = b"".join((body, sizes, _TRAILER.pack(tag, len(buffers))))
        return cls(np.frombuffer(data, np.uint8), buffers, tag)

    @classmethod
    def expect(cls, data: Array) -> "_Pickled":
        """Allocate the buffers that `data` announces."""
        end = len(data) - _TRAILER.size
        tag, count = _TRAILER.unpack_from(data.data, end)
        sizes = struct.unpack_from(f"{count}Q", data.data, end - 8 * count)
        return cls(data, [np.empty(size, np.uint8) for size in sizes], tag)

    def unpack(self) -> Any:
        return pickle.loads(self.data.data, buffers=self.buffers)  # It ignores what follows.


class Objects:
    """Runs one group's object calls. The methods take the arguments of `Group`'s."""

    def __init__(self, collectives: Collectives, messages: Messages) -> None:
        self._collectives = collectives
        self._messages = messages
        self._handle = collectives.handle
        self._rank = collectives.rank
        self._size = collectives.size
        self._sent = itertools.count()  # gives tags that keep different threads' buffers apart

    def send(self, obj: object, dest: int, tag: int) -> None:
        tag, dest = self._messages.destination(dest, tag)
        pickled = _Pickled.pack(obj, next(self._sent) % arguments.MAX_TAG)
        self._handle.send(Channel.OBJECTS, tag, dest, pickled.data, len(pickled.data), True).run()
        if pickled.buffers:
            with self._collectives.revoke_on_error():
                self._send_buffers(Channel.OBJECT_BUFFERS, pickled, dest)

    def receive(self, source: int | None, tag: int | None) -> tuple[Any, Status]:
        tag, source = self._messages.origin(source, tag)
        operation = self._handle.receive(Channel.OBJECTS, tag, source, None, 0)
        operation.run()
        source, tag, nbytes = operation.status()
        with self._collectives.revoke_on_error():
            pickled = _Pickled.expect(operation.take_allocated())
            self._receive_buffers(Channel.OBJECT_BUFFERS, pickled, source)
        return pickled.unpack(), Status(source, tag, nbytes + sum(map(len, pickled.buffers)))

    def broadcast(self, obj: Any, root: int) -> Any:
        calls = self._collectives.with_purpose(Purpose.BROADCAST_OBJECT)
        root = arguments.rank(root, "root", self._size)
        own = _Pickled.pack(obj) if self._rank == root else None
        length = calls.broadcast(len(own.data) if own else 0, root).run()
        with self._collectives.revoke_on_error():
            data = calls.broadcast(own.data if own else np.empty(length, np.uint8), root).run()
            pickled = own or _Pickled.expect(data)
            for buffer in pickled.buffers:
                calls.broadcast(buffer, root).run()
        return obj if own else pickled.unpack()

    def allgather(self, obj: Any) -> list[Any]:
        calls = self._collectives.with_purpose(Purpose.ALLGATHER_OBJECT)
        own = _Pickled.pack(obj)
        lengths = calls.allgather(len(own.data), None, None).run()
        with self._collectives.revoke_on_error():
            pickles = self._expect_all(calls.allgather(own.data, None, lengths).run(), lengths, own)
            for rank, pickled in enumerate(pickles):
                for buffer in pickled.buffers:
                    calls.broadcast(buffer, rank).run()
        return [obj if pickled is own else pickled.unpack() for pickled in pickles]

    def gather(self, obj: Any, root: int) -> list[Any] | None:
        calls = self._collectives.with_purpose(Purpose.GATHER_OBJECT)
        root = arguments.rank(root, "root", self._size)
        own = _Pickled.pack(None if self._rank == root else obj)
        lengths = calls.gather(len(own.data), root, None, None).run()
        with self._collectives.revoke_on_error():
            joined = calls.gather(own.data, root, None, lengths).run()
            if self._rank != root:
                self._send_buffers(Channel.COLLECTIVE_BUFFERS, own, root)
                return None
            pickles = self._expect_all(joined, lengths, own)
            for rank, pickled in enumerate(pickles):
                self._receive_buffers(Channel.COLLECTIVE_BUFFERS, pickled, rank)
        return [obj if pickled is own else pickled.unpack() for pickled in pickles]

    def scatter(self, objs: Sequence[Any] | None, root: int) -> Any:
        calls = self._collectives.with_purpose(Purpose.SCATTER_OBJECT)
        root = arguments.rank(root, "root", self._size)
        items = self._check_items(objs) if self._rank == root else []
        pickles = [_Pickled.pack(None if rank == root else obj) for rank, obj in enumerate(items)]
        lengths = np.array([len(pickled.data) for pickled in pickles], np.int64)
        (length,) = calls.scatter(lengths, root, np.empty(1, np.int64), None).run()
        with self._collectives.revoke_on_error():
            data = np.empty(length, np.uint8)
            if self._rank == root:
                joined = np.concatenate([pickled.data for pickled in pickles])
                calls.scatter(joined, root, data, lengths).run()
                for rank, pickled in enumerate(pickles):
                    self._send_buffers(Channel.COLLECTIVE_BUFFERS, pickled, rank)
                return items[root]
            pickled = _Pickled.expect(calls.scatter(None, root, data, None).run())
            self._receive_buffers(Channel.COLLECTIVE_BUFFERS, pickled, root)
        return pickled.unpack()

    def _check_items(self, objs: Any) -> list[Any]:
        if isinstance(objs, Mapping | Set):
            raise TypeError(f"objs must be a sequence in rank order, not a {type(objs).__name__}")
        try:
            items = list(objs)
        except TypeError:
            raise TypeError(f"objs must have one object per rank, not be {objs!r}") from None
        if len(items) != self._size:
            raise ValueError(f"objs has {len(items)} objects, but the group has {self._size} ranks")
        return items

    def _expect_all(self, joined: Array, lengths: Array, own: _Pickled) -> list[_Pickled]:
        each = np.split(joined, np.cumsum(lengths[:-1]))
        return [own if r == self._rank else _Pickled.expect(data) for r, data in enumerate(each)]

    def _send_buffers(self, channel: Channel, pickled: _Pickled, dest: int) -> None:
        for buffer in pickled.buffers:
            self._handle.send(channel, pickled.tag, dest, buffer, len(buffer), True).run()

    def _receive_buffers(self, channel: Channel, pickled: _Pickled, source: int) -> None:
        for buffer in pickled.buffers:
            self._handle.receive(channel, pickled.tag, source, buffer, len(buffer)).run()
