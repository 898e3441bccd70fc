"""Decides whether a group's CUDA tensors go to NCCL, which needs a separate GPU for each rank."""

from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store


def gpu_of(arguments: Iterable[object]) -> torch.device | None:
    """The device of the first CUDA tensor among the arguments, which may be nested lists."""
    for argument in arguments:
        if isinstance(argument, torch.Tensor) and argument.is_cuda:
            return argument.device
        if isinstance(argument, list | tuple) and (device := gpu_of(argument)) is not None:
            return device
    return None


class Nccl:
    """A group's NCCL backend. It opens at the first CUDA collective, as ranks choose GPUs late."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._device: torch.device | None = None
        self.group: dist.ProcessGroup | None = None

    def group_for(self, device: torch.device) -> dist.ProcessGroup | None:
        """Return PyTorch's own NCCL group, or None if ranks share a GPU."""
        if self._device is None:
            # Compare UUIDs and not indices, since each rank may see other devices.
            self._store.set(f"gpu/{self._rank}", str(torch.cuda.get_device_properties(device).uuid))
            gpus = {self._store.get(f"gpu/{rank}") for rank in range(self._size)}
            self.group = self._open() if len(gpus) == self._size else None
            self._device = device
        return self.group

    def synchronize(self) -> None:
        """Wait for NCCL's calls under way, as its own barrier would."""
        if self.group is not None:
            torch.cuda.synchronize(self._device)

    def _open(self) -> dist.ProcessGroup:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        backend = dist.ProcessGroupNCCL(self._store, self._rank, self._size, options)
        group = dist.ProcessGroup(self._store, self._rank, self._size)
        group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
        group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
        return group
