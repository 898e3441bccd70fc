"""A scenario from JSON."""

import difflib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ringway.files import FileError, blaming
from ringway.simulate import checks
from ringway.simulate.admission import WhenFull
from ringway.simulate.flows.scenario import Change, FlowSpec, LinkSpec, Place, Scenario
from ringway.units import LARGEST, parse_rate, parse_seconds, parse_size

Reader = Callable[[Any], Any]
_BETWEEN = re.compile(r"[\s,:]*")


class _Misfit(Exception):
    def __init__(self, place: Place, cause: str) -> None:
        self.place, self.cause = place, cause


class _Repeated(dict[str, Any]):
    """An object with a key twice, of which JSON would silently keep one."""

    key: str


def parse_json(text: str, path: str) -> Scenario:
    with blaming(path):
        return from_document(
            json.loads(text, object_pairs_hook=_note_repeats),
            lambda place, cause: FileError(path, _say(place, cause), _line(text, place)),
        )


def from_document(
    document: object,
    error: Callable[[Place, str], ValueError] = lambda *fault: ValueError(_say(*fault)),
) -> Scenario:
    try:
        scenario: Scenario = _object(partial(Scenario, error), _TOP, "flows")(document)
    except _Misfit as misfit:
        raise error(misfit.place, misfit.cause) from None
    except TypeError as fault:
        raise error(
            (), f'the file {fault}; it begins like {{"links": ..., "flows": ...}}'
        ) from None
    return scenario


def nearest(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word[:100], list(known), 1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


# Where


def _say(place: Place, cause: str) -> str:
    steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return f"{steps[1:]}: {cause}" if steps else cause


def _line(text: str, place: Place) -> int:
    """Of the value at `place`, or of what lacks it. The text is known to be JSON."""
    decode = json.JSONDecoder().raw_decode

    def skip(at: int) -> int:
        return _BETWEEN.match(text, at).end()  # type: ignore[union-attr]

    found = skip(0)
    for step in place:
        if text[found] not in "[{":
            break
        at, index = skip(found + 1), 0
        while text[at] not in "]}":
            key, at = decode(text, at) if text[found] == "{" else (index, at)
            if key == step:
                found = skip(at)
                break
            at, index = skip(decode(text, skip(at))[1]), index + 1
    return text.count("\n", 0, found) + 1


def _note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        entries = _Repeated(entries)
        entries.key = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return entries


# Shapes


def _at(step: str | int, read: Reader, value: object) -> Any:
    try:
        return read(value)
    except _Misfit as misfit:
        raise _Misfit((step, *misfit.place), misfit.cause) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise _Misfit((step,), str(error)[:200]) from None


def _entries(value: object) -> Iterable[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        raise TypeError(f"must be an object, not {value!r:.40}")
    if isinstance(value, _Repeated):
        raise _Misfit((value.key,), "this key is there twice")
    return value.items()


def _object(make: Callable[..., object], readers: dict[str, Reader], *required: str) -> Reader:
    def read(value: object) -> object:
        fields = {}
        for key, given in _entries(value):
            if key not in readers:
                hint = nearest(str(key), readers) or f"; the keys are {', '.join(readers)}"
                raise _Misfit((key,), f"there is no such key{hint}")
            if given is not None:
                fields[key] = _at(key, readers[key], given)
        for key in required:
            if key not in fields:
                raise _Misfit((), f"the key {key!r} is missing")
        return make(**fields)

    return read


def _by_name(read: Reader) -> Reader:
    return lambda value: {_at(k, _name, k): _at(k, read, v) for k, v in _entries(value)}


def _several(read: Reader) -> Reader:
    """A list, or one by itself."""
    return lambda value: (
        [_at(index, read, one) for index, one in enumerate(value)]
        if isinstance(value, list | tuple)
        else [read(value)]
    )


# Values


def _amount(parse: Callable[[str], float], what: str, least: float, most: float) -> Reader:
    def read(value: object) -> float:
        amount = checks.amount(parse(value) if isinstance(value, str) else value, what)
        if amount and not least <= amount <= most:
            raise ValueError(
                f"{amount:g} is too {'small' if amount < least else 'large'} for {what}"
            )
        return amount

    return read


_size = _amount(parse_size, "a size", 0, LARGEST)
_time = _amount(parse_seconds, "a time", 0, LARGEST)
_rate = _amount(parse_rate, "a bandwidth", 1 / LARGEST, math.inf)


def _whole(what: str, *bounds: int) -> Reader:
    def read(value: object) -> int:
        integral = isinstance(value, float) and value.is_integer()
        return checks.whole(int(value) if integral else value, what, *bounds)  # type: ignore[call-overload]

    return read


def _name(value: object) -> str:
    if type(value) not in (str, int):
        raise TypeError(f"must be a name, not {value!r:.40}")
    return str(value).encode().decode()  # half a surrogate pair cannot be written again


def _leader(value: object) -> str | int:
    return value if type(value) is int else _name(value)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"must be true or false, not {value!r:.40}")
    return value


def _when_full(value: object) -> object:
    if value not in list(WhenFull):
        raise ValueError(f"must be one of {', '.join(WhenFull)}, not {value!r:.40}")
    return value


def _delay(value: object) -> object:
    if (delay := _time(value)) < 1 / LARGEST:
        raise ValueError("must be more than 0")
    return delay


_LINK = {
    "bandwidth": _rate,
    "latency": _time,
    "limit": _whole("a limit", 1),
    "shared": _flag,
    "changes": _several(_object(Change, {"at": _time, "bandwidth": _rate}, "at", "bandwidth")),
    "fail": _several(_time),
    "restore": _several(_time),
}
_FLOW = {
    "name": _name,
    "size": _size,
    "path": _several(_name),
    "source": _name,
    "destination": _name,
    "start": _time,
    "after": _several(_leader),
    "priority": _whole("a priority"),
    "latency": _time,
    "memory": _size,
    "hold": lambda value: math.inf if value == "forever" else _time(value),
    "cancel": _time,
    "preempt": _several(_time),
    "resume": _several(_time),
}
_TOP = {
    "links": _by_name(_object(LinkSpec, _LINK)),
    "memories": _by_name(_size),
    "flows": _several(_object(FlowSpec, _FLOW, "size")),
    "when_full": _when_full,
    "retry_delay": _delay,
}
