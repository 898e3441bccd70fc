"""Writes a serving run as a timeline for Perfetto."""

import os
from collections.abc import Iterator

import numpy as np

from ringway.simulate.serving.results import Result
from ringway.simulate.trace import Sample, Span, write_trace


def save_timeline(result: Result, path: str | os.PathLike[str]) -> None:
    write_trace(path, _spans(result), _samples(result))


def _spans(result: Result) -> Iterator[Span]:
    each, setup = result.requests, result.setup
    stages = [
        ("waiting for prefill", each.arrival, each.prefill_start, None),
        ("prefill", each.prefill_start, each.first_token, "prefill"),
        ("waiting for memory", each.memory_asked, each.memory_given, None),
        ("transfer to", each.transfer_start, each.transfer_end, "decode"),
        ("decode", each.transfer_end, each.last_token, "decode"),
    ]
    machines = {
        "prefill": (setup.prefill_machines, each.prefill_machine),
        "decode": (setup.decode_machines, each.decode_machine),
    }
    for stage, starts, ends, pool in stages:
        for request in np.flatnonzero(ends > starts).tolist():
            track = f"{stage} {machines[pool][0][machines[pool][1][request]]}" if pool else stage
            details = {
                "prompt_tokens": int(each.prompt_tokens[request]),
                "output_tokens": int(each.output_tokens[request]),
            }
            yield Span(track, f"request {request}", starts[request], ends[request], details)


def _samples(result: Result) -> Iterator[Sample]:
    for number, name in enumerate(result.setup.decode_machines):
        for time, held in zip(*result.memory_held(number), strict=True):
            yield Sample(f"decode {name}", "bytes of cache", time, held)
