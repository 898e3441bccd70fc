"""The base of the process group: its start and end, its names, and how it launches calls."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.distributed_c10d import _world

from _ringway_torch import NAME
from ringway.comm.operations import Request
from ringway.torch import future_thread
from ringway.torch.calls import Call, Calls
from ringway.torch.membership import Membership
from ringway.torch.nccl import Nccl
from ringway.torch.work import Started, Work, advise


class GroupBase(dist.ProcessGroup):
    """Everything of `ProcessGroupRingway` but the communication calls themselves."""

    # PyTorch reads these from the object that `_get_backend` returns.
    supports_splitting = False
    supports_coalescing = False

    def __init__(self, options: Any, pg_options: object = None) -> None:
        """Take the arguments that PyTorch passes to a backend with `extended_api`."""
        rank, size, timeout = options.group_rank, options.group_size, options.timeout
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name: str = options.group_id
        self._description = "undefined"
        world = dist.group.WORLD
        if isinstance(pg_options, Membership):
            membership = pg_options
        elif options.global_ranks_in_group and isinstance(world, GroupBase):
            members = tuple(options.global_ranks_in_group)
            membership = world._membership.in_subgroup(self._name, members, timeout)
        else:
            membership = Membership.in_new_job(options.store, rank, size, timeout)
        self._membership: Membership = membership
        self._handle = membership.state.handle
        self._pending = membership.state.pending
        self._calls = Calls(self._handle, rank, size)
        self._batch: list[dist.Work] | None = None  # while coalescing
        self._undelivered: set[Request[None]] = set()  # calls whose result PyTorch must copy
        self._nccl = None
        if dist.is_nccl_available():
            store = PrefixStore(f"nccl/{membership.use}/", options.store)
            self._nccl = Nccl(store, rank, size, timeout)

    def shutdown(self) -> None:
        if self._nccl and self._nccl.group:
            self._nccl.group.shutdown()
        self._nccl = None
        self._membership.leave()

    def abort(self) -> None:
        self._abort_nccl()
        self._membership.abort()

    def _abort_nccl(self) -> None:
        if self._nccl and self._nccl.group:
            self._nccl.group.abort()
        self._nccl = None

    # Launching

    def _launch(self, calls: Sequence[Call], outputs: Sequence[Tensor], opts: Any) -> Work | None:
        """Start the calls and return their Work. If `opts` asks to block, run them instead.

        PyTorch accepts None for a finished call only if it has asked for a blocking one.
        """
        if opts is None or opts.asyncOp:
            return self._start(calls, outputs)
        try:
            for call in calls:
                call.run()
        except Exception as error:
            advise(error)
            raise
        return None

    def _start(
        self, calls: Sequence[Call], outputs: Sequence[Tensor], untimed: bool = False
    ) -> Work:
        work = Work(list(map(self._start_call, calls)), outputs, untimed)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _start_call(self, call: Call) -> Started:
        request = self._pending.start((call.operation, call.finish), call.tensors())
        started = Started(call.operation, request)
        if call.target is not None and call.target.needs_finish:
            # The caller may never wait, and the result must not come long after the call's end.
            self._undelivered.add(request)
            future_thread.watch(partial(self._deliver, started))
        return started

    def _deliver(self, started: Started, eventfd: int) -> float | None:
        """Copy the result once the call has ended. This is a `future_thread.Poller`."""
        if not started.operation.notify(eventfd):
            return math.inf
        started.request.done()
        self._undelivered.discard(started.request)
        return None

    def _end_earlier_calls(self) -> None:
        """Deliver and release finished calls: as with Gloo, a barrier frees their tensors."""
        for request in list(self._undelivered):
            request.done()
        self._pending.release_finished()

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch or [], None
        started: list[Started] = []
        for work in works:
            if isinstance(work, Work):
                started += work.started
            else:
                work.wait()  # For NCCL, this only makes the current stream wait for the call.
        return Work(started, [], any(isinstance(one, Work) and one.untimed for one in works))

    # PyTorch's C++ would get these from a backend object, which a group written in Python lacks.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Self:  # type: ignore[override]
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        # A new group that names a device gets PyTorch's flight recorder, which needs a C++ backend.
        return [torch.device("cpu"), torch.device("cuda")] if self in _world.pg_map else []
