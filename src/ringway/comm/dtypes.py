"""Maps NumPy's dtypes and the reduction operators to the engine's numbers."""

import zlib
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ringway import _engine

# In the order of Dtype in native/kernels/kernels.hpp.
NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
# As in native/engine/elements.hpp:
OPAQUE = len(NAMES)  # any other dtype: it is moved as bytes, and cannot be reduced
NUMBER = OPAQUE + 1  # a scalar of any type in a reduction
UNTYPED = OPAQUE + 2  # The call adopts the dtype of the data that it receives.

HASHED = 1 << 30  # This bit tells a hashed digest from the number of a `Purpose`.
_LONGEST_NAME = 200  # the most characters of a dtype's name that a message carries


class Element(NamedTuple):
    """A dtype as a collective call carries it."""

    code: int
    scale: int  # the engine's elements in one of NumPy's
    digest: int


class Datatype(NamedTuple):
    """A dtype as a message carries it. Opaque dtypes are told apart by their names."""

    code: int
    name: str = ""

    def __str__(self) -> str:
        return self.name or NAMES[self.code]


RAW_BYTES = Datatype(NAMES.index("uint8"))  # This dtype matches any other.


@lru_cache(maxsize=1024)
def datatype_of(dtype: np.dtype[Any]) -> Datatype:
    if dtype == "S1" or (dtype.type is np.void and dtype.names is None):
        return RAW_BYTES
    if (code := element_of(dtype).code) != OPAQUE:
        return Datatype(code)
    name = _spell(dtype)
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}... (checksum {digest(name):x})"
    return Datatype(OPAQUE, name)


def _spell(dtype: np.dtype[Any]) -> str:
    """Name a dtype. All dtypes whose elements are sent as the same values get the same name."""
    if dtype.type is np.record:
        dtype = np.dtype((np.void, dtype))
    return str(dtype.newbyteorder("="))


@cache
def element_of(dtype: np.dtype[Any]) -> Element:
    if dtype.name not in NAMES:
        return Element(OPAQUE, dtype.itemsize, digest(_spell(dtype)))
    code = NAMES.index(dtype.name)
    _engine.set_dtype(dtype.num, code)  # bfloat16 has no number until ml_dtypes is loaded.
    return Element(code, 1, 0)


@cache
def dtype_of(code: int) -> np.dtype[Any]:
    """The dtype that the engine knows by that number."""
    if NAMES[code] == "bfloat16":
        import ml_dtypes  # noqa: F401  (it adds the dtype to NumPy)
    return np.dtype(NAMES[code])


def digest(*values: object) -> int:
    """Hash values that all ranks must share, for the engine to compare."""
    return zlib.crc32(repr(values).encode()) % HASHED | HASHED


def op_code(op: str, dtype: np.dtype[Any]) -> int:
    """Return the engine's number for `op`, after checking that it is defined for the dtype."""
    if not isinstance(op, str):
        raise TypeError(f"op must be one of {', '.join(_engine.OPS)}, as a string, not {op!r}")
    if op not in _engine.OPS:
        raise ValueError(f"op={op!r} is not one of {', '.join(_engine.OPS)}")
    code = _engine.OPS.index(op)
    element = element_of(dtype)
    if element.code == OPAQUE:
        raise TypeError(f"x has dtype {dtype}, which can be sent but not reduced")
    # Only PyTorch's AVG rounds a mean of integers.
    if not _engine.has_kernel(element.code, code) or (op == "mean" and dtype.kind in "iu"):
        advice = "convert x to a float dtype" if op == "mean" else "it takes integers or bool"
        raise TypeError(f"op={op!r} is not defined for x of dtype {dtype.name}; {advice}")
    return code


for _letter in np.typecodes["AllInteger"] + "?efdFD":
    _engine.set_dtype(np.dtype(_letter).num, NAMES.index(np.dtype(_letter).name))
