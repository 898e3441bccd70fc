"""Sizes as people type and read them."""

import re
from decimal import Decimal

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(?:([kmgt])(ib|i|b)?|b)?")


def parse_size(text: str) -> int:
    """Bytes in "64MiB", "64M" (both 2**26, as in nccl-tests), "64MB" (decimal) or "1e6"."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 4096, 64KiB, 16M or 1e6")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    return round(Decimal(number) * Decimal(base) ** (" kmgt".index(prefix or " ")))


def format_size(nbytes: int) -> str:
    """The shortest exact spelling that `parse_size` reads back: "8 B", "64 MiB", "1000 B"."""
    for unit, scale in (("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if nbytes >= scale and nbytes % scale == 0:
            return f"{nbytes // scale} {unit}"
    return f"{nbytes} B"
