"""Maps PyTorch's dtypes and reduction operators to the engine's numbers."""

from functools import cache

import torch
from torch.distributed import ReduceOp

from ringway import _engine
from ringway.comm.dtypes import NAMES, OPAQUE, Datatype, Element, digest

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

# The pairs of a dtype and an operator that the engine can reduce, with its numbers for both.
KERNELS = {
    (dtype, op): (code, _engine.OPS.index(name))
    for dtype, code in _CODES.items()
    for op, name in _OPS.items()
    if _engine.has_kernel(code, _engine.OPS.index(name))
}

# The same, keyed by a ReduceOp's hash, which is its kind's number. PyTorch's enums are slow keys.
KERNELS_BY_HASH = {(dtype, op.value): kernel for (dtype, op), kernel in KERNELS.items()}


@cache
def element_of(dtype: torch.dtype) -> Element:
    if dtype in _CODES:
        return Element(_CODES[dtype], 1, 0)
    return Element(OPAQUE, dtype.itemsize, digest(str(dtype)))


@cache
def datatype_of(dtype: torch.dtype) -> Datatype:
    if dtype in _CODES:
        return Datatype(_CODES[dtype])
    return Datatype(OPAQUE, str(dtype).removeprefix("torch."))


class Reduction:
    """An operator on one dtype. PREMUL_SUM is a sum of scaled copies."""

    def __init__(self, op: ReduceOp, dtype: torch.dtype) -> None:
        kind = op.op  # type: ignore[attr-defined]
        self._factor = None
        if kind == ReduceOp.PREMUL_SUM and dtype.is_floating_point:
            kind, self._factor = ReduceOp.SUM, op.__getstate__()[1]  # type: ignore[index]
        if (dtype, kind) not in KERNELS:
            name = op.op.name  # type: ignore[attr-defined]
            raise TypeError(f"ReduceOp.{name} is not defined for tensors of {dtype}")
        _, self.code = KERNELS[dtype, kind]

    def before(self, source: torch.Tensor) -> torch.Tensor:
        """Return the tensor to reduce: `source`, or for PREMUL_SUM a scaled copy."""
        if self._factor is None:
            return source
        factor = self._factor.item() if isinstance(self._factor, torch.Tensor) else self._factor
        return source.data.mul(factor)
