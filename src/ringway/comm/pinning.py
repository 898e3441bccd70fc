"""Keeps a PyTorch tensor's memory in place while the engine uses it.

Holding a tensor is not enough: `resize_` gives its storage new memory, and frees the old. So during
a call another object owns that memory, and the storage holds a view of it that cannot be resized.
NumPy arrays and other buffers refuse by themselves to be resized.

This relies on the private names in `PRIVATE_NAMES`, and a test checks that each exists.
"""

import sys
import threading
from collections.abc import Iterable
from typing import Any

PRIVATE_NAMES = (
    "torch._C._construct_storage_from_data_pointer",
    "torch.UntypedStorage._swap_data_ptr_",
    "torch.UntypedStorage._cdata",
)

_lock = threading.RLock()  # A signal handler may start or end a call too.
_pinned: dict[int, "_PinnedStorage"] = {}  # by the address of the storage object


class _PinnedStorage:
    """The memory of one storage, which any number of calls may be using."""

    __slots__ = ("owner", "storage", "users")

    def __init__(self, torch: Any, storage: Any) -> None:
        self.storage = storage
        self.users = 0
        self.owner = None
        if storage.resizable():
            self.owner = torch._C._construct_storage_from_data_pointer(
                storage.data_ptr(), storage.device, storage.nbytes()
            )
            storage._swap_data_ptr_(self.owner)

    @property
    def moved(self) -> bool:
        """Whether `share_memory_` has given the storage other memory, which it then keeps."""
        return self.owner is not None and self.storage.data_ptr() != self.owner.data_ptr()

    def restore(self) -> None:
        if self.owner is not None and not self.moved:
            self.storage._swap_data_ptr_(self.owner)


class Pin:
    """Makes `resize_` of some tensors raise, instead of freeing their memory, until `release`."""

    __slots__ = ("_storages", "moved")

    def __init__(self, torch: Any, tensors: Iterable[Any]) -> None:
        self.moved = False  # whether a tensor had moved to other memory by the time of the release
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        with _lock:
            for storage in self._storages:
                if storage._cdata not in _pinned:
                    _pinned[storage._cdata] = _PinnedStorage(torch, storage)
                _pinned[storage._cdata].users += 1

    def release(self) -> None:
        with _lock:
            while self._storages:
                key = self._storages.pop()._cdata
                self.moved |= _pinned[key].moved
                _pinned[key].users -= 1
                if not _pinned[key].users:
                    _pinned.pop(key).restore()


def pin(buffers: Iterable[object]) -> Pin | None:
    """Pin those buffers that are tensors. Return None if there are none."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    tensors = [buffer for buffer in buffers if isinstance(buffer, torch.Tensor)]
    return Pin(torch, tensors) if tensors else None
