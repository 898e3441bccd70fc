"""Maps NumPy's dtypes to the engine's numbers."""

import zlib
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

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
    return Element(NAMES.index(dtype.name), 1, 0)


@cache
def dtype_of(code: int) -> np.dtype[Any]:
    """The dtype that the engine knows by that number."""
    if NAMES[code] == "bfloat16":
        import ml_dtypes  # noqa: F401  (it adds the dtype to NumPy)
    return np.dtype(NAMES[code])


def digest(*values: object) -> int:
    """Hash values that all ranks must share, for the engine to compare."""
    return zlib.crc32(repr(values).encode()) % HASHED | HASHED
