"""Copies tensors that the engine cannot use in place into contiguous host memory, and back.

native/bindings/tensors.cpp calls this for strided tensors, lazily negated ones, and those on a GPU,
which go through page-locked memory. Copies go through `.data`, which autograd and inference mode do
not track.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringway.comm.arrays import StridedView

# The C functions that describe a tensor. Older releases of PyTorch lack them, and there every
# tensor goes through `plain_address`.
EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)


def plain_address(tensor: Tensor) -> int | None:
    """Return the tensor's address if its values are simply the bytes there."""
    return tensor.data_ptr() if _is_addressable(tensor) and tensor.is_contiguous() else None


def _is_addressable(tensor: Tensor) -> bool:
    """Whether the engine can find the tensor's values by its address and strides."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized)
        # The address is 0 in a subclass that wraps other tensors.
        and (tensor.data_ptr() != 0 or not tensor.numel())
    )


def packed(tensors: Sequence[Tensor]) -> Tensor:
    """Return a copy of the tensors' values, one after another, in contiguous host memory."""
    memory = _allocate(tensors)
    for part, tensor in _parts(memory, tensors):
        part.copy_(tensor.data)  # From a GPU, this waits for the work on the current stream.
    return memory


class Staging(NamedTuple):
    """The memory that the engine fills in place of a call's outputs, and the way back to them."""

    memory: Tensor
    views: list[StridedView]  # of the outputs, if the engine itself can copy into them
    deliver: Callable[[], None] | None  # if not, this copies into them after the call


def staging(tensors: Sequence[Tensor], keep: bool) -> Staging:
    """With `keep`, the memory starts with the tensors' values."""
    for tensor in tensors:
        _check_writable(tensor)
    memory = packed(tensors) if keep else _allocate(tensors)
    if all(_is_addressable(tensor) or not tensor.numel() for tensor in tensors):
        return Staging(memory, [_layout(tensor) for tensor in tensors if tensor.numel()], None)
    copies = [
        (part, tensor, torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None)
        for part, tensor in _parts(memory, tensors)
    ]

    def deliver() -> None:
        for part, tensor, stream in copies:
            if stream is None:
                tensor.data.copy_(part)
                continue
            # Any thread may run this. The copy follows the work on the caller's stream, and it
            # blocks, so that every stream sees the result afterwards.
            with torch.cuda.stream(stream):
                tensor.data.copy_(part)

    return Staging(memory, [], deliver)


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
        dtype=tensors[0].dtype,
        device="cpu",
        pin_memory=tensors[0].is_cuda,
    )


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
