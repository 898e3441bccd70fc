"""Keeps a PyTorch tensor's memory in place while the engine uses it.

Holding a tensor is not enough: `resize_` gives its storage new memory, and frees the old. So for
the length of a call the storage lends its memory out, and holds a view of it that cannot be
resized. NumPy arrays and other buffers refuse to be resized by themselves.

This relies on two private parts of PyTorch: `torch._C._construct_storage_from_data_pointer` and
`UntypedStorage._swap_data_ptr_`.
"""

import sys
import threading
from collections.abc import Iterable
from typing import Any

_lock = threading.RLock()  # the garbage collector may release a pin at any point
_pinned: dict[int, "_Loan"] = {}  # by the address of the storage object


class _Loan:
    """The memory of one storage, which any number of calls may be using."""

    __slots__ = ("owner", "storage", "users")

    def __init__(self, torch: Any, storage: Any) -> None:
        self.storage = storage
        self.users = 0
        self.owner = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), storage.device, storage.nbytes()
        )
        storage._swap_data_ptr_(self.owner)

    def give_back(self) -> None:
        # Unless the storage has moved meanwhile, as `share_memory_` makes it do.
        if self.storage.data_ptr() == self.owner.data_ptr():
            self.storage._swap_data_ptr_(self.owner)


class Pin:
    """Until it is released, `resize_` of its tensors raises in place of freeing their memory."""

    __slots__ = ("_keys",)

    def __init__(self, torch: Any, tensors: Iterable[Any]) -> None:
        self._keys: list[int] = []
        with _lock:
            for tensor in tensors:
                storage = tensor.untyped_storage()
                key = storage._cdata
                if key not in _pinned:
                    if not storage.resizable():
                        continue
                    _pinned[key] = _Loan(torch, storage)
                _pinned[key].users += 1
                self._keys.append(key)

    def release(self) -> None:
        with _lock:
            while self._keys:
                loan = _pinned[key := self._keys.pop()]
                loan.users -= 1
                if not loan.users:
                    loan.give_back()
                    del _pinned[key]


def pin(buffers: Iterable[object]) -> Pin | None:
    """Pins those of the buffers that are tensors. Gives None if there are none."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    tensors = [buffer for buffer in buffers if isinstance(buffer, torch.Tensor)]
    return Pin(torch, tensors) if tensors else None
