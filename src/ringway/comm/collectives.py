"""Turns the arguments of a collective into an operation for the engine, or refuses them.

Blocking and non-blocking calls both come here. Nothing is sent until the operation is started.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ringway import _engine
from ringway.comm import arguments, arrays, dtypes, numbers
from ringway.comm.arguments import Counts
from ringway.comm.arrays import Array, OutputBuffer
from ringway.plans import Collective


class Purpose(IntEnum):
    """The reason why ringway itself calls a collective.

    It becomes the call's digest, so the call cannot match one that the program makes.
    """

    NONE = 0
    ALLTOALL = 1  # the exchange of the counts
    SPLIT = 2
    BROADCAST_OBJECT = 3
    GATHER_OBJECT = 4
    ALLGATHER_OBJECT = 5
    SCATTER_OBJECT = 6
    REORDER = 7
    AGREE = 8


_UNTYPED = dtypes.Element(dtypes.UNTYPED, 1, 0)


class Prepared(NamedTuple):
    """An operation that has not started, and the function that returns its result."""

    operation: _engine.Operation
    finish: Callable[[], Any]  # Call it only after the operation has succeeded.

    def run(self) -> Any:
        self.operation.run()
        return self.finish()


def nothing() -> None:
    return None


class Collectives:
    """Prepares one group's collective calls. The methods take the arguments of `Group`'s."""

    def __init__(
        self, handle: _engine.GroupHandle, rank: int, size: int, purpose: Purpose = Purpose.NONE
    ):
        self.handle = handle
        self.rank = rank
        self.size = size
        self._purpose = purpose

    def with_purpose(self, purpose: Purpose) -> "Collectives":
        return Collectives(self.handle, self.rank, self.size, purpose)

    @contextmanager
    def revoke_on_error(self) -> Iterator[None]:
        """Revoke the group if the block raises. Use it once peers have seen a call begin."""
        try:
            yield
        except BaseException:
            self.handle.interrupt()
            raise

    def barrier(self) -> Prepared:
        operation = self.handle.collective(
            Collective.BARRIER, 0, 0, None, None, 0, 0, self._purpose
        )
        return Prepared(operation, nothing)

    def reduction(self, kind: Collective, x: Any, op: str, out: Any, root: int = 0) -> Prepared:
        """Prepare an allreduce, a reduce or a scan."""
        root = arguments.rank(root, "root", self.size)
        if arrays.is_number(x):
            return self._reduce_number(kind, x, op, out, root)
        array = arrays.view(x, "x")
        code = dtypes.op_code(op, array.dtype)
        if kind is Collective.REDUCE and self.rank != root:
            target, source = None, arrays.packed(array)
        elif out is None:
            target = OutputBuffer(x, arrays.writable_view(x, "x"), keep=True)
            source = target.memory
        else:
            target = OutputBuffer.of(out, array.dtype, array.shape, same_shape=True)
            source = arrays.unaliased(arrays.packed(array), target.memory, unless_at=0)
        return self._prepare(kind, array, array.size, source, target, op=code, root=root)

    def _reduce_number(self, kind: Collective, x: Any, op: str, out: Any, root: int) -> Prepared:
        code, record = numbers.op_code(op, x), numbers.encode(x)
        operation = self.handle.collective(kind, dtypes.NUMBER, 1, record, record, code, root)
        if kind is Collective.REDUCE and self.rank != root:
            return Prepared(operation, nothing)
        if out is None:
            return Prepared(operation, lambda: numbers.decode(record, op, x))
        array = arrays.writable_view(out, "out")
        if array.shape != ():
            raise ValueError(f"out has shape {array.shape}, but the result has shape ()")
        dtypes.op_code(op, array.dtype)  # This refuses a dtype that cannot hold the result.

        def finish() -> Any:
            numbers.store(numbers.decode(record, op, x), array)
            return out

        return Prepared(operation, finish)

    def broadcast(self, x: Any, root: int) -> Prepared:
        root = arguments.rank(root, "root", self.size)
        kind, array = Collective.BROADCAST, arrays.view(x, "x")
        if self.rank == root:
            memory = arrays.packed(array)
            operation = self._operation(kind, array, array.size, memory, memory, 0, root)
            return Prepared(operation, lambda: x)
        target = OutputBuffer(x, array if arrays.is_number(x) else arrays.writable_view(x, "x"))
        return self._prepare(kind, array, array.size, target.memory, target, root=root)

    def allgather(self, x: Any, out: Any, counts: Counts | None) -> Prepared:
        return self._collect(Collective.ALLGATHER, x, out, counts)

    def gather(self, x: Any, root: int, out: Any, counts: Counts | None) -> Prepared:
        root = arguments.rank(root, "root", self.size)
        if self.rank == root:
            return self._collect(Collective.GATHER, x, out, counts, root)
        source = arrays.packed(arrays.view(x, "x"))
        if counts is not None:
            self._own_counts(source, counts)
        return self._prepare(Collective.GATHER, source, source.size, source, None, root=root)

    def scatter(self, x: Any, root: int, out: Any, counts: Counts | None) -> Prepared:
        root = arguments.rank(root, "root", self.size)
        if out is None:
            raise TypeError("scatter needs out, an array for this rank's part, on every rank")
        if self.rank == root:
            source, target, bounds = self._divide(arrays.view(x, "x"), out, counts)
        else:
            if counts is not None:
                arguments.counts(counts, "counts", self.size)
            source, target, bounds = None, OutputBuffer(out, arrays.writable_view(out, "out")), None
        like, count = target.memory if source is None else source, target.memory.size
        return self._prepare(
            Collective.SCATTER, like, count, source, target, root=root, bounds=bounds
        )

    def reduce_scatter(self, x: Any, op: str, out: Any, counts: Counts | None) -> Prepared:
        array = arrays.view(x, "x")
        code = dtypes.op_code(op, array.dtype)
        source, target, bounds = self._divide(array, out, counts)
        return self._prepare(
            Collective.REDUCE_SCATTER, array, array.size, source, target, op=code, bounds=bounds
        )

    def alltoall(
        self, x: Any, out: Any, send_counts: Counts | None, recv_counts: Counts | None
    ) -> Prepared:
        array = arrays.own_part(x, out)
        sent = arguments.division(array, send_counts, "send_counts", self.size)
        received = sent
        if recv_counts is not None:
            received = arguments.counts(recv_counts, "recv_counts", self.size)
        elif send_counts is not None:
            if out is not None:
                arrays.out_view(out, array.dtype)  # A later refusal would revoke the group.
            exchange = self.with_purpose(Purpose.ALLTOALL).alltoall(
                np.array(sent), None, None, None
            )
            received = exchange.run().tolist()
            with self.revoke_on_error():
                return self.alltoall(x, out, sent, received)
        if sent[self.rank] != received[self.rank]:
            raise ValueError(
                f"rank {self.rank} sends {sent[self.rank]} rows to itself by send_counts, "
                f"but expects {received[self.rank]} by recv_counts"
            )
        array = arrays.own_part(array, out, sum(received))
        kind, shape = Collective.ALLTOALL, (sum(received), *array.shape[1:])
        bounds = self._bounds(sent, array), self._bounds(received, array)
        if _lacks_dtype(array, out, shape):
            return self._prepare_untyped(kind, 0, shape, 0, *bounds)
        target = OutputBuffer.of(out, array.dtype, shape)
        source, count = (
            arrays.unaliased(arrays.packed(array), target.memory),
            array.size // self.size,
        )
        if recv_counts is None:
            return self._prepare(kind, array, count, source, target)
        operation = self._operation(kind, array, count, source, target.memory, 0, 0, *bounds)
        return Prepared(operation, target.attach(operation))

    def _collect(
        self, kind: Collective, x: Any, out: Any, counts: Counts | None, root: int = 0
    ) -> Prepared:
        """Prepare the call on a rank that receives every rank's `x`."""
        if counts is None:
            part = arrays.own_part(x, out)
            shape, bounds, before = (self.size, *part.shape), None, self.rank * part.nbytes
        else:
            part = arrays.view(x, "x")
            rows = self._own_counts(part, counts)
            part = arrays.own_part(part, out, sum(rows))
            shape, bounds = (sum(rows), *part.shape[1:]), self._bounds(rows, part)
            before = arguments.bounds(rows, part, part.itemsize)[self.rank]
        count = math.prod(shape) if kind is Collective.ALLGATHER else part.size
        if _lacks_dtype(part, out, shape):
            return self._prepare_untyped(kind, count, shape, root, bounds, bounds)
        target = OutputBuffer.of(out, part.dtype, shape)
        source = arrays.unaliased(arrays.packed(part), target.memory, unless_at=before)
        return self._prepare(kind, part, count, source, target, root=root, bounds=bounds)

    def _divide(
        self, x: Array, out: Any, counts: Counts | None
    ) -> tuple[Array, OutputBuffer, list[int] | None]:
        """Return the input, output and bounds of a rank that divides `x` and keeps one part."""
        rows = arguments.division(x, counts, "counts", self.size)
        target = OutputBuffer.of(out, x.dtype, (rows[self.rank], *x.shape[1:]))
        bounds = None if counts is None else self._bounds(rows, x)
        return arrays.unaliased(arrays.packed(x), target.memory), target, bounds

    def _own_counts(self, x: Array, counts: Counts) -> list[int]:
        """Check `counts`, and that this rank's entry is the length of `x`."""
        rows = arguments.counts(counts, "counts", self.size)
        if rows[self.rank] != arguments.rows(x, "x"):
            raise ValueError(
                f"counts[{self.rank}] is {rows[self.rank]}, "
                f"but axis 0 of x has length {len(x)} on rank {self.rank}"
            )
        return rows

    @staticmethod
    def _bounds(rows: list[int], x: Array) -> list[int]:
        return arguments.bounds(rows, x, dtypes.element_of(x.dtype).scale)

    def _prepare(
        self,
        kind: Collective,
        like: Array,
        count: int,
        source: Array | None,
        target: OutputBuffer | None,
        *,
        op: int = 0,
        root: int = 0,
        bounds: list[int] | None = None,
    ) -> Prepared:
        memory = target.memory if target else None
        operation = self._operation(kind, like, count, source, memory, op, root, bounds, bounds)
        return Prepared(operation, target.attach(operation) if target else nothing)

    def _prepare_untyped(
        self,
        kind: Collective,
        count: int,
        shape: tuple[int, ...],
        root: int,
        source_bounds: list[int] | None,
        target_bounds: list[int] | None,
    ) -> Prepared:
        """Prepare a call whose result the engine allocates, in the dtype that the others send."""
        operation = self._operation(
            kind, None, count, None, None, 0, root, source_bounds, target_bounds
        )

        def finish() -> Array:
            data, code = operation.take_adopted()
            return data.view(dtypes.dtype_of(code)).reshape(shape)

        return Prepared(operation, finish)

    def _operation(
        self,
        kind: Collective,
        like: Array | None,
        count: int,
        source: Array | None,
        target: Array | None,
        op: int,
        root: int,
        source_bounds: list[int] | None = None,
        target_bounds: list[int] | None = None,
    ) -> _engine.Operation:
        """Create the engine's operation on `count` elements of the dtype of `like`."""
        code, scale, digest = _UNTYPED if like is None else dtypes.element_of(like.dtype)
        digest = digest or self._purpose
        if kind in (Collective.ALLGATHER, Collective.REDUCE_SCATTER):
            source_bounds, digest = shared_bounds(source_bounds, digest)
            target_bounds = source_bounds
        return self.handle.collective(
            kind,
            code,
            count * scale,
            source,
            target,
            op,
            root,
            digest,
            source_bounds,
            target_bounds,
        )


def _lacks_dtype(part: Array, out: Any, shape: tuple[int, ...]) -> bool:
    """Whether only other ranks know the dtype of a result: this one has no data and no `out`."""
    return (
        out is None
        and part.size == 0 < math.prod(shape)
        and dtypes.element_of(part.dtype).code != dtypes.OPAQUE  # which the engine cannot adopt
    )


def shared_bounds(bounds: list[int] | None, digest: int) -> tuple[list[int] | None, int]:
    """Mix bounds on which all ranks must agree into the digest.

    Equal parts give no bounds and the same digest, so the call matches one without counts.
    """
    if bounds is None or all(bound == index * bounds[1] for index, bound in enumerate(bounds)):
        return None, digest
    return bounds, dtypes.digest(digest, bounds)
