"""Reading what other ranks publish at start-up: bounded, typed, and blamed on its host if bad."""

from typing import Annotated, TypeVar

import msgspec

from ringway import errors

MAX_RECORD = 4 << 20

Name = Annotated[str, msgspec.Meta(max_length=255)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]

T = TypeVar("T")


def decode(body: bytes, kind: type[T], sender: str) -> T:
    if len(body) > MAX_RECORD:
        raise malformed(sender, f"it has {len(body)} bytes, and the limit is {MAX_RECORD}")
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise malformed(sender, error) from None


def malformed(sender: str, problem: object) -> errors.MismatchError:
    return errors.MismatchError(
        f"{sender} sent a malformed record: {problem}\n"
        "Check that all hosts have the same version of ringway."
    )
