"""Turns tensors into an operation for the engine, or refuses them.

The engine trusts the addresses and counts that it is given, so all checks are here. Nothing is
sent until the operation is started. A list of tensors stands for their values, one after another.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor
from torch.distributed import ReduceOp

from ringway import _engine
from ringway.comm import arguments
from ringway.comm.dtypes import digest as hashed
from ringway.comm.internal_calls import Channel
from ringway.plans import Collective
from ringway.torch.buffers import OutputBuffer, common_dtype, packed, unaliased
from ringway.torch.dtypes import Reduction, datatype_of, element_of

Tensors = Sequence[Tensor]


@dataclass(frozen=True, slots=True)
class Call:
    """An operation, and the memory that must outlive it."""

    operation: _engine.Operation
    source: Tensor | None = None
    target: OutputBuffer | None = None

    def __post_init__(self) -> None:
        if self.target is not None:
            self.target.attach(self.operation)

    def tensors(self) -> Iterator[Tensor]:
        """The tensors whose memory the engine reads or writes."""
        if self.source is not None:
            yield self.source
        if self.target is not None:
            yield from self.target.unpacked or [self.target.memory]

    def finish(self) -> None:
        """Deliver the result, once the operation has succeeded."""
        if self.target is not None:
            self.target.finish()

    def run(self) -> None:
        self.operation.run()
        self.finish()


class Calls:
    """Prepares one group's calls."""

    def __init__(self, handle: _engine.GroupHandle, rank: int, size: int) -> None:
        self.handle = handle
        self.rank = rank
        self.size = size

    def barrier(self) -> Call:
        return Call(self.handle.collective(Collective.BARRIER, 0, 0, None, None))

    def allreduce(self, tensors: Tensors, op: ReduceOp) -> Call:
        reduction = Reduction(op, common_dtype(tensors))
        target = OutputBuffer(tensors, keep=True)
        source = reduction.before(target.memory)
        return self._prepare(Collective.ALLREDUCE, source.numel(), source, target, reduction)

    def reduce(self, tensor: Tensor, op: ReduceOp, root: int) -> Call:
        reduction = Reduction(op, tensor.dtype)
        target = OutputBuffer([tensor], keep=True) if self._is_root(root) else None
        source = reduction.before(target.memory if target else packed([tensor]))
        return self._prepare(Collective.REDUCE, source.numel(), source, target, reduction, root)

    def broadcast(self, tensor: Tensor, root: int) -> Call:
        target = None if self._is_root(root) else OutputBuffer([tensor])
        memory = target.memory if target else packed([tensor])
        return self._prepare(Collective.BROADCAST, memory.numel(), memory, target, root=root)

    def allgather(self, outputs: Tensors, tensor: Tensor) -> Call:
        counts = self._checked_counts(outputs, tensor, "output")
        target = OutputBuffer(outputs)
        own_offset = sum(counts[: self.rank]) * tensor.itemsize
        source = unaliased(packed([tensor]), target.memory, unless_at=own_offset)
        return self._prepare(Collective.ALLGATHER, sum(counts), source, target, shared=counts)

    def reduce_scatter(self, output: Tensor, inputs: Tensors, op: ReduceOp) -> Call:
        counts = self._checked_counts(inputs, output, "input")
        reduction = Reduction(op, output.dtype)
        target = OutputBuffer([output])
        source = unaliased(reduction.before(packed(inputs)), target.memory)
        kind = Collective.REDUCE_SCATTER
        return self._prepare(kind, sum(counts), source, target, reduction, shared=counts)

    def gather(self, outputs: Tensors, tensor: Tensor, root: int) -> Call:
        source, target = packed([tensor]), None
        if self._is_root(root):
            self._check_even(outputs, tensor, "output")
            target = OutputBuffer(outputs)
            source = unaliased(source, target.memory)
        return self._prepare(Collective.GATHER, tensor.numel(), source, target, root=root)

    def scatter(self, output: Tensor, inputs: Tensors, root: int) -> Call:
        source, target = None, OutputBuffer([output])
        if self._is_root(root):
            self._check_even(inputs, output, "input")
            source = unaliased(packed(inputs), target.memory)
        return self._prepare(Collective.SCATTER, output.numel(), source, target, root=root)

    def alltoall(
        self,
        outputs: Tensors,
        inputs: Tensors,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
    ) -> Call:
        code, scale, digest = element_of(common_dtype([*outputs, *inputs]))
        sent = self._counts(inputs, "input", input_rows)
        received = self._counts(outputs, "output", output_rows)
        if sent[self.rank] != received[self.rank]:
            raise ValueError(
                f"rank {self.rank} sends {sent[self.rank]} elements to itself, "
                f"but expects {received[self.rank]}"
            )
        target = OutputBuffer(outputs)
        source = unaliased(packed(inputs), target.memory)
        # Always with bounds: parts that are even on this rank need not be so on the others.
        operation = self.handle.collective(
            Collective.ALLTOALL,
            code,
            0,
            source.data_ptr(),
            target.memory.data_ptr(),
            digest=digest,
            input_bounds=_bounds(sent, scale),
            output_bounds=_bounds(received, scale),
        )
        return Call(operation, source, target)

    def send(self, tensor: Tensor, dest: int, tag: int) -> Call:
        tag, dest = arguments.tag(tag), arguments.rank(dest, "dst", self.size)
        source, datatype = packed([tensor]), datatype_of(tensor.dtype)
        operation = self.handle.send(
            Channel.ARRAYS, tag, dest, source.data_ptr(), source.nbytes, False, datatype
        )
        return Call(operation, source)

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Call:
        origin = arguments.ANY if source is None else arguments.rank(source, "src", self.size)
        target = OutputBuffer([tensor])
        buffer = target.memory.data_ptr(), target.memory.nbytes, datatype_of(tensor.dtype)
        # PyTorch has no way to tell the receiver that a message was shorter than its tensor.
        operation = self.handle.receive(
            Channel.ARRAYS, arguments.tag(tag), origin, *buffer, exact=True
        )
        return Call(operation, None, target)

    def _is_root(self, root: int) -> bool:
        return arguments.rank(root, "root", self.size) == self.rank

    def _counts(self, tensors: Tensors, name: str, rows: Sequence[int] = ()) -> list[int]:
        """The number of elements for each rank, from one tensor per rank or from a single one."""
        if rows:
            (whole,) = tensors
            if len(rows) != self.size or min(rows) < 0 or (sum(rows),) != whole.shape[:1]:
                raise ValueError(
                    f"{name}_split_sizes={list(rows)} must divide dimension 0 of the {name}, "
                    f"of shape {list(whole.shape)}, among {self.size} ranks"
                )
            return [number * math.prod(whole.shape[1:]) for number in rows]
        if len(tensors) == self.size:
            return [tensor.numel() for tensor in tensors]
        if len(tensors) != 1:
            raise ValueError(f"the {name} list has {len(tensors)} tensors for {self.size} ranks")
        each, rest = divmod(tensors[0].numel(), self.size)
        if rest:
            raise ValueError(
                f"the {name} has {tensors[0].numel()} elements, "
                f"which do not divide among {self.size} ranks"
            )
        return [each] * self.size

    def _checked_counts(self, whole: Tensors, own: Tensor, name: str) -> list[int]:
        """Like `_counts`, and check that this rank's count and dtype match its `own` tensor."""
        common_dtype([*whole, own])
        counts = self._counts(whole, name)
        if counts[self.rank] != own.numel():
            raise ValueError(
                f"the {name} has {counts[self.rank]} elements for rank {self.rank}, "
                f"whose own tensor has {own.numel()}"
            )
        return counts

    def _check_even(self, whole: Tensors, own: Tensor, name: str) -> None:
        if len(set(counts := self._checked_counts(whole, own, name))) > 1:
            raise ValueError(f"the {name} tensors must be of one size, not of {counts} elements")

    def _prepare(
        self,
        kind: Collective,
        count: int,
        source: Tensor | None,
        target: OutputBuffer | None,
        reduction: Reduction | None = None,
        root: int = 0,
        shared: list[int] | None = None,
    ) -> Call:
        """Create a collective's operation. `shared` are counts by rank that all must agree on."""
        output = target.memory if target else source if kind is Collective.BROADCAST else None
        like = output if source is None else source
        assert like is not None
        code, scale, digest = element_of(like.dtype)
        bounds, digest = shared_bounds(_bounds(shared, scale) if shared else None, digest)
        operation = self.handle.collective(
            kind,
            code,
            count * scale,
            None if source is None else source.data_ptr(),
            None if output is None else output.data_ptr(),
            reduction.code if reduction else 0,
            root,
            digest,
            bounds,
            bounds,
        )
        return Call(operation, source, target)


def _bounds(counts: list[int], scale: int) -> list[int]:
    return [scale * bound for bound in accumulate(counts, initial=0)]


def shared_bounds(bounds: list[int] | None, digest: int) -> tuple[list[int] | None, int]:
    """Mix bounds on which all ranks must agree into the digest.

    Equal parts give no bounds and the same digest, so the call matches one without counts.
    """
    if bounds is None or all(bound == index * bounds[1] for index, bound in enumerate(bounds)):
        return None, digest
    return bounds, hashed(digest, bounds)
