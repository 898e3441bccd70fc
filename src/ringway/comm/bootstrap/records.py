"""Decoding the records that other ranks send, with a size limit and errors that name the sender."""

import zlib
from typing import TypeVar

import msgspec

from ringway import errors

MAX_RECORD = 4 << 20

T = TypeVar("T")


def decode(body: bytes, kind: type[T], sender: str) -> T:
    if len(body) > MAX_RECORD:
        raise malformed(sender, f"it has {len(body)} bytes, and the limit is {MAX_RECORD}")
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise malformed(sender, error) from None


def decompress(body: bytes, sender: str) -> bytes:
    """Decompress just enough of a record for `decode` to tell whether it is too long."""
    try:
        return zlib.decompressobj().decompress(body, MAX_RECORD + 1)
    except zlib.error as error:
        raise malformed(sender, error) from None


def malformed(sender: str, problem: object) -> errors.MismatchError:
    return errors.MismatchError(
        f"{sender} sent a malformed record: {problem}\n"
        "Check that all hosts have the same version of ringway."
    )
