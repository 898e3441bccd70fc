"""The description of a sweep, which is checked before any rank starts."""

from collections.abc import Collection

import msgspec

from ringway.bench.operations import OPERATIONS
from ringway.units import format_size

ITEM_SIZES = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
OPS = ("sum", "mean", "prod", "min", "max", "and", "or", "xor")


class Sweep(msgspec.Struct, frozen=True):
    """The operations and sizes to measure. Sizes are in bytes."""

    operations: list[str]
    ranks: int
    sizes: list[int]
    dtype: str = "float32"
    op: str = "sum"
    iterations: int | None = None  # calls per timed batch; with None, what fills a few milliseconds

    def __post_init__(self) -> None:
        for operation in self.operations:
            _check_choice("operation", operation, OPERATIONS)
        _check_choice("dtype", self.dtype, ITEM_SIZES)
        _check_choice("op", self.op, OPS)
        if self.op not in (ops := _ops_for(self.dtype)):
            raise ValueError(f"{self.dtype} has no op {self.op!r}; it has {', '.join(ops)}")
        if self.ranks < 1:
            raise ValueError(f"the number of ranks must be at least 1, not {self.ranks}")
        if self.iterations is not None and self.iterations < 1:
            raise ValueError(f"the number of iterations must be at least 1, not {self.iterations}")

    def counts(self, operation: str) -> list[int]:
        """Return the sizes in elements, rounded down to equal parts of at least one element."""
        if operation == "barrier":
            return [0]
        parts = self.ranks if OPERATIONS[operation].divided else 1
        unit = parts * ITEM_SIZES[self.dtype]
        return sorted({parts * max(size // unit, 1) if size else 0 for size in self.sizes})

    def memory_needed(self) -> int:
        """Estimate the bytes needed: each rank holds an input, an output and the right answer."""
        moves_data = self.operations != ["barrier"]
        return 3 * self.ranks * max(self.sizes) if moves_data else 0


def size_range(smallest: int, largest: int, factor: int) -> list[int]:
    """Return sizes that start at `smallest`, grow by `factor`, and end at `largest`."""
    if smallest > largest:
        low, high = format_size(smallest), format_size(largest)
        raise ValueError(f"the smallest size, {low}, is above the largest, {high}")
    if factor < 2:
        raise ValueError(f"the factor between sizes must be at least 2, not {factor}")
    sizes = [smallest]
    while sizes[-1] < largest:
        sizes.append(min(max(sizes[-1] * factor, 1), largest))
    return sizes


def _check_choice(what: str, given: str, known: Collection[str]) -> None:
    if given not in known:
        raise ValueError(f"there is no {what} {given!r}; choose from {', '.join(known)}")


def _ops_for(dtype: str) -> tuple[str, ...]:
    if "complex" in dtype:
        return ("sum", "mean", "prod")
    if "float" in dtype:
        return ("sum", "mean", "prod", "min", "max")
    return tuple(op for op in OPS if op != "mean")
