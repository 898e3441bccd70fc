"""Maps PyTorch's dtypes and reduction operators to the engine's numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from ringway import _engine
from ringway.comm.dtypes import NAMES, OPAQUE, digest
from ringway.torch.buffers import packed

_CODES: dict[torch.dtype, int] = {getattr(torch, name): code for code, name in enumerate(NAMES)}
_OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}

# The engine's operators by a ReduceOp's hash, which is the number of its kind. Reading the kind
# itself would be slower.
OPS_BY_HASH = {op.value: _engine.OPS.index(name) for op, name in _OPS.items()}


def describe(dtype: torch.dtype) -> tuple[int, int, int, int, str]:
    """Return the fields of ElementType in native/bindings/tensors.hpp, from its `dtype` on."""
    if dtype in _CODES:
        return _CODES[dtype], 1, dtype.itemsize, 0, ""
    name = str(dtype)
    return OPAQUE, dtype.itemsize, dtype.itemsize, digest(name), name.removeprefix("torch.")


def premultiplied(tensors: Sequence[torch.Tensor], op: Any) -> torch.Tensor:
    """Return the scaled values that PREMUL_SUM adds up. Refuse any other operator.

    This gets every pair of an operator and a dtype for which the engine has no kernel.
    """
    dtype = tensors[0].dtype
    if op.op != ReduceOp.PREMUL_SUM or not dtype.is_floating_point or dtype not in _CODES:
        raise TypeError(f"ReduceOp.{op.op.name} is not defined for tensors of {dtype}")
    factor = op.__getstate__()[1]
    return packed(tensors).mul_(factor.item() if isinstance(factor, torch.Tensor) else factor)
