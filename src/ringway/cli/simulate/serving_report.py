"""Formats a result for `ringway simulate serving`, as text or JSON."""

import math
from collections.abc import Iterable

import numpy as np

from ringway.cli.output import print_stderr, print_table, printable
from ringway.simulate.serving import Cache, Model
from ringway.simulate.serving.results import LABELS, STATISTICS, LinkUse, Result, distinct
from ringway.units import format_rate, format_seconds

_LINKS = 5  # the most links that the table shows
_PARTS = 4  # the most parts of a cache that are spelt out


def document(result: Result) -> dict[str, object]:
    setup, each = result.setup, result.requests
    shape = {name: value for name, value in vars(setup.model).items() if name != "assumptions"}
    shape["parts"] = [vars(part) for part in setup.model.caches]
    return {
        "requests": len(each.arrival),
        "transferred": int((each.decode_machine >= 0).sum()),
        "too_large": np.flatnonzero(each.too_large).tolist(),
        "duration": result.duration,
        "times": result.percentiles(),
        "links": [
            link._asdict() | {"bandwidth": link.bandwidth if link.bandwidth < math.inf else None}
            for link in result.links
        ],
        "peak_memory": result.peak_memory,
        "setup": setup._asdict() | {"model": shape | {"token_bytes": setup.model.token_bytes}},
        "assumptions": result.assumptions,
    }


def headline(result: Result) -> str:
    setup, count = result.setup, len(result.requests.arrival)
    return (
        f"{_requests(count)} in {format_seconds(result.duration)}, on "
        f"{len(setup.prefill_machines)} prefill and {len(setup.decode_machines)} decode machines; "
        f"caches move {'layer by layer' if setup.layer_by_layer else 'whole'}"
    )


def show(result: Result) -> None:
    setup = result.setup
    print(headline(result))
    _show_cache(setup.model)
    rows = [
        [LABELS[name], *(None if time is None else format_seconds(time) for time in row.values())]
        for name, row in result.percentiles().items()
    ]
    print_table(["", *STATISTICS], rows, right=STATISTICS)
    if result.links:
        print()
        _show_links(result.links)
    held = f"{_size(result.peak_memory)} of {_size(setup.decode_memory)}"
    print(f"\nThe fullest decode machine held {held}.")
    if single := int((result.requests.output_tokens <= 1).sum()):
        print(f"{_requests(single)} had no second token to make, and moved no cache.")
    if result.assumptions:
        print("\nAssumed:", *map(printable, result.assumptions), sep="\n  ")


def _show_cache(model: Model) -> None:
    shapes = " + ".join(map(_shape, model.caches[:_PARTS])) + " + ..." * (
        len(model.caches) > _PARTS
    )
    state = f", and {_size(model.state_bytes)} per request" if model.state_bytes else ""
    print(
        f"Cache: {_size(model.token_bytes)} per token ({shapes}, {printable(model.dtype)}){state}\n"
    )


def _shape(part: Cache) -> str:
    if part.value_dim == part.key_dim:
        entry = f"2 x {part.heads} heads x {part.key_dim}"
    elif part.value_dim:
        entry = f"{part.heads} heads x ({part.key_dim} + {part.value_dim})"
    else:
        entry = str(part.heads * part.key_dim)
    return (
        f"{part.layers} layers x {entry}"
        + f" / {part.compression}" * (part.compression > 1)
        + f" in {part.dtype}" * bool(part.dtype)
        + (f" for the last {part.window:,} tokens" if part.window else "")
    )


def _show_links(links: Iterable[LinkUse]) -> None:
    columns = ["like it", "bandwidth", "carried", "mean use"]
    rows = [
        [use.name, others, format_rate(use.bandwidth), _size(use.bytes), f"{use.utilisation:.2%}"]
        for use, others in distinct(links)[:_LINKS]
    ]
    print_table(["busiest links", *columns], rows, right=columns)


def warn(result: Result) -> None:
    each = result.requests
    if each.too_large.any():
        tokens = int((each.prompt_tokens + each.output_tokens)[each.too_large].max())
        print_stderr(
            f"warning: {_requests(int(each.too_large.sum()))} can never fit in "
            f"{_size(result.setup.decode_memory)} of decode memory, and got no second token; "
            f"the largest needs {_size(float(result.setup.model.cache_bytes(tokens)))}"
        )


def _requests(count: int) -> str:
    return f"{count:,} request{'s' * (count != 1)}"


def _size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"
