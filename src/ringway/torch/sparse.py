"""The allreduce of sparse tensors: every rank gathers all entries, and adds them in rank order."""

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ringway import errors
from ringway.comm.dtypes import digest
from ringway.torch.base import GroupBase


def allreduce(group: GroupBase, tensor: Tensor, op: ReduceOp) -> None:
    """Reduce in place. It always waits, since the ranks must first exchange their sizes."""
    kind = op.op  # type: ignore[attr-defined]
    average = kind == ReduceOp.AVG and tensor.is_floating_point()
    if not (average or kind == ReduceOp.SUM):
        raise TypeError("sparse tensors take only ReduceOp.SUM, and if they hold floats, AVG")
    own = tensor.detach().coalesce().cpu()
    indices, values = own.indices(), own.values()
    entries = torch.cat([_bytes(indices), _bytes(values)])
    signature = digest(tuple(own.shape), own.sparse_dim(), own.dtype, average)
    headers = torch.empty(group.size(), 3, dtype=torch.int64, device="cpu")
    header = torch.tensor([signature, len(values), len(entries)], device="cpu")
    group._calls.allgather(headers, header, False)
    signatures, lengths, sizes = headers.T.tolist()
    if others := [rank for rank, theirs in enumerate(signatures) if theirs != signature]:
        raise errors.MismatchError(
            f"rank {group.rank()} reduces a sparse {own.dtype} tensor of shape {list(own.shape)}, "
            f"but the tensor or the operator differs on {errors.name_ranks(others)}"
        )

    try:
        parts = [entries.new_empty(size) for size in sizes]
        group._calls.allgather(parts, entries, False)
    except BaseException:
        group._handle.interrupt()  # The others have seen the start of this call.
        raise

    all_indices, all_values = [], []
    for part, length in zip(parts, lengths, strict=True):
        border = len(indices) * length * indices.itemsize
        all_indices.append(_read(part[:border], indices.dtype, (len(indices), length)))
        all_values.append(_read(part[border:], values.dtype, (length, *values.shape[1:])))
    total = torch.sparse_coo_tensor(
        torch.cat(all_indices, 1), torch.cat(all_values), own.shape, check_invariants=False
    ).coalesce()
    # `.data` would not do: it has indices and values of its own.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total / group.size() if average else total)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8)


def _read(part: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    aligned = part.new_empty(shape, dtype=dtype)
    aligned.view(-1).view(torch.uint8).copy_(part)
    return aligned
