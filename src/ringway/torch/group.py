"""The calls that PyTorch makes on a process group, under its names and with its arguments."""

# PyTorch's stubs give these methods overloads for convenience, which PyTorch itself does not use.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from ringway import _engine
from ringway.torch import sparse
from ringway.torch.base import GroupBase
from ringway.torch.calls import Tensors
from ringway.torch.dtypes import KERNELS_BY_HASH
from ringway.torch.nccl import gpu_of
from ringway.torch.work import Work, advise

Method = TypeVar("Method", bound=Callable[..., Any])
Item = TypeVar("Item")

_AllreduceOptions = dist.AllreduceOptions


def counted(method: Method) -> Method:
    """Count a call that raises before it begins, so that the next cannot match the peers' call."""
    return _engine.collective(method)


def or_nccl(method: Method) -> Method:
    """Pass CUDA tensors to the NCCL group's method of the same name, if there is such a group."""
    if not dist.is_nccl_available():
        return method
    name = method.__name__.removeprefix("_")

    @functools.wraps(method)
    def route(self: GroupBase, *arguments: Any, **named: Any) -> Any:
        device = gpu_of(arguments)
        if device is None or self._nccl is None or not (group := self._nccl.group_for(device)):
            return method(self, *arguments, **named)
        work = getattr(group, name)(*(given for given in arguments if given is not None), **named)
        if work is not None and self._batch is not None:
            self._batch.append(work)
        return work

    return cast(Method, route)


def collective(method: Method) -> Method:
    return counted(or_nccl(method))


class ProcessGroupRingway(GroupBase):
    """The process group of the backend "ringway"."""

    @counted
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work | None:
        if type(opts) is not _AllreduceOptions:  # A direct call passes an operator or nothing.
            op, opts = opts, dist.AllreduceOptions()
            opts.reduceOp = ReduceOp.SUM if op is None else op
        tensor = tensors[0] if type(tensors) is list and len(tensors) == 1 else _one(tensors)
        # This is `Calls.allreduce`, inlined for the call whose latency matters most.
        if tensor.is_cpu and not opts.asyncOp and not tensor.is_sparse:
            kernel = KERNELS_BY_HASH.get((tensor.dtype, hash(opts.reduceOp)))
            if (
                kernel
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and (at := tensor.data_ptr())
            ):
                dtype, op = kernel
                try:
                    self._handle.allreduce(dtype, op, tensor.numel(), at)
                except Exception as error:
                    advise(error)
                    raise
                return None
        if tensor.is_sparse:
            sparse.allreduce(self._calls, tensor, opts.reduceOp)
            return self._launch([], [tensor], opts)
        return self._allreduce([tensor], opts)

    @or_nccl
    def _allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._launch([self._calls.allreduce(tensors, opts.reduceOp)], tensors, opts)

    @collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work | None:
        calls = [self._calls.allreduce([tensor], _op(opts)) for tensor in tensors]
        return self._launch(calls, tensors, opts)

    @collective
    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        call = self._calls.reduce(_only(tensors), opts.reduceOp, opts.rootRank)
        return self._launch([call], tensors, opts)

    @collective
    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> Work | None:
        root, opts = (opts, None) if isinstance(opts, int) else (opts.rootRank, opts)
        tensor = _one(tensors)
        return self._launch([self._calls.broadcast(tensor, root)], [tensor], opts)

    @collective
    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work | None:
        outputs = self._by_rank(_only(lists))
        return self._launch([self._calls.allgather(outputs, _only(inputs))], outputs, opts)

    @collective
    def allgather_coalesced(
        self, lists: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work | None:
        """Gather several inputs. For each rank, `lists` holds one output tensor for each input."""
        columns = zip(inputs, *self._by_rank(lists), strict=True)
        calls = [self._calls.allgather(outputs, tensor) for tensor, *outputs in columns]
        return self._launch(calls, [output for outputs in lists for output in outputs], opts)

    @collective
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work | None:
        return self._launch([self._calls.allgather([output], tensor)], [output], opts)

    @collective
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work | None:
        pairs = zip(outputs, inputs, strict=True)
        calls = [self._calls.allgather([output], tensor) for output, tensor in pairs]
        return self._launch(calls, outputs, opts)

    @collective
    def reduce_scatter(
        self, outputs: Tensors, lists: Sequence[Tensors], opts: Any = None
    ) -> Work | None:
        call = self._calls.reduce_scatter(_only(outputs), self._by_rank(_only(lists)), _op(opts))
        return self._launch([call], outputs, opts)

    @collective
    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> Work | None:
        call = self._calls.reduce_scatter(output, [tensor], _op(opts))
        return self._launch([call], [output], opts)

    @collective
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work | None:
        pairs = zip(outputs, inputs, strict=True)
        calls = [self._calls.reduce_scatter(out, [tensor], _op(opts)) for out, tensor in pairs]
        return self._launch(calls, outputs, opts)

    @collective
    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        outputs = self._by_rank(_only(lists)) if opts.rootRank == self._calls.rank else []
        call = self._calls.gather(outputs, _only(inputs), opts.rootRank)
        return self._launch([call], outputs, opts)

    @collective
    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work | None:
        inputs = self._by_rank(_only(lists)) if opts.rootRank == self._calls.rank else []
        call = self._calls.scatter(_only(outputs), inputs, opts.rootRank)
        return self._launch([call], outputs, opts)

    @collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | None:
        call = self._calls.alltoall(self._by_rank(outputs), self._by_rank(inputs), (), ())
        return self._launch([call], outputs, opts)

    @collective
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work | None:
        call = self._calls.alltoall([output], [tensor], output_rows, input_rows)
        return self._launch([call], [output], opts)

    @counted
    def barrier(self, opts: Any = None) -> Work | None:
        if self._nccl:
            self._nccl.synchronize()
        work = self._launch([self._calls.barrier()], [], opts)
        self._end_earlier_calls()
        return work

    # PyTorch 2.8 to 2.12 calls these names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Messages never go to NCCL. PyTorch batches them only for its own groups, and unbatched, two
    # ranks that both send first would deadlock there.

    def send(self, tensors: Tensors, dest: int, tag: int = 0) -> Work:
        return self._start([self._calls.send(_only(tensors), dest, tag)], tensors, untimed=True)

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> Work:
        return self._start(
            [self._calls.receive(_only(tensors), source, tag)], tensors, untimed=True
        )

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _by_rank(self, items: Sequence[Item]) -> Sequence[Item]:
        if len(items) != self._calls.size:
            raise ValueError(f"the list has {len(items)} entries for {self._calls.size} ranks")
        return items


def _only(items: Sequence[Item]) -> Item:
    """Unwrap an argument that PyTorch passes as a list, as it did for several GPUs per process."""
    if len(items) != 1:
        raise ValueError(f"ringway takes one tensor per rank, not a list of {len(items)}")
    return items[0]


def _one(tensors: Tensors | Tensor) -> Tensor:
    return tensors if isinstance(tensors, Tensor) else _only(tensors)


def _op(opts: Any) -> ReduceOp:
    return cast(ReduceOp, (opts or dist.AllreduceOptions()).reduceOp)
