"""Reads JSON Lines, or a JSON array of objects, one object at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

START = re.compile(r"\s*(?:(?:#|//).*\s*)*+(?:\[\s*)?\{")
_OPENING = re.compile(r"\s*(?:(?:#|//).*\s*)*(\[?)\s*")
_BETWEEN = re.compile(r"\s*,?\s*")


def objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object after the number of its first line. Raises JSONDecodeError."""
    decoder = json.JSONDecoder()
    opening = _OPENING.match(text)
    assert opening is not None
    at, end = opening.end(), len(text.rstrip())
    if opening[1]:
        if text[end - 1] != "]":
            raise json.JSONDecodeError("the array is never closed", text, end)
        end -= 1
    line, counted = 1, 0
    while at < end:
        record, after = decoder.raw_decode(text, at)
        if not isinstance(record, dict):
            raise json.JSONDecodeError("expecting an object", text, at)
        line, counted = line + text.count("\n", counted, at), at
        yield line, record
        between = _BETWEEN.match(text, after)
        assert between is not None
        at = between.end()
