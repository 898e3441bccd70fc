"""Gives the engine tensors in the form that it needs: contiguous, and in host memory.

A tensor that has that form is used in place. Any other is copied, a CUDA tensor through pinned
memory. Copies go through `.data`, which autograd and inference mode do not track. Holding `.data`
also keeps the memory alive if the caller gives the tensor other memory during a call.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringway import _engine
from ringway.comm.arrays import StridedView


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply the bytes at its address."""
    return _is_addressable(tensor) and tensor.is_contiguous()


def _is_addressable(tensor: Tensor) -> bool:
    """Whether the engine can find the tensor's values by its address and strides."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
        and tensor.data_ptr() != 0  # It is 0 in a subclass that wraps other tensors.
    )


def packed(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors' values, one after another, in contiguous host memory."""
    if len(tensors) == 1 and is_plain(tensors[0]):
        return tensors[0].data
    memory = _allocate(tensors)
    for part, tensor in _parts(memory, tensors):
        part.copy_(tensor.data)  # From a GPU, this waits for the work on the current stream.
    return memory


def unaliased(source: Tensor, target: Tensor, unless_at: int | None = None) -> Tensor:
    """Return `source`, or a copy if it overlaps `target` at any byte offset but `unless_at`."""
    offset = source.data_ptr() - target.data_ptr()
    if offset != unless_at and -source.nbytes < offset < target.nbytes:
        return source.data.clone()
    return source


class OutputBuffer:
    """The tensors that a call writes. The engine fills `memory`, which may be a temporary copy.

    Args:
        keep: Whether `memory` must start with the tensors' values.
    """

    def __init__(self, tensors: Sequence[Tensor], *, keep: bool = False) -> None:
        self.unpacked: list[Tensor] = []  # the tensors, if the engine copies `memory` into them
        self._copies: list[tuple[Tensor, Tensor, torch.cuda.Stream | None]] = []
        if len(tensors) == 1 and is_plain(tensors[0]):
            self.memory = tensors[0].data
            return
        for tensor in tensors:
            _check_writable(tensor)
        self.memory = packed(tensors) if keep else _allocate(tensors)
        if all(_is_addressable(tensor) or not tensor.numel() for tensor in tensors):
            self.unpacked = [tensor.data for tensor in tensors if tensor.numel()]
            return
        self._copies = [
            (part, tensor, torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None)
            for part, tensor in _parts(self.memory, tensors)
        ]

    @property
    def needs_finish(self) -> bool:
        """Whether only PyTorch can write the tensors, as for those on a GPU."""
        return bool(self._copies)

    def attach(self, operation: _engine.Operation) -> None:
        """Have the operation copy its result from `memory` into the tensors."""
        if self.unpacked:
            layouts = list(map(_layout, self.unpacked))
            operation.unpack(self.memory.data_ptr(), layouts, self.unpacked)

    def finish(self) -> None:
        """Copy the result into the tensors that the engine cannot write."""
        for part, tensor, stream in self._copies:
            if stream is None:
                tensor.data.copy_(part)
                continue
            # Any thread may run this. The copy follows the work on the caller's stream, and it
            # blocks, so that every stream sees the result afterwards.
            with torch.cuda.stream(stream):
                tensor.data.copy_(part)


def _layout(tensor: Tensor) -> StridedView:
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return StridedView(tensor.data_ptr(), size, tensor.shape, strides, [(0, size, 1)])


def _allocate(tensors: Sequence[Tensor]) -> Tensor:
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise TypeError(f"ringway takes tensors on the CPU or CUDA, not on {tensor.device}")
        if tensor.layout is not torch.strided:
            raise TypeError(f"this call takes dense tensors, not {tensor.layout}")
        if tensor.is_quantized:
            raise TypeError("ringway takes no quantized tensors; pass their int_repr()")
    return torch.empty(
        sum(tensor.numel() for tensor in tensors),
        dtype=common_dtype(tensors),
        device="cpu",
        pin_memory=tensors[0].is_cuda,
    )


def common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise TypeError(
            f"the tensors of a call must have one dtype, not {sorted(map(str, dtypes))}"
        )
    return dtypes.pop()


def _parts(memory: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    parts = memory.split_with_sizes([tensor.numel() for tensor in tensors])
    return [(part.view(tensor.shape), tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _check_writable(tensor: Tensor) -> None:
    if tensor.layout is torch.strided and any(
        stride == 0 and length > 1
        for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
        if tensor.numel()
    ):
        raise ValueError("an expanded tensor cannot be written, as its elements share memory")
