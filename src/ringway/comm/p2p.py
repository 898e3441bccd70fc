"""Turns the arguments of a send or a receive into an operation for the engine, or refuses them."""

from enum import IntEnum
from typing import Any

import numpy as np

from ringway import _engine
from ringway.comm import arguments, arrays
from ringway.comm.arrays import Array
from ringway.comm.collectives import Prepared, nothing
from ringway.comm.dtypes import datatype_of
from ringway.comm.requests import Status


class Channel(IntEnum):
    """The kinds of message. A receive matches only messages of its own channel."""

    ARRAYS = 0
    OBJECTS = 1
    OBJECT_BUFFERS = 2  # the large buffers of `send_object`
    COLLECTIVE_BUFFERS = 3  # the large buffers of `gather_object` and `scatter_object`
    STORE = 4  # the messages that replace PyTorch's store


class Messages:
    """Prepares one group's sends and receives. The methods take the arguments of `Group`'s."""

    def __init__(self, handle: _engine.GroupHandle, size: int) -> None:
        self.handle = handle
        self.size = size

    def destination(self, dest: int, tag: int) -> tuple[int, int]:
        """Check the arguments of a send, and return the tag and the rank."""
        return arguments.tag(tag), arguments.rank(dest, "dest", self.size)

    def origin(self, source: int | None, tag: int | None) -> tuple[int, int]:
        """Check the arguments of a receive, and return the tag and the rank. None becomes ANY."""
        return (
            arguments.ANY if tag is None else arguments.tag(tag),
            arguments.ANY if source is None else arguments.rank(source, "source", self.size),
        )

    def send(self, x: Any, dest: int, tag: int, *, blocking: bool) -> Prepared:
        memory = arrays.packed(arrays.view(x, "x"))
        tag, dest = self.destination(dest, tag)
        operation = self.handle.send(
            Channel.ARRAYS, tag, dest, memory, memory.nbytes, blocking, datatype_of(memory.dtype)
        )
        return Prepared(operation, nothing)

    def receive(self, x: Any, source: int | None, tag: int | None, name: str = "x") -> Prepared:
        array = arrays.writable_view(x, name)
        # Raw bytes may end within an element, whose other bytes must then stay as they are.
        target = arrays.OutputBuffer(x, array, keep=True)
        tag, source = self.origin(source, tag)
        operation = self.handle.receive(
            Channel.ARRAYS, tag, source, target.memory, array.nbytes, datatype_of(array.dtype)
        )
        target.attach(operation)
        return Prepared(operation, lambda: Status(*operation.status()))

    def exchange(self, x: Any, dest: int, out: Any, source: int | None, tag: int) -> Status:
        """Run a `sendrecv`."""
        outgoing: Array = arrays.view(x, "x")
        if np.may_share_memory(outgoing, arrays.writable_view(out, "out")):
            outgoing = outgoing.copy()
        send = self.send(outgoing, dest, tag, blocking=True)
        receive = self.receive(out, source, tag, "out")
        receive.operation.start()
        try:
            send.run()
        except BaseException:
            receive.operation.abandon()
            raise
        status: Status = receive.run()
        return status
