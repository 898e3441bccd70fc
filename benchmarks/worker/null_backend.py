"""A backend of torch.distributed that does nothing. Importing this module registers it."""

from typing import Any

import torch.distributed as dist

NAME = "null"


class Finished(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


FINISHED = Finished()


class NullGroup(dist.ProcessGroup):
    """Answers each call as cheaply as Python can: with None, or with one shared finished Work."""

    def _with_one(self, tensors: Any, opts: Any) -> dist.Work | None:
        return FINISHED if opts.asyncOp else None

    def _with_two(self, output: Any, tensor: Any, opts: Any) -> dist.Work | None:
        return FINISHED if opts.asyncOp else None

    def _message(self, tensors: Any, peer: int, tag: int) -> dist.Work:
        return FINISHED

    def _alltoall(self, output: Any, tensor: Any, taken: Any, given: Any, opts: Any) -> Any:
        return FINISHED if opts.asyncOp else None

    def _barrier(self, opts: Any) -> dist.Work | None:
        return FINISHED if opts.asyncOp else None

    allreduce: Any = _with_one
    broadcast: Any = _with_one
    reduce: Any = _with_one
    allgather: Any = _with_two
    all_gather_single: Any = _with_two
    reduce_scatter: Any = _with_two
    reduce_scatter_single: Any = _with_two
    all_to_all_single: Any = _alltoall
    barrier: Any = _barrier
    send: Any = _message
    recv: Any = _message


def _create(store: dist.Store, rank: int, size: int, timeout: object) -> NullGroup:
    return NullGroup(rank, size)  # type: ignore[call-arg, arg-type]


dist.Backend.register_backend(NAME, _create, devices=["cpu"])
