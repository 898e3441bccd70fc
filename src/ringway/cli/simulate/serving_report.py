"""What `ringway simulate serving` prints."""

import math
from collections.abc import Iterable

import numpy as np

from ringway.cli.output import print_table, printable, tell
from ringway.simulate.serving.results import LABELS, STATISTICS, LinkUse, Result, distinct
from ringway.units import format_rate, format_seconds

_LINKS = 5  # in the table


def document(result: Result) -> dict[str, object]:
    setup, each = result.setup, result.requests
    shape = {name: value for name, value in vars(setup.model).items() if name != "assumptions"}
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
    setup, model = result.setup, result.setup.model
    heads = f"2 x {model.kv_heads} heads x {model.head_dim}"
    print(headline(result))
    print(
        f"Cache: {_size(model.token_bytes)} per token "
        f"({model.layers} layers x {model.latent_dim or heads}, {printable(model.dtype)})\n"
    )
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
        tell(
            f"warning: {_requests(int(each.too_large.sum()))} can never fit in "
            f"{_size(result.setup.decode_memory)} of decode memory, and got no second token; "
            f"the largest needs {_size(tokens * result.setup.model.token_bytes)}"
        )


def _requests(count: int) -> str:
    return f"{count:,} request{'s' * (count != 1)}"


def _size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"
