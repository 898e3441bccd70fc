"""Checks the users' buffers, and turns them into memory that the engine can use.

The engine takes contiguous memory in C order and native byte order. Any other array is copied to
such memory, and the engine copies the result back as the last step of the call.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ringway import _engine

Array = np.ndarray[Any, np.dtype[Any]]

_DLPACK_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory pinned by CUDA or ROCm


def is_number(x: object) -> bool:
    return isinstance(x, int | float | complex | np.generic)


def view(x: Any, name: str) -> Array:
    """Return the argument `name` as a NumPy array over the same memory. A number is copied."""
    if isinstance(x, np.ndarray):
        if type(x) is not np.ndarray:
            _refuse_mask(x, name)
        array = np.asarray(x)
    elif is_number(x):
        array = _from_number(x, name)
    else:
        array = _from_protocol(x, name)
    if array.dtype.hasobject:
        raise TypeError(
            f"{name} has dtype {array.dtype}, whose elements are references; "
            "use a numeric dtype, or the calls that end in _object"
        )
    return array


def writable_view(x: Any, name: str) -> Array:
    if is_number(x):
        raise TypeError(f"{name} must be an array that can take the result, not a number")
    array = view(x, name)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only, and this call writes to it")
    if not array.flags.c_contiguous and _overlaps_itself(array):
        raise ValueError(f"{name} has elements that share their memory, and this call writes to it")
    return array


def _refuse_mask(x: Array, name: str) -> None:
    """Refuse a masked array: the mask is not sent, so its hidden values would count as data."""
    if np.ma.getmask(x) is not np.ma.nomask:
        raise TypeError(
            f"{name} is a masked array, and its mask cannot travel; use {name}.filled(value) and "
            f"{name}.mask as arrays of their own, or the calls that end in _object"
        )


def _from_number(x: Any, name: str) -> Array:
    if isinstance(x, int) and not -(2**63) <= x < 2**63:
        raise ValueError(f"{name}={x} does not fit int64, in which Python's integers travel")
    return np.array(x)


def _from_protocol(x: Any, name: str) -> Array:
    if hasattr(x, "__dlpack_device__"):
        _check_device(x, name)
    try:
        return np.asarray(memoryview(x))
    except (TypeError, ValueError, BufferError, NotImplementedError) as error:
        if hasattr(x, "__dlpack__"):
            return _from_dlpack(x, name)
        if hasattr(x, "__cuda_array_interface__"):
            raise TypeError(f"{name} is on a GPU; copy it to the CPU first") from None
        raise TypeError(
            f"{name} must be an array (anything with the buffer protocol or DLPack), "
            f"not {type(x).__name__}; the calls that end in _object take any Python object"
        ) from (None if isinstance(error, TypeError) else error)


def _check_device(x: Any, name: str) -> None:
    try:
        on_host = x.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
    except (ValueError, BufferError, RuntimeError):  # DLPack has no number for the device.
        on_host = False
    if not on_host:
        device = getattr(x, "device", "a device")
        raise TypeError(f"{name} is on {device}, not on the CPU; copy it to the CPU first")


def _from_dlpack(x: Any, name: str) -> Array:
    try:
        if getattr(x, "is_neg", bool)():  # PyTorch would export the memory without its sign.
            raise BufferError("it is lazily negated; call resolve_neg() first")
        if "bfloat16" not in str(getattr(x, "dtype", "")):
            return np.from_dlpack(x)
        import ml_dtypes

        array: Array = _engine.bfloat16_bits(x.__dlpack__()).view(ml_dtypes.bfloat16)
        return array
    except (TypeError, BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error


def _overlaps_itself(array: Array) -> bool:
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach = array.itemsize
    for stride, length in axes:
        if stride < reach:  # The axes interleave, so the offsets must be compared one by one.
            grids = np.ix_(*(np.arange(n) * s for s, n in axes))
            offsets = np.sort(np.ravel(sum(grids)))
            return bool((np.diff(offsets) < array.itemsize).any())
        reach += stride * (length - 1)
    return False


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    # `isnative` does not look into fields that are arrays.
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("=")


Field = tuple[int, int, int]  # offset, size, and the size of the groups whose bytes are reversed


class StridedView(NamedTuple):
    """The memory layout of an array, as native/engine/unpacker.hpp reads it."""

    base: Array | int
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes
    fields: Sequence[Field]


@lru_cache(maxsize=1024)
def _fields(dtype: np.dtype[Any], offset: int = 0) -> tuple[Field, ...]:
    """The parts of an element that hold values, which leaves out the padding."""
    if dtype.fields is not None and dtype.names is not None:
        members = (dtype.fields[name][:2] for name in dtype.names)
        return tuple(field for member, at in members for field in _fields(member, offset + at))
    base = dtype.base  # This differs from `dtype` for a field that is itself an array.
    if base.names is not None:
        starts = range(offset, offset + dtype.itemsize, base.itemsize or 1)
        return tuple(field for start in starts for field in _fields(base, start))
    number = {"c": base.itemsize // 2, "U": 4}.get(base.kind, base.itemsize)
    return ((offset, dtype.itemsize, 1 if base.isnative else number),)


def is_packed(array: Array) -> bool:
    """Whether the engine can use the array's memory directly."""
    dtype = array.dtype
    if dtype.names is None:
        return array.flags.c_contiguous and dtype.isnative
    # In a view of some fields, the gaps are the other fields, which must stay as they are.
    gapless = sum(size for _, size, _ in _fields(dtype)) == dtype.itemsize
    return array.flags.c_contiguous and gapless and dtype == native(dtype)


def packed(array: Array) -> Array:
    """Return the array itself if the engine can use it, and otherwise a copy that it can use."""
    return array if is_packed(array) else array.astype(native(array.dtype), order="C")


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def unaliased(source: Array, target: Array, *, unless_at: int | None = None) -> Array:
    """Return `source`, or a copy if it overlaps `target`.

    An overlap is allowed if `source` starts exactly `unless_at` bytes into `target`.
    """
    if not np.may_share_memory(source, target) or address(source) - address(target) == unless_at:
        return source
    return source.copy()


def out_view(out: Any, dtype: np.dtype[Any]) -> Array:
    """Return a writable view of `out`, which must have that dtype unless it is empty."""
    array = writable_view(out, "out")
    if array.size and native(array.dtype) != native(dtype):
        raise TypeError(f"out has dtype {array.dtype}, but x has dtype {dtype}")
    return array


def own_part(x: Any, out: Any, rows: int = 0) -> Array:
    """Return a view of `x`, for a call that joins the ranks' parts into `rows` rows (0: unknown).

    An empty part takes the dtype and row length of `out`, since `np.array([])` specifies neither.
    """
    array = view(x, "x")
    if out is None or array.size:
        return array
    result = view(out, "out")
    shape = (0, result.size // rows) if rows and array.shape == (0,) else array.shape
    return np.empty(shape, result.dtype)


class OutputBuffer:
    """The destination of a result. The engine writes to `memory`, which may be a temporary copy.

    Args:
        given: The caller's object, which the call returns.
        array: A view of `given`.
        keep: Whether `memory` must start with the values of `array`.
    """

    __slots__ = ("_array", "_given", "memory")

    def __init__(self, given: Any, array: Array, *, keep: bool = False) -> None:
        self._given = given
        self._array = array
        self.memory = (
            packed(array)
            if keep or is_packed(array)
            else np.empty(array.shape, native(array.dtype))
        )

    @classmethod
    def of(
        cls, out: Any, dtype: np.dtype[Any], shape: tuple[int, ...], *, same_shape: bool = False
    ) -> "OutputBuffer":
        """Wrap `out` after checking its dtype and shape. If it is None, allocate an array."""
        if out is None:
            fresh = np.empty(shape, native(dtype))
            return cls(fresh, fresh)
        array = out_view(out, dtype)
        if array.shape != shape if same_shape else array.size != math.prod(shape):
            raise ValueError(f"out has shape {array.shape}, but the result has shape {shape}")
        return cls(out, array)

    def attach(self, operation: _engine.Operation) -> Callable[[], Any]:
        """Have the operation write its result here, and return the function that returns it."""
        array = self._array
        if self.memory is not array:
            layout = StridedView(
                array, array.itemsize, array.shape, array.strides, _fields(array.dtype)
            )
            operation.unpack(self.memory, [layout], array)
        return self._result

    def _result(self) -> Any:
        if isinstance(self._given, np.generic):
            return self._array[()]
        return self._array.item() if is_number(self._given) else self._given
